// Host entry points of the GEMM that is fused with a depthwise convolution. The conventions are those of kernels.h.
#pragma once

#include "gemm_depthwise_params.h"
#include "kernels.h"

namespace camoquant {

// The tactics of the single kernel come first. The others run two kernels, with each tactic of one of them.
constexpr int kPixelTileTacticCount = 4;
constexpr int kGemmDepthwiseTacticCount = kPixelTileTacticCount + kQuantizeGemmTacticCount + kDepthwiseTacticCount;

// Runs the quantizers, the GEMM and the filter of `layer`, which has no per-image scale. It needs `context.workspace`.
cudaError_t launch_gemm_depthwise(const GemmDepthwiseParams& layer, const LaunchContext& context);

// Returns the workspace bytes of launch_gemm_depthwise for a GEMM with `m` rows and `n` columns.
constexpr size_t get_gemm_depthwise_workspace_size(int64_t m, int n) { return m * n * sizeof(uint16_t); }

}  // namespace camoquant
