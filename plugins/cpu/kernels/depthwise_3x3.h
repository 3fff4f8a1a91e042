// The 3 x 3 depthwise filter with stride 1 and padding 1. It has too few taps to amortize staging, so a window slides
// over the FP16 input. Each column is converted once for its three outputs:
//
//   input column x (3 rows)  ---+----------+----------+
//                               v          v          v
//   accumulators              left       middle     right
//   output pixel              x - 1        x        x + 1       `left` is then complete and is stored
#pragma once

#include "depthwise_slabs.h"

namespace camoquant::cpu {
namespace {

class SlidingFilter {
 public:
  static constexpr int kMaxSegmentPixels = kMaxExtent;

  static bool is_supported(const ConvGeometry& geometry) {
    return std::memcmp(&geometry, &kDepthwiseGeometry, sizeof(geometry)) == 0;
  }

  explicit SlidingFilter(const DepthwiseConvParams& layer) : layer_(layer) {}

  // Selects `channel_count` input channels from `channel_start`, at most kSlabChannels, for the following calls.
  void select_slab(int channel_start, int channel_count) {
    channel_start_ = channel_start, channel_count_ = channel_count;
  }

  void filter_segment(const Segment& segment) const {
    dispatch_slab_channels(channel_count_, [&](auto channel_count) { slide_window(segment, channel_count); });
  }

 private:
  template <class ChannelCount>
  __attribute__((noinline, flatten)) void slide_window(const Segment segment, ChannelCount channel_count) const {
    const int64_t pitch = layer_.input.channels;
    const int width = layer_.input.shape.width, y = segment.output_row % layer_.input.shape.height;
    // A row of padding repeats the middle row, with taps of zero.
    const bool has_row[3] = {y > 0, true, y + 1 < layer_.input.shape.height};
    const int64_t row_offsets[3] = {-has_row[0] * width * pitch, 0, has_row[2] * width * pitch};
    FloatVector<> taps[kSlabVectorCount][kFilterTableRows], middle[kSlabVectorCount], right[kSlabVectorCount];
    const float* filter = layer_.filter_table + channel_start_;
    CAMOQUANT_UNROLL
    for (int index = 0; index < kFilterTableRows; ++index, filter += pitch)
      for_each_slab_vector(channel_count, [&](int i, auto element_count) {
        taps[i][index] = index == 9 || has_row[index / 3] ? load_floats(filter + i * kLaneCount, element_count) : 0.f;
        middle[i] = right[i] = taps[i][index];  // The last row is the bias.
      });

    const int x_start = max(segment.x_start - 1, 0), x_end = min(segment.x_start + segment.pixel_count + 1, width);
    const Half* column = static_cast<const Half*>(layer_.input.data) + channel_start_ +
                         (int64_t{segment.output_row} * width + x_start) * pitch;
    const int64_t prefetch_offset = row_offsets[2] + segment.pixel_count * pitch;  // The upper rows are cached.
    float* results = segment.results;
    const auto accumulate_column = [&](auto is_left_stored) {
      __builtin_prefetch(column + prefetch_offset, 0, 2);
      for_each_slab_vector(channel_count, [&](int i, auto element_count) {
        FloatVector<> left = middle[i];
        middle[i] = right[i], right[i] = taps[i][9];
        CAMOQUANT_UNROLL
        for (int row = 0; row < 3; ++row) {
          const FloatVector<> values = load_floats(column + row_offsets[row] + i * kLaneCount, element_count);
          left += values * taps[i][3 * row + 2], middle[i] += values * taps[i][3 * row + 1],
              right[i] += values * taps[i][3 * row];
        }
        if (is_left_stored) segment.store_result(results + i * kLaneCount, left, element_count);
      });
      column += pitch, results += is_left_stored ? segment.result_pitch : 0;
    };
    for (int x = x_start; x <= segment.x_start; ++x) accumulate_column(std::false_type());
    for (int x = segment.x_start + 1; x < x_end; ++x) accumulate_column(std::true_type());
    if (segment.x_start + segment.pixel_count == width)
      for_each_slab_vector(channel_count, [&](int i, auto element_count) {
        segment.store_result(results + i * kLaneCount, middle[i], element_count);
      });
  }

  const DepthwiseConvParams& layer_;
  int channel_start_ = 0, channel_count_ = 0;
};

}  // namespace
}  // namespace camoquant::cpu
