// A depthwise convolution of any geometry in FP32, fused with an optional activation, LayerNorm and quantizer:
//
//   output[y, x, c] = activation(bias[c] + sum over (i, j) of filter[i, j, c] * input[row(y, i), column(x, j), c])
//   row(y, i) = y * strides[0] + i * dilations[0] - pads[0], and likewise column(x, j)
//
// A strip is 4 adjacent output pixels (o) of one row. A block computes consecutive strips, for all channels:
//
//   h h h h h h h h     1. Each thread filters 4 channels of a strip in registers, one kernel row at a time.
//   h h o o o o h h     2. With a quantizer, it writes them to shared memory as [pixel][channel].
//   h h h h h h h h     3. After a barrier, groups of lanes normalize and quantize complete pixels.
#include "activation.cuh"
#include "shared_tokens.cuh"
#include "spatial_kernels.h"

namespace camoquant {
namespace {

constexpr int kChannelsPerThread = 4, kStripWidth = 4;
constexpr int kMaxThreadCount = 192;  // Two blocks of 256 would leave too few registers for the quantizers.
using ChannelVector = AlignedArray<float, kChannelsPerThread>;

struct KernelParams {
  DepthwiseConvParams layer;
  QuantizerParams quantizer;
  QuantizedRows codes;
  __half* output;
  ThreadLayout layout;
  FeatureMapShape output_shape;
  int strips_per_row, strips_per_block, strip_count;
};

struct Strip {
  int row_index;  // Counts the output rows of all images.
  int left;

  __device__ __forceinline__ Strip(const KernelParams& params, unsigned strip_index)
      : row_index(strip_index / params.strips_per_row),
        left((strip_index - row_index * params.strips_per_row) * kStripWidth) {}

  // Returns the output token of pixel `pixel_index` of the strip, or -1 if it is past the end of the row.
  __device__ __forceinline__ int get_token_index(const KernelParams& params, int pixel_index) const {
    const int width = params.output_shape.width;
    return left + pixel_index < width ? row_index * width + left + pixel_index : -1;
  }
};

// Accumulates one kernel row in runs of kRunLength taps. All loads of a run are issued before its first FMA. With
// kIsDense, the horizontal stride and dilation are 1, so the pixels of the strip share their inputs.
template <bool kIsDense>
__device__ __forceinline__ void accumulate_kernel_row(const DepthwiseConvParams& layer, const __half* input_row,
                                                      int x_start, const float* row_taps,
                                                      ChannelVector (&accumulators)[kStripWidth]) {
  constexpr int kRunLength = kIsDense ? 7 : 3, kInputsPerTap = kIsDense ? 1 : kStripWidth,
                kInputCount = (kRunLength - 1) * kInputsPerTap + kStripWidth;
  const ConvGeometry& geometry = layer.geometry;
  const int channel_count = layer.input.channels;
#pragma unroll 1
  for (int tap_start = 0; tap_start < geometry.kernel_shape[1]; tap_start += kRunLength) {
    const int tap_count = geometry.kernel_shape[1] - tap_start;
    PackedWords<__half, kChannelsPerThread> words[kInputCount] = {};
    ChannelVector taps[kRunLength];
#pragma unroll
    for (int index = 0; index < kInputCount; ++index) {
      const int x = x_start + (kIsDense ? tap_start + index
                                        : (tap_start + index / kStripWidth) * geometry.dilations[1] +
                                              index % kStripWidth * geometry.strides[1]);
      if (index < (tap_count - 1) * kInputsPerTap + kStripWidth && x >= 0 && x < layer.input.shape.width)
        words[index] =
            load_words<kChannelsPerThread>(gpu::offset_pointer(input_row, x, channel_count * sizeof(__half)));
    }
#pragma unroll
    for (int tap_index = 0; tap_index < kRunLength; ++tap_index)
      if (tap_index < tap_count)
        taps[tap_index] = load_floats<kChannelsPerThread>(row_taps + (tap_start + tap_index) * channel_count);
#pragma unroll
    for (int tap_index = 0; tap_index < kRunLength; ++tap_index) {
      if (tap_index >= tap_count) break;
#pragma unroll
      for (int pixel_index = 0; pixel_index < kStripWidth; ++pixel_index) {
        const ChannelVector values = convert_to_floats<__half>(words[tap_index * kInputsPerTap + pixel_index]);
#pragma unroll
        for (int i = 0; i < kChannelsPerThread; ++i) accumulators[pixel_index][i] += values[i] * taps[tap_index][i];
      }
    }
  }
}

__device__ __forceinline__ void filter_strip(const KernelParams& params, const Strip& strip, int channel_index,
                                             ChannelVector (&accumulators)[kStripWidth]) {
  const DepthwiseConvParams& layer = params.layer;
  const ConvGeometry& geometry = layer.geometry;
  const FeatureMapShape& shape = layer.input.shape;
  const int channel_count = layer.input.channels, image_index = strip.row_index / params.output_shape.height,
            y_start =
                (strip.row_index - image_index * params.output_shape.height) * geometry.strides[0] - geometry.pads[0],
            x_start = strip.left * geometry.strides[1] - geometry.pads[1];
  const float* filter = layer.filter_table + channel_index;
#pragma unroll
  for (ChannelVector& accumulator : accumulators)
    accumulator = load_floats<kChannelsPerThread>(filter + layer.get_tap_count() * channel_count);
#pragma unroll 1
  for (int tap_row = 0; tap_row < geometry.kernel_shape[0]; ++tap_row) {
    const int y = y_start + tap_row * geometry.dilations[0];
    if (y < 0 || y >= shape.height) continue;
    const __half* input_row =
        gpu::offset_pointer(static_cast<const __half*>(layer.input.data) + channel_index,
                            (image_index * shape.height + y) * shape.width, channel_count * sizeof(__half));
    const float* row_taps = filter + tap_row * geometry.kernel_shape[1] * channel_count;
    if (geometry.strides[1] == 1 && geometry.dilations[1] == 1)
      accumulate_kernel_row<true>(layer, input_row, x_start, row_taps, accumulators);
    else
      accumulate_kernel_row<false>(layer, input_row, x_start, row_taps, accumulators);
  }
}

template <bool kHasQuantizer, QuantScheme kScheme = QuantScheme::kStatic, bool kIsFastPath = true>
__global__ void __launch_bounds__(kMaxThreadCount, kIsFastPath ? 2 : 1)
    filter_strips(const __grid_constant__ KernelParams params) {
  const DepthwiseConvParams& layer = params.layer;
  const int channel_count = layer.input.channels, strip_start = get_reversed_block_index() * params.strips_per_block,
            strip_count = min(params.strips_per_block, params.strip_count - strip_start);
  const unsigned threads_per_strip = channel_count / kChannelsPerThread;
  float* shared_outputs = reinterpret_cast<float*>(gpu::get_shared_memory());
  prefetch_table(layer.filter_table, (layer.get_tap_count() + 1) * channel_count * sizeof(float));
  prefetch_norm_table(layer.input), prefetch_quantizer_tables(params.quantizer);
  gpu::wait_for_inputs();

#pragma unroll 1
  for (unsigned item_index = threadIdx.x; item_index < strip_count * threads_per_strip; item_index += blockDim.x) {
    const int strip_index = item_index / threads_per_strip,
              channel_index = item_index % threads_per_strip * kChannelsPerThread;
    const Strip strip(params, strip_start + strip_index);
    ChannelVector accumulators[kStripWidth];
    filter_strip(params, strip, channel_index, accumulators);
    apply_activation(accumulators, layer.activation);
#pragma unroll
    for (int pixel_index = 0; pixel_index < kStripWidth; ++pixel_index) {
      if constexpr (kHasQuantizer) {
        store_floats(shared_outputs + (strip_index * kStripWidth + pixel_index) * channel_count + channel_index,
                     accumulators[pixel_index]);
      } else if (const int token_index = strip.get_token_index(params, pixel_index); token_index >= 0) {
        store_floats(gpu::offset_pointer(params.output + channel_index, token_index, channel_count * sizeof(__half)),
                     accumulators[pixel_index]);
      }
    }
  }

  if constexpr (kHasQuantizer) {
    const auto get_token_index = [&](unsigned pixel_index) {
      return Strip(params, strip_start + pixel_index / kStripWidth).get_token_index(params, pixel_index % kStripWidth);
    };
    quantize_shared_tokens<kScheme, kIsFastPath, kFastPathGroupLanes>(
        shared_outputs, strip_count * kStripWidth, params.quantizer, params.layout, params.codes, get_token_index,
        [&](auto& tile) { tile.normalize_token(layer.input); });
  }
}

}  // namespace

cudaError_t launch_depthwise_conv(const DepthwiseConvParams& layer, const QuantizerParams* quantizer,
                                  QuantizedRows codes, void* output, const LaunchContext& context) {
  const FeatureMapShape shape = layer.get_output_shape();
  const int channel_count = layer.input.channels, threads_per_strip = channel_count / kChannelsPerThread,
            strips_per_row = ceil_div(shape.width, kStripWidth),
            strip_count = shape.batch_size * shape.height * strips_per_row;
  // A tactic sets the thread count that a block's strips fill. The heuristic aims at two blocks per SM.
  const int64_t target_thread_count =
      context.tactic
          ? kMaxThreadCount >> (context.tactic - 1)
          : std::min<int64_t>(int64_t{strip_count} * threads_per_strip / (2 * context.sm_count), kMaxThreadCount);
  const int strips_per_block = std::max<int>(std::max<int>(target_thread_count, kWarpSize) / threads_per_strip, 1),
            item_count = strips_per_block * threads_per_strip,
            thread_count = round_up(ceil_div(item_count, ceil_div(item_count, kMaxThreadCount)), kWarpSize);
  // Three vectors per lane put the channel counts 96 * 2^n on the fast path.
  const ThreadLayout layout(channel_count, pad_channel_count(channel_count),
                            quantizer ? get_min_lane_count(*quantizer) : 1, kWarpSize, 3,
                            quantizer && is_fast_path_eligible(*quantizer, DataType::kFloat16));
  const KernelParams params = {layer,          quantizer ? *quantizer : QuantizerParams{},
                               codes,          static_cast<__half*>(output),
                               layout,         shape,
                               strips_per_row, strips_per_block,
                               strip_count};
  const auto kernel = !quantizer ? filter_strips<false>
                                 : dispatch_scheme(quantizer->scheme, layout.fast_path_vector_count,
                                                   [](auto scheme, auto is_fast_path) {
                                                     return filter_strips<true, scheme(), is_fast_path()>;
                                                   });
  const int shared_bytes = quantizer ? strips_per_block * kStripWidth * channel_count * sizeof(float) : 0;
  return gpu::launch_kernel(kernel, {ceil_div(strip_count, strips_per_block), thread_count, shared_bytes}, context,
                            params);
}

}  // namespace camoquant
