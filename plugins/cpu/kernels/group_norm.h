// GroupNorm of an FP16 channels-last feature map, and its activation:
//
//   output[y, x, c] = activation((input[y, x, c] - mean) * rsqrt(variance + epsilon) * gamma[c] + beta[c])
//
// The statistics are over all pixels and channels of the group of c in one image.
//
//   image    | task: a range of pixels | task ... |     1. Each task sums each channel, with one channel per lane.
//                                                       2. The calling thread adds the sums of each group.
//                                                       3. Each task normalizes its pixels.
#pragma once

#include "activation.h"
#include "group_moments.h"
#include "load_store.h"
#include "memory.h"
#include "partition.h"
#include "spatial_arguments.h"

namespace camoquant::cpu {
namespace {

void run_group_norm(const GroupNormParams& norm, Half* output, ThreadPool& thread_pool) {
  constexpr int kMinPixelsPerTask = 64;  // Bounds the serial work of step 2.
  const int64_t channel_count = norm.input.channels, pitch = round_up(channel_count, kCacheLineBytes / sizeof(float));
  const int batch_size = norm.input.shape.batch_size, group_size = norm.get_group_size();
  const Half* input = static_cast<const Half*>(norm.input.data);
  const Partition ranges(norm.get_pixel_count(), max<int>(4 * kElementsPerTask / channel_count, kMinPixelsPerTask) /
                                                     thread_pool.task_size_divisor);
  const int64_t range_count = ranges.get_range_count(), task_count = batch_size * range_count;
  // Each task has a row of sums and one of square sums. Each image has a row of centers, which are the shifts in step 1
  // and the means in step 3, and one of scales.
  float* task_sums = get_scratch(ScratchSlot::kSharedPrimary, 2 * task_count * pitch);
  float* image_tables = get_scratch(ScratchSlot::kSharedSecondary, 2 * batch_size * pitch);
  std::fill_n(image_tables, 2 * batch_size * pitch, 0.f);
  const auto for_each_group = [&](auto callback) {
    for (int64_t image_index = 0; image_index < batch_size; ++image_index)
      for (int start = 0; start < channel_count; start += group_size)
        callback(image_index, start, image_tables + 2 * image_index * pitch + start);
  };
  // Calls callback(element_index, channel_index, element_count) for each vector of the task's pixels.
  const auto for_each_task_vector = [&](int64_t task_index, auto callback) {
    const int64_t range_index = task_index % range_count, length = channel_count,
                  start = task_index / range_count * norm.get_pixel_count() + ranges.get_start(range_index),
                  end = start + ranges.get_length(range_index);
    for (int64_t token_index = start; token_index < end; ++token_index)
      for_each_vector(length, [&](int channel_index, auto element_count) {
        callback(token_index * length + channel_index, channel_index, element_count);
      });
  };

  for_each_group([&](int64_t image_index, int start, float* centers) {
    std::fill_n(centers, group_size, _cvtsh_ss(input[image_index * norm.get_pixel_count() * channel_count + start]));
  });
  thread_pool.parallel_for(task_count, [&](int64_t task_index) {
    float *sums = task_sums + 2 * task_index * pitch, *square_sums = sums + pitch;
    const float* shifts = image_tables + task_index / range_count * 2 * pitch;
    std::fill_n(sums, 2 * pitch, 0.f);
    for_each_task_vector(task_index, [=](int64_t element_index, int channel_index, auto element_count) {
      const FloatVector<> values =
          load_floats(input + element_index, element_count) - load_floats(shifts + channel_index);
      store_floats(sums + channel_index, load_floats(sums + channel_index) + values);
      store_floats(square_sums + channel_index, load_floats(square_sums + channel_index) + values * values);
    });
  });
  for_each_group([&](int64_t image_index, int start, float* centers) {
    double sum = 0, square_sum = 0;
    for (int64_t range_index = 0; range_index < range_count; ++range_index) {
      const float* sums = task_sums + 2 * (image_index * range_count + range_index) * pitch + start;
      for (int i = 0; i < group_size; ++i) sum += sums[i], square_sum += sums[pitch + i];
    }
    const GroupMoments moments(centers[0], sum, square_sum, static_cast<float>(group_size) * norm.get_pixel_count(),
                               norm.input.epsilon);
    for (int i = 0; i < group_size; ++i)
      centers[i] = moments.mean, centers[pitch + i] = moments.inverse_stddev * norm.input.norm_table[start + i];
  });
  thread_pool.parallel_for(task_count, [&](int64_t task_index) {
    const float *means = image_tables + task_index / range_count * 2 * pitch, *scales = means + pitch,
                *betas = norm.input.norm_table + channel_count;
    for_each_task_vector(task_index, [=](int64_t element_index, int channel_index, auto element_count) {
      const FloatVector<> values =
          (load_floats(input + element_index, element_count) - load_floats(means + channel_index)) *
              load_floats(scales + channel_index) +
          load_floats(betas + channel_index, element_count);
      store_floats(output + element_index, apply_activation(values, norm.activation), element_count);
    });
  });
}

}  // namespace
}  // namespace camoquant::cpu
