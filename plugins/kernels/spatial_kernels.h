// Host entry points of the CUDA kernels for spatial_arguments.h, with the conventions of kernels.h.
#pragma once

#include "kernels.h"
#include "spatial_arguments.h"

namespace camoquant {

// Applies a depthwise convolution, its activation, an optional LayerNorm and an optional quantizer.
// @param layer The input, the filters and the activation, which must not be a gate. A LayerNorm needs `quantizer`.
// @param quantizer A quantizer without a per-image scale, or null.
// @param codes Receives the result if `quantizer` is set.
// @param output Receives the FP16 result if `quantizer` is null.
cudaError_t launch_depthwise_conv(const DepthwiseConvParams& layer, const QuantizerParams* quantizer,
                                  QuantizedRows codes, void* output, const LaunchContext& context);

// Writes the maximum or the mean of each window of `pool` to `output`, in FP16.
cudaError_t launch_pool(const PoolParams& pool, void* output, const LaunchContext& context);

// Writes the bilinear interpolation that `resize` describes to `output`, in FP16.
cudaError_t launch_resize(const ResizeParams& resize, void* output, const LaunchContext& context);

// Writes the result of `norm` to `output`, in FP16. It needs `context.workspace`.
cudaError_t launch_group_norm(const GroupNormParams& norm, void* output, const LaunchContext& context);

// Returns the workspace bytes of launch_group_norm for `batch_size` images with `channel_count` channels.
size_t get_group_norm_workspace_size(int64_t batch_size, int channel_count);

}  // namespace camoquant
