// GroupNorm of an FP16 channels-last feature map, and its activation:
//
//   output[y, x, c] = activation((input[y, x, c] - mean) * rsqrt(variance + epsilon) * gamma[c] + beta[c])
//
// The statistics are over all pixels and channels of the group of c in one image. Both launches use one grid, in which
// a block has a tile of channels and a split of an image's pixels:
//
//             <-- tile: up to 8 vectors of 8 channels -->
//   split 0   | thread 0 | thread 1 | ...      | thread 7 |     1. sum_channels writes each channel's partial sums.
//             | thread 8 | ...  (the next pixel)          |     2. normalize_groups adds those of the groups that
//   split 1   | ...                                       |        overlap its tile, and normalizes its pixels.
#include "activation.cuh"
#include "group_moments.h"
#include "spatial_kernels.h"

namespace camoquant {
namespace {

constexpr int kThreadCount = 256, kMaxTileVectors = 8, kMaxTileChannels = kMaxTileVectors * kVectorSize;
constexpr int kMaxSplitCount = 64, kMinPixelsPerThread = 4;

struct KernelParams {
  GroupNormParams norm;
  float2* partial_sums;  // [batch_size, channels, split_count]: the sums of x - shift and of its square.
  __half* output;
  int tile_vector_count, tile_count, split_count, pixels_per_split, lanes_per_group;
};

// The channels and pixels of one thread.
class ThreadRange {
 public:
  const int split_index, tile_start, image_index, channel_index;

  __device__ __forceinline__ explicit ThreadRange(const KernelParams& params)
      : split_index(blockIdx.x / params.tile_count % params.split_count),
        tile_start(blockIdx.x % params.tile_count * params.tile_vector_count * kVectorSize),
        image_index(blockIdx.x / params.tile_count / params.split_count),
        channel_index(tile_start + threadIdx.x % params.tile_vector_count * kVectorSize),
        params_(params) {}

  // Returns the first element of the group of `channel`, which may be past the last channel.
  __device__ __forceinline__ float load_shift(int channel) const {
    const GroupNormParams& norm = params_.norm;
    const int group_start = min(channel, norm.input.channels - 1) / norm.get_group_size() * norm.get_group_size();
    return __half2float(get_token(image_index * norm.get_pixel_count())[group_start]);
  }

  // Calls callback(token_index, values) with the thread's vector of each of its pixels.
  template <class Callback>
  __device__ __forceinline__ void for_each_pixel(Callback callback) const {
    const int channel_count = params_.norm.input.channels, pixel_count = params_.norm.get_pixel_count(),
              pixel_start = split_index * params_.pixels_per_split,
              length = min(params_.pixels_per_split, pixel_count - pixel_start);
    if (channel_index >= channel_count) return;
#pragma unroll 4
    for (int offset = threadIdx.x / params_.tile_vector_count; offset < length;
         offset += kThreadCount / params_.tile_vector_count) {
      const int token_index = image_index * pixel_count + pixel_start + offset;
      callback(token_index, load_padded_vector(get_token(token_index), channel_index, channel_count));
    }
  }

 private:
  __device__ __forceinline__ const __half* get_token(int token_index) const {
    const TokenInput& input = params_.norm.input;
    return gpu::offset_pointer(static_cast<const __half*>(input.data), token_index, input.channels * sizeof(__half));
  }

  const KernelParams& params_;
};

__global__ void __launch_bounds__(kThreadCount) sum_channels(const __grid_constant__ KernelParams params) {
  __shared__ float2 warp_sums[kThreadCount / kWarpSize][kMaxTileChannels];
  const ThreadRange range(params);
  FloatVector shifts, sums = {}, square_sums = {};
  gpu::wait_for_inputs();
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) shifts[i] = range.load_shift(range.channel_index + i);
  range.for_each_pixel([&](int, const FloatVector& values) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      const float shifted_value = values[i] - shifts[i];
      sums[i] += shifted_value, square_sums[i] += shifted_value * shifted_value;
    }
  });
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    for (int distance = params.tile_vector_count; distance < kWarpSize; distance *= 2) {
      sums[i] += __shfl_xor_sync(kFullWarpMask, sums[i], distance);
      square_sums[i] += __shfl_xor_sync(kFullWarpMask, square_sums[i], distance);
    }
    if (get_lane_index() < params.tile_vector_count)
      warp_sums[get_warp_index()][get_lane_index() * kVectorSize + i] = {sums[i], square_sums[i]};
  }
  __syncthreads();
  const int channel_count = params.norm.input.channels, channel = range.tile_start + threadIdx.x;
  if (channel >= min(range.tile_start + params.tile_vector_count * kVectorSize, channel_count)) return;
  float2 total = {};
#pragma unroll
  for (const auto& channel_sums : warp_sums)
    total.x += channel_sums[threadIdx.x].x, total.y += channel_sums[threadIdx.x].y;
  params.partial_sums[(int64_t{range.image_index} * channel_count + channel) * params.split_count + range.split_index] =
      total;
}

__global__ void __launch_bounds__(kThreadCount) normalize_groups(const __grid_constant__ KernelParams params) {
  __shared__ float means[kMaxTileChannels], inverse_stddevs[kMaxTileChannels];
  const GroupNormParams& norm = params.norm;
  const ThreadRange range(params);
  const int channel_count = norm.input.channels, group_size = norm.get_group_size(),
            tile_end = min(range.tile_start + params.tile_vector_count * kVectorSize, channel_count),
            group_offset = range.tile_start / group_size, group_slot = threadIdx.x / params.lanes_per_group,
            lane_index = threadIdx.x % params.lanes_per_group;
  const int group_start = (group_offset + group_slot) * group_size;
  prefetch_table(norm.input.norm_table, 2 * channel_count * sizeof(float));
  gpu::wait_for_inputs();

  float sum = 0.f, square_sum = 0.f;
  if (group_start < tile_end) {
    const float2* partial_sums =
        params.partial_sums + (int64_t{range.image_index} * channel_count + group_start) * params.split_count;
#pragma unroll 8
    for (int index = lane_index; index < group_size * params.split_count; index += params.lanes_per_group)
      sum += partial_sums[index].x, square_sum += partial_sums[index].y;
  }
  const GroupMoments moments(range.load_shift(group_start), reduce_sum_in_warp(sum, params.lanes_per_group),
                             reduce_sum_in_warp(square_sum, params.lanes_per_group),
                             static_cast<float>(group_size) * norm.get_pixel_count(), norm.input.epsilon);
  if (group_start < tile_end && lane_index == 0)
    means[group_slot] = moments.mean, inverse_stddevs[group_slot] = moments.inverse_stddev;
  __syncthreads();

  FloatVector channel_means, scales = load_padded_vector(norm.input.norm_table, range.channel_index, channel_count);
  const FloatVector betas =
      load_padded_vector(norm.input.norm_table + channel_count, range.channel_index, channel_count);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    const int slot = min(range.channel_index + i, tile_end - 1) / group_size - group_offset;
    channel_means[i] = means[slot], scales[i] *= inverse_stddevs[slot];
  }
  range.for_each_pixel([&](int token_index, const FloatVector& values) {
    FloatVector results[1];
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) results[0][i] = (values[i] - channel_means[i]) * scales[i] + betas[i];
    apply_activation(results, norm.activation);
    store_clipped_vector(gpu::offset_pointer(params.output, token_index, channel_count * sizeof(__half)),
                         range.channel_index, channel_count, results[0]);
  });
}

}  // namespace

size_t get_group_norm_workspace_size(int64_t batch_size, int channel_count) {
  return batch_size * channel_count * kMaxSplitCount * sizeof(float2);
}

cudaError_t launch_group_norm(const GroupNormParams& norm, void* output, const LaunchContext& context) {
  const int vector_count = ceil_div(norm.input.channels, kVectorSize), pixel_count = norm.get_pixel_count(),
            batch_size = norm.input.shape.batch_size, target_block_count = 4 * context.sm_count;
  // Narrower tiles give more blocks. Two vectors still fill a 32-byte sector.
  int tile_vector_count = kMaxTileVectors;
  while (tile_vector_count / 2 >= vector_count ||
         (tile_vector_count > 2 &&
          int64_t{batch_size} * ceil_div(vector_count, tile_vector_count) * kMaxSplitCount < target_block_count))
    tile_vector_count /= 2;
  const int tile_count = ceil_div(vector_count, tile_vector_count);
  const int max_split_count =
                std::clamp<int64_t>(target_block_count / (int64_t{batch_size} * tile_count), 1, kMaxSplitCount),
            pixels_per_split = std::max(ceil_div(pixel_count, max_split_count),
                                        kMinPixelsPerThread * kThreadCount / tile_vector_count),
            split_count = ceil_div(pixel_count, pixels_per_split);
  const int max_groups_per_tile = ceil_div(tile_vector_count * kVectorSize - 1, norm.get_group_size()) + 1;
  int lanes_per_group = kWarpSize;
  while (lanes_per_group * max_groups_per_tile > kThreadCount) lanes_per_group /= 2;
  const KernelParams params = {norm,
                               static_cast<float2*>(context.workspace),
                               static_cast<__half*>(output),
                               tile_vector_count,
                               tile_count,
                               split_count,
                               pixels_per_split,
                               lanes_per_group};
  const LaunchDims grid = {int64_t{batch_size} * tile_count * split_count, kThreadCount};
  if (const cudaError_t status = gpu::launch_kernel(sum_channels, grid, context, params)) return status;
  return gpu::launch_kernel(normalize_groups, grid, context, params);
}

}  // namespace camoquant
