// The sampling step of a deformable convolution, on FP16 channels-last feature maps:
//
//   output[pixel, tap, :] = bilinear sample of the input at the tap's position + tap_offsets[pixel, tap]
//
//   task     | pixel 0               | pixel 1 | ...      a range of output pixels
//   tap      | 0        | 1 | ...    | ...                one TapSampler each, then registers of channels
#pragma once

#include "load_store.h"
#include "partition.h"
#include "tap_sampler.h"

namespace camoquant::cpu {
namespace {

void run_deformable_patches(const DeformableParams& patches, Half* output, ThreadPool& thread_pool) {
  const FeatureMapShape shape = patches.get_output_shape();
  const int64_t channel_count = patches.input.channels, tap_count = patches.get_tap_count();
  const Half *input = static_cast<const Half*>(patches.input.data),
             *tap_offsets = static_cast<const Half*>(patches.tap_offsets);
  const Partition pixels(int64_t{shape.batch_size} * shape.height * shape.width,
                         kElementsPerTask / thread_pool.task_size_divisor / (tap_count * channel_count));
  thread_pool.parallel_for(pixels.get_range_count(), [&](int64_t range_index) {
    for (int64_t pixel = pixels.get_start(range_index), end = pixels.get_start(range_index + 1); pixel < end; ++pixel) {
      for (int tap_index = 0; tap_index < tap_count; ++tap_index) {
        const int64_t sample_index = pixel * tap_count + tap_index;
        const FloatRegister offsets = load_floats(tap_offsets + 2 * sample_index, 2)[0];
        const TapSampler sampler(patches, shape, pixel, tap_index, offsets[0], offsets[1]);
        const Half* corners[TapSampler::kCornerCount];
        for (int i = 0; i < TapSampler::kCornerCount; ++i)
          corners[i] = input + sampler.pixel_indices[i] * channel_count;
        Half* results = output + sample_index * channel_count;
        for_each_vector(channel_count, [=](int start, auto element_count) {
          const auto load_corner = [&](int corner) { return load_floats(corners[corner] + start, element_count); };
          store_floats(results + start, sampler.interpolate_corners(load_corner), element_count);
        });
      }
    }
  });
}

}  // namespace
}  // namespace camoquant::cpu
