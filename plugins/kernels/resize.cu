// Bilinear resizing of an FP16 channels-last feature map:
//
//   output[y, x, :] = bilinear sample of the input at ((y, x) + offset) * (row_step, column_step) - offset
//
//   one output row   | pixel 0         | pixel 1         | ...      blocks_per_row blocks of 256 threads
//   thread           | t0 | t1 | ...   | ...                        8 channels each, from 4 input pixels
//
// If the channel count is not a multiple of 8, a thread instead computes one channel in 4 consecutive rows.
#include "interpolation.h"
#include "spatial_kernels.h"
#include "vector.cuh"

namespace camoquant {
namespace {

constexpr int kThreadCount = 256;

struct KernelParams {
  ResizeParams resize;
  __half* output;
  int band_count, blocks_per_row;  // A band is the rows of an image that one thread covers.
};

constexpr int get_rows_per_thread(int channels_per_thread) { return channels_per_thread == 1 ? 4 : 1; }

template <int kChannelsPerThread>
__global__ void __launch_bounds__(kThreadCount) resize_bilinear(const __grid_constant__ KernelParams params) {
  using ChannelVector = AlignedArray<float, kChannelsPerThread>;
  constexpr int kRowCount = get_rows_per_thread(kChannelsPerThread);
  const ResizeParams& resize = params.resize;
  const FeatureMapShape& shape = resize.input.shape;
  const unsigned threads_per_pixel = resize.input.channels / kChannelsPerThread,
                 band_index = blockIdx.x / params.blocks_per_row, image_index = band_index / params.band_count;
  const unsigned index_in_row = blockIdx.x % params.blocks_per_row * kThreadCount + threadIdx.x,
                 channel_index = index_in_row % threads_per_pixel * kChannelsPerThread;
  const int row_start = band_index % params.band_count * kRowCount, column = index_in_row / threads_per_pixel,
            pitch = resize.input.channels * sizeof(__half);
  const LinearInterpolator horizontal(column, resize.column_step, resize.offset, shape.width);
  gpu::wait_for_inputs();
  if (column >= resize.width) return;

  const auto load_pixel = [&](int row, int input_column) {
    const __half* source = gpu::offset_pointer(static_cast<const __half*>(resize.input.data) + channel_index,
                                               (image_index * shape.height + row) * shape.width + input_column, pitch);
    if constexpr (kChannelsPerThread == 1)
      return ChannelVector{__half2float(*source)};
    else
      return load_floats<kChannelsPerThread>(source);
  };
  const auto interpolate_vectors = [](ChannelVector lower, const ChannelVector& upper,
                                      const LinearInterpolator& interpolator) {
#pragma unroll
    for (int i = 0; i < kChannelsPerThread; ++i) lower[i] = interpolator.interpolate_values(lower[i], upper[i]);
    return lower;
  };
  const auto interpolate_row = [&](int row) {
    return interpolate_vectors(load_pixel(row, horizontal.lower_index), load_pixel(row, horizontal.upper_index),
                               horizontal);
  };
  ChannelVector results[kRowCount];
#pragma unroll
  for (int i = 0; i < kRowCount; ++i) {
    const LinearInterpolator vertical(row_start + i, resize.row_step, resize.offset, shape.height);
    results[i] =
        interpolate_vectors(interpolate_row(vertical.lower_index), interpolate_row(vertical.upper_index), vertical);
  }
#pragma unroll
  for (int i = 0; i < kRowCount; ++i) {
    if (row_start + i >= resize.height) break;
    __half* destination = gpu::offset_pointer(
        params.output + channel_index, (image_index * resize.height + row_start + i) * resize.width + column, pitch);
    if constexpr (kChannelsPerThread == 1)
      *destination = __float2half_rn(results[i][0]);
    else
      store_floats(destination, results[i]);
  }
}

}  // namespace

cudaError_t launch_resize(const ResizeParams& resize, void* output, const LaunchContext& context) {
  const int channels_per_thread = resize.input.channels % kVectorSize == 0 ? kVectorSize : 1;
  const int64_t threads_per_row = static_cast<int64_t>(resize.width) * resize.input.channels / channels_per_thread;
  const KernelParams params = {resize, static_cast<__half*>(output),
                               ceil_div(resize.height, get_rows_per_thread(channels_per_thread)),
                               static_cast<int>(ceil_div(threads_per_row, kThreadCount))};
  const int64_t block_count = int64_t{resize.input.shape.batch_size} * params.band_count * params.blocks_per_row;
  return gpu::launch_kernel(channels_per_thread == 1 ? resize_bilinear<1> : resize_bilinear<kVectorSize>,
                            {block_count, kThreadCount}, context, params);
}

}  // namespace camoquant
