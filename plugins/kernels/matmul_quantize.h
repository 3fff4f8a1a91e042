// Host entry points of the matmuls that quantize their result. The conventions are those of kernels.h.
#pragma once

#include <optional>

#include "kernels.h"
#include "quantizing_matmul.h"

namespace camoquant {

// A request that a matmul's epilogue measure the clip radii of its result, for a quantizer with a per-image scale.
struct RadiusMeasurement {
  QuantizerParams quantizer;  // Must satisfy is_fast_path_eligible.
  int image_count;
  float* partial_radii;    // Receives [image_count, partials_per_image] maxima.
  int partials_per_image;  // Set by the matmul's launch function: one for each warp that has a result.
};

constexpr int kClusterTacticCount = 9;
constexpr int kGemmQuantizeTacticCount = kClusterTacticCount + 1;  // The last runs the matmul and quantizer separately.

// Launches the layer's matmul with its float result at `output`. `measurement` may be null.
using LaunchMatmul = std::function<cudaError_t(void* output, RadiusMeasurement* measurement, const LaunchContext&)>;

// Runs a matmul and its output quantizer. It needs `context.workspace`.
// @param layer The operands and the outputs.
// @param launch_matmul Runs the matmul, unless one kernel can compute both.
// @param context For a per-image scale the tactic is the matmul's, and otherwise one of kGemmQuantizeTacticCount.
cudaError_t launch_quantizing_matmul(const QuantizingMatmulParams& layer, const LaunchMatmul& launch_matmul,
                                     const LaunchContext& context);

// Returns the workspace bytes of launch_quantizing_matmul for `layer`, whose pointers are not read.
size_t get_quantizing_matmul_workspace_size(const QuantizingMatmulParams& layer);

// Runs a GEMM and its per-token output quantizer in one kernel. Returns nullopt, and launches nothing, if that kernel
// does not support `layer` on the current device.
std::optional<cudaError_t> try_launch_gemm_quantize(const QuantizingMatmulParams& layer, const LaunchContext& context);

}  // namespace camoquant
