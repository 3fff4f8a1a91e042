// Maximum and mean pooling of an FP16 channels-last feature map:
//
//   output[y, x, c] = maximum or mean of input[rows(y), columns(x), c]          PoolParams::get_window
//
//   task      a range of output pixels, and a slab of up to 256 channels
//   window    | pass: 9 pixels | pass ... |     each pass streams along the slab, with one channel per lane
#pragma once

#include "load_store.h"
#include "partition.h"
#include "spatial_arguments.h"

namespace camoquant::cpu {
namespace {

constexpr int kPoolSlabChannels = 256, kPoolPassPixels = 9;

template <bool kIsMax>
CAMOQUANT_INLINE FloatVector<> combine_vectors(FloatVector<> result, FloatVector<> values) {
  if (!kIsMax) return result + values;
  // A true comparison sets all bits, which is a NaN.
  return FloatRegister(WordRegister(compute_max_with_nan(result, values)[0]) | WordRegister(values[0] != values[0]));
}

// Pools `channel_count` channels of one window. `image` and `output` point to the first of them.
template <bool kIsMax>
void pool_window(const PoolParams& pool, const Half* image, const PoolWindow& rows, const PoolWindow& columns,
                 int channel_count, Half* output) {
  const int64_t pitch = pool.input.channels, width = pool.input.shape.width;
  const float inverse_divisor = kIsMax ? 1.f : 1.f / (static_cast<float>(rows.divisor) * columns.divisor);
  FloatVector<> partial_results[kPoolSlabChannels / kLaneCount];
  int remaining_count = rows.length * columns.length, row = 0, column = 0;
  for (bool is_first_pass = true; is_first_pass || remaining_count > 0; is_first_pass = false) {
    const Half* pixels[kPoolPassPixels];
    const int pixel_count = min(remaining_count, kPoolPassPixels);
    for (int i = 0; i < pixel_count; ++i) {
      pixels[i] = image + ((rows.start + row * rows.step) * width + columns.start + column * columns.step) * pitch;
      if (++column == columns.length) column = 0, ++row;
    }
    remaining_count -= pixel_count;
    for_each_vector(channel_count, [&](int offset, auto element_count) {
      FloatVector<> result = kIsMax ? -INFINITY : 0.f;
      CAMOQUANT_UNROLL
      for (int i = 0; i < kPoolPassPixels; ++i)
        if (i < pixel_count) result = combine_vectors<kIsMax>(result, load_floats(pixels[i] + offset, element_count));
      FloatVector<>& partial_result = partial_results[offset / kLaneCount];
      partial_result = is_first_pass ? result : combine_vectors<kIsMax>(partial_result, result);
      if (remaining_count == 0) store_floats(output + offset, partial_result * inverse_divisor, element_count);
    });
  }
}

void run_pool(const PoolParams& pool, Half* output, ThreadPool& thread_pool) {
  const FeatureMapShape &shape = pool.input.shape, &output_shape = pool.output_shape;
  const int64_t channel_count = pool.input.channels;
  const Partition slabs(channel_count, kPoolSlabChannels, kLaneCount);
  const Partition pixels(output_shape.get_token_count(), 4 * kElementsPerTask / thread_pool.task_size_divisor /
                                                             (slabs.get_length(0) * (pool.estimate_window_area() + 1)));
  const auto pool_function = pool.mode == PoolMode::kWindowMax ? pool_window<true> : pool_window<false>;
  thread_pool.parallel_for(pixels.get_range_count() * slabs.get_range_count(), [&](int64_t task_index) {
    const int64_t range_index = task_index / slabs.get_range_count(), slab_index = task_index % slabs.get_range_count();
    const int channel_start = slabs.get_start(slab_index), slab_channel_count = slabs.get_length(slab_index);
    for (int token_index = pixels.get_start(range_index), end = pixels.get_start(range_index + 1); token_index < end;) {
      const int output_row = token_index / output_shape.width;
      const PoolWindow rows = pool.get_window<0>(output_row % output_shape.height);
      const Half* image = static_cast<const Half*>(pool.input.data) + channel_start +
                          output_row / output_shape.height * shape.height * shape.width * channel_count;
      for (int x = token_index % output_shape.width; x < output_shape.width && token_index < end; ++x, ++token_index)
        pool_function(pool, image, rows, pool.get_window<1>(x), slab_channel_count,
                      output + token_index * channel_count + channel_start);
    }
  });
}

}  // namespace
}  // namespace camoquant::cpu
