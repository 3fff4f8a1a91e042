// The depthwise filters process one slab of 32 channels at a time, which is a cache line of each input pixel. They then
// read each line once, even if a power-of-two pixel pitch maps a whole row to one cache set.
#pragma once

#include "load_store.h"
#include "spatial_arguments.h"

namespace camoquant::cpu {
namespace {

constexpr int kSlabChannels = 32, kSlabVectorCount = kSlabChannels / kLaneCount;

// Adjacent pixels of one output row, and the destination of a slab's results.
struct Segment {
  int output_row;  // Counts the output rows of all images.
  int x_start, pixel_count;
  float* results;
  int64_t result_pitch;
  bool is_gated;  // Whether `results` holds factors by which the filter's outputs are multiplied.

  CAMOQUANT_INLINE void store_result(float* destination, FloatVector<> values, int element_count) const {
    if (is_gated) values = values * load_floats(destination, element_count);
    store_floats(destination, values, element_count);
  }
};

// Calls callback(vector_index, element_count) for each register that `channel_count` channels of a slab occupy.
template <class Callback>
CAMOQUANT_INLINE void for_each_slab_vector(int channel_count, Callback callback) {
  CAMOQUANT_UNROLL
  for (int i = 0; i < kSlabVectorCount; ++i) {
    if (channel_count >= (i + 1) * kLaneCount)
      callback(i, kFullCount);
    else if (channel_count > i * kLaneCount)
      callback(i, channel_count - i * kLaneCount);
  }
}

// Calls `callback` with a slab's `channel_count`, as a compile-time constant if it is a multiple of 8.
template <class Callback>
CAMOQUANT_INLINE void dispatch_slab_channels(int channel_count, Callback callback) {
  if (channel_count % kVectorSize != 0) return callback(channel_count);
  dispatch_count<kSlabChannels / kVectorSize>(
      channel_count / kVectorSize, [&](auto count) { callback(Constant<decltype(count)::value * kVectorSize>()); });
}

}  // namespace
}  // namespace camoquant::cpu
