// A 3 x 3 depthwise convolution in FP32, fused with an optional activation and an optional quantizer:
//
//   output[y, x, c] = activation(bias[c] + sum over (i, j) of filter[i, j, c] * input[y + i - 1, x + j - 1, c])
//
// kGeluGate multiplies the GELU of the first half of the channels by the second half. A block computes a 2 x 2 or 2 x 4
// tile of pixels (o), reading its halo (h), for all channels:
//
//   h h h h h h      1. Each thread filters 4 channels of all the tile's pixels in registers.
//   h o o o o h      2. With a quantizer, it writes them to shared memory as [pixel][channel].
//   h o o o o h      3. After a barrier, groups of lanes quantize complete pixels (shared_tokens.cuh).
//   h h h h h h
#include "activation.cuh"
#include "shared_tokens.cuh"

namespace camoquant {
namespace {

constexpr int kChannelsPerThread = 4;
constexpr int kInterleaveLanes = 16;  // The codes of 16 lanes fill one 128-byte cache line.
constexpr int kMaxThreadCount = 256;
using ChannelVector = AlignedArray<float, kChannelsPerThread>;

struct KernelParams {
  DepthwiseParams layer;
  QuantizerParams quantizer;
  QuantizedRows codes;
  __half* output;
  ThreadLayout layout;
  int tile_count_y, tile_count_x;
};

// Tiles at the bottom and right edges are shifted to fit inside the feature map, and recompute some pixels. Only the
// halo then needs bounds checks.
template <int kTileHeight, int kTileWidth>
class PixelTile {
 public:
  static constexpr int kPixelCount = kTileHeight * kTileWidth;

  __device__ __forceinline__ explicit PixelTile(const KernelParams& params) : shape_(params.layer.input.shape) {
    const unsigned tile_row = get_reversed_block_index() / params.tile_count_x,
                   image_index = tile_row / params.tile_count_y;
    top_ =
        min(static_cast<int>(tile_row - image_index * params.tile_count_y) * kTileHeight, shape_.height - kTileHeight);
    left_ = min(static_cast<int>(get_reversed_block_index() - tile_row * params.tile_count_x) * kTileWidth,
                shape_.width - kTileWidth);
    token_start_ = (image_index * shape_.height + top_) * shape_.width + left_;
  }

  __device__ __forceinline__ int get_token_index(unsigned pixel_index) const {
    return token_start_ + pixel_index / kTileWidth * shape_.width + pixel_index % kTileWidth;
  }

  __device__ __forceinline__ void apply_filter(const DepthwiseParams& layer, int channel_index,
                                               ChannelVector (&accumulators)[kPixelCount]) const {
    const int channel_count = layer.input.channels, pitch = channel_count * sizeof(__half);
    PackedWords<__half, kChannelsPerThread> words[kTileHeight + 2][kTileWidth + 2] = {};
#pragma unroll
    for (int y = -1; y <= kTileHeight; ++y) {
      const __half* input_row = gpu::offset_pointer(static_cast<const __half*>(layer.input.data) + channel_index,
                                                    token_start_ + y * shape_.width, pitch);
#pragma unroll
      for (int x = -1; x <= kTileWidth; ++x)
        if (is_in_bounds(y, x))
          words[y + 1][x + 1] = load_words<kChannelsPerThread>(gpu::offset_pointer(input_row, x, pitch));
    }
    const auto load_filter_row = [&](int row) {
      return load_floats<kChannelsPerThread>(layer.filter_table + row * channel_count + channel_index);
    };
    ChannelVector taps[9];
#pragma unroll
    for (ChannelVector& accumulator : accumulators) accumulator = load_filter_row(kFilterTableRows - 1);
#pragma unroll
    for (int index = 0; index < (kTileHeight + 2) * (kTileWidth + 2); ++index) {
      const int y = index / (kTileWidth + 2), x = index % (kTileWidth + 2);
      if (y < 3 && x < 3) taps[3 * y + x] = load_filter_row(3 * y + x);
      const ChannelVector values = convert_to_floats<__half>(words[y][x]);
#pragma unroll
      for (int tap_index = 0; tap_index < 9; ++tap_index) {
        const int output_y = y - tap_index / 3, output_x = x - tap_index % 3;
        if (output_y < 0 || output_y >= kTileHeight || output_x < 0 || output_x >= kTileWidth) continue;
#pragma unroll
        for (int i = 0; i < kChannelsPerThread; ++i)
          accumulators[output_y * kTileWidth + output_x][i] += values[i] * taps[tap_index][i];
      }
    }
  }

 private:
  __device__ __forceinline__ bool is_in_bounds(int y, int x) const {
    return (y >= 0 || top_ > 0) && (y < kTileHeight || top_ + kTileHeight < shape_.height) && (x >= 0 || left_ > 0) &&
           (x < kTileWidth || left_ + kTileWidth < shape_.width);
  }

  const FeatureMapShape& shape_;
  int top_, left_, token_start_;
};

// The launch bounds exceed the block size; they only limit register usage.
template <int kTileHeight, int kTileWidth, bool kHasQuantizer, QuantScheme kScheme = QuantScheme::kStatic,
          bool kIsFastPath = true>
__global__ void __launch_bounds__(!kIsFastPath || (kScheme != QuantScheme::kStatic && kTileWidth > 2) ? 384 : 512, 1)
    compute_depthwise_conv(const __grid_constant__ KernelParams params) {
  const PixelTile<kTileHeight, kTileWidth> pixel_tile(params);
  constexpr int kPixelCount = kTileHeight * kTileWidth;
  const DepthwiseParams& layer = params.layer;
  const int output_channel_count = params.layout.channel_count,
            branch_count = layer.activation == Activation::kGeluGate ? 2 : 1;
  float* shared_outputs = reinterpret_cast<float*>(gpu::get_shared_memory());
  prefetch_table(layer.filter_table, kFilterTableRows * layer.input.channels * sizeof(float)),
      prefetch_quantizer_tables(params.quantizer);
  gpu::wait_for_inputs();

#pragma unroll 1
  for (int channel_index = threadIdx.x * kChannelsPerThread; channel_index < output_channel_count;
       channel_index += blockDim.x * kChannelsPerThread) {
#pragma unroll 1
    for (int branch_index = 0; branch_index < branch_count; ++branch_index) {
      ChannelVector accumulators[kPixelCount];
      pixel_tile.apply_filter(layer, branch_index * output_channel_count + channel_index, accumulators);
      if (branch_index == 0) {
        apply_activation(accumulators, layer.activation);
      } else {
#pragma unroll
        for (int pixel_index = 0; pixel_index < kPixelCount; ++pixel_index) {
          const ChannelVector gate =
              load_floats<kChannelsPerThread>(shared_outputs + pixel_index * output_channel_count + channel_index);
#pragma unroll
          for (int i = 0; i < kChannelsPerThread; ++i) accumulators[pixel_index][i] *= gate[i];
        }
      }
#pragma unroll
      for (int pixel_index = 0; pixel_index < kPixelCount; ++pixel_index) {
        if (kHasQuantizer || branch_index + 1 < branch_count)
          store_floats(shared_outputs + pixel_index * output_channel_count + channel_index, accumulators[pixel_index]);
        else
          store_floats(gpu::offset_pointer(params.output + channel_index, pixel_tile.get_token_index(pixel_index),
                                           output_channel_count * sizeof(__half)),
                       accumulators[pixel_index]);
      }
    }
  }

  if constexpr (kHasQuantizer) {
    quantize_shared_tokens<kScheme, kIsFastPath, kInterleaveLanes>(
        shared_outputs, kPixelCount, params.quantizer, params.layout, params.codes,
        [&](int pixel_index) { return pixel_tile.get_token_index(pixel_index); }, [](auto&) {});
  }
}

template <int kTileHeight, int kTileWidth>
cudaError_t launch_kernel_with_tile(KernelParams params, int thread_count, int bytes_per_pixel,
                                    const LaunchContext& context) {
  const FeatureMapShape& shape = params.layer.input.shape;
  params.tile_count_y = ceil_div(shape.height, kTileHeight), params.tile_count_x = ceil_div(shape.width, kTileWidth);
  const auto kernel =
      params.output
          ? compute_depthwise_conv<kTileHeight, kTileWidth, false>
          : dispatch_scheme(params.quantizer.scheme, params.layout.fast_path_vector_count,
                            [](auto scheme, auto is_fast_path) {
                              return compute_depthwise_conv<kTileHeight, kTileWidth, true, scheme(), is_fast_path()>;
                            });
  const LaunchDims grid = {shape.batch_size * params.tile_count_y * params.tile_count_x, thread_count,
                           kTileHeight * kTileWidth * bytes_per_pixel};
  return gpu::launch_kernel(kernel, grid, context, params);
}

}  // namespace

cudaError_t launch_depthwise(const DepthwiseParams& layer, const QuantizerParams* quantizer, QuantizedRows codes,
                             void* output, const LaunchContext& context) {
  const FeatureMapShape& shape = layer.input.shape;
  const int output_channel_count = layer.get_output_channel_count(),
            branch_count = layer.activation == Activation::kGeluGate ? 2 : 1;
  const int bytes_per_pixel = quantizer || branch_count == 2 ? output_channel_count * sizeof(float) : 0;
  const bool prefers_wide_tile = context.tactic ? context.tactic > 3 : shape.get_token_count() >= 16 * context.sm_count;
  const int pixel_count = prefers_wide_tile && shape.width >= 4 && 8 * bytes_per_pixel <= kMaxSharedBytes ? 8 : 4;
  const int block_size_shift = context.tactic                                      ? (context.tactic - 1) % 3
                               : !prefers_wide_tile || output_channel_count > 1024 ? 0
                               : output_channel_count > 512 || branch_count == 2   ? 1
                                                                                   : 2;
  const int iteration_count = ceil_div(output_channel_count / kChannelsPerThread, kMaxThreadCount >> block_size_shift);
  const int thread_count = round_up(ceil_div(output_channel_count / kChannelsPerThread, iteration_count), kWarpSize);
  const ThreadLayout layout(
      output_channel_count, pad_channel_count(output_channel_count),
      quantizer ? std::max(get_min_lane_count(*quantizer), kInterleaveLanes) : 1, kWarpSize,
      std::clamp(pixel_count * output_channel_count / (thread_count * kVectorSize), 1, kMaxVectorsPerLane),
      quantizer && is_fast_path_eligible(*quantizer, DataType::kFloat16), kInterleaveLanes);
  const KernelParams params = {layer, quantizer ? *quantizer : QuantizerParams{}, codes,
                               quantizer ? nullptr : static_cast<__half*>(output), layout};
  return (pixel_count == 8 ? launch_kernel_with_tile<2, 4> : launch_kernel_with_tile<2, 2>)(params, thread_count,
                                                                                            bytes_per_pixel, context);
}

}  // namespace camoquant
