// Maximum and mean pooling of an FP16 channels-last feature map:
//
//   output[y, x, c] = maximum or mean of input[rows(y), columns(x), c]          PoolParams::get_window
//
// An item is 8 channels of one output pixel. If there are few items, as in global pooling, several lanes share the
// pixels of each window, and a tree in shared memory combines their results:
//
//              item 0     item 1     ...
//   lane 0   | thread 0 | thread 1 | ...        window pixels 0, lane_count, 2 * lane_count, ...
//   lane 1   | ...                              window pixels 1, lane_count + 1, ...
#include "spatial_kernels.h"
#include "vector.cuh"

namespace camoquant {
namespace {

constexpr int kMinThreadCount = 256, kMaxThreadCount = 1024;
constexpr int kMinItemsPerBlock = 2;  // Two adjacent items fill a 32-byte sector.
constexpr int kMinPixelsPerLane = 4, kTargetThreadsPerSm = 512;

struct KernelParams {
  PoolParams pool;
  __half* output;
  int64_t item_count;
  int lane_count, items_per_block;
};

template <bool kIsMax>
__device__ __forceinline__ void combine_vectors(FloatVector& result, const FloatVector& values) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i)
    result[i] = kIsMax ? gpu::compute_max_with_nan(result[i], values[i]) : result[i] + values[i];
}

template <bool kIsMax>
__global__ void __launch_bounds__(kMaxThreadCount) pool_windows(const __grid_constant__ KernelParams params) {
  const PoolParams& pool = params.pool;
  const FeatureMapShape& shape = pool.input.shape;
  const int channel_count = pool.input.channels, pitch = channel_count * sizeof(__half),
            vectors_per_pixel = ceil_div(channel_count, kVectorSize), lane_index = threadIdx.x / params.items_per_block;
  const int64_t item_index = int64_t{blockIdx.x} * params.items_per_block + threadIdx.x % params.items_per_block;
  const bool is_active = item_index < params.item_count;
  const int token_index = item_index / vectors_per_pixel, channel_index = item_index % vectors_per_pixel * kVectorSize,
            output_row = token_index / pool.output_shape.width;
  const PoolWindow rows = pool.get_window<0>(output_row % pool.output_shape.height),
                   columns = pool.get_window<1>(token_index % pool.output_shape.width);
  const int row_start = output_row / pool.output_shape.height * shape.height + rows.start;
  const unsigned pixel_count = is_active ? rows.length * columns.length : 0;
  FloatVector result;
#pragma unroll
  for (float& value : result.values) value = kIsMax ? -INFINITY : 0.f;
  gpu::wait_for_inputs();

#pragma unroll 4
  for (unsigned pixel_index = lane_index; pixel_index < pixel_count; pixel_index += params.lane_count) {
    const int y = row_start + pixel_index / columns.length * rows.step,
              x = columns.start + pixel_index % columns.length * columns.step;
    const __half* pixel = gpu::offset_pointer(static_cast<const __half*>(pool.input.data), y * shape.width + x, pitch);
    combine_vectors<kIsMax>(result, load_padded_vector(pixel, channel_index, channel_count));
  }

  FloatVector* shared_results = reinterpret_cast<FloatVector*>(gpu::get_shared_memory());
  for (int distance = params.lane_count / 2; distance > 0; distance /= 2) {
    if (lane_index >= distance && lane_index < 2 * distance) shared_results[threadIdx.x] = result;
    __syncthreads();
    if (lane_index < distance)
      combine_vectors<kIsMax>(result, shared_results[threadIdx.x + distance * params.items_per_block]);
  }
  if (!is_active || lane_index > 0) return;
  if (!kIsMax) {
    const float inverse_divisor = gpu::approximate_reciprocal(static_cast<float>(rows.divisor) * columns.divisor);
#pragma unroll
    for (float& value : result.values) value *= inverse_divisor;
  }
  store_clipped_vector(gpu::offset_pointer(params.output, token_index, pitch), channel_index, channel_count, result);
}

}  // namespace

cudaError_t launch_pool(const PoolParams& pool, void* output, const LaunchContext& context) {
  const int64_t item_count = pool.output_shape.get_token_count() * ceil_div(pool.input.channels, kVectorSize);
  int lane_count = 1;
  while (lane_count < kMaxThreadCount / kMinItemsPerBlock &&
         2 * lane_count * kMinPixelsPerLane <= pool.estimate_window_area() &&
         item_count * lane_count < kTargetThreadsPerSm * context.sm_count)
    lane_count *= 2;
  const int thread_count = std::max(lane_count * kMinItemsPerBlock, kMinThreadCount),
            shared_bytes = lane_count > 1 ? thread_count * sizeof(FloatVector) : 0;
  const KernelParams params = {pool, static_cast<__half*>(output), item_count, lane_count, thread_count / lane_count};
  return gpu::launch_kernel(pool.mode == PoolMode::kWindowMax ? pool_windows<true> : pool_windows<false>,
                            {ceil_div(item_count, params.items_per_block), thread_count, shared_bytes}, context,
                            params);
}

}  // namespace camoquant
