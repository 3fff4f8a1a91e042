// Host entry points of the band layers' kernels. The conventions are those of kernels.h.
#pragma once

#include "band_arguments.h"
#include "kernels.h"

namespace camoquant {

// Smooths the channels of the tokens of `layer`, applies a 2-D DCT to each tile, and quantizes the retained bands.
cudaError_t launch_band_quantize(const BandQuantizeParams& layer, const LaunchContext& context);

// Multiplies the quantized DCT bands of `layer` by its weights, and applies the inverse DCT before the epilogue.
cudaError_t launch_band_gemm(const BandGemmParams& layer, const LaunchContext& context);

}  // namespace camoquant
