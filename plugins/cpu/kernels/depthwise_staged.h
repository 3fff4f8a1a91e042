// The depthwise filter of any geometry.
//
// A slab's taps and input rows are first staged in FP32, with their padding, so that the taps of several output rows
// share each conversion. With a stride, a row is split by phase, so that adjacent outputs always read adjacent staged
// pixels. For stride 2:
//
//   input row      0 1 2 3 4 5 6 7 8
//   staged row     0 2 4 6 8 | 1 3 5 7 -
//
// The filter then accumulates a tile of 8 or 4 output pixels in registers, with one channel per lane.
#pragma once

#include "depthwise_slabs.h"
#include "memory.h"

namespace camoquant::cpu {
namespace {

// Copies `channel_count` channels of a slab to `destination`, followed by zeros up to the end of a register.
template <class T>
CAMOQUANT_INLINE void stage_slab(const T* source, float* destination, int channel_count) {
  for_each_slab_vector(channel_count, [&](int i, auto element_count) {
    store_floats(destination + i * kLaneCount, load_floats(source + i * kLaneCount, element_count));
  });
}

class StagedFilter {
 public:
  static constexpr int kMaxSegmentPixels = 32;

  // `layer` must not have a gate. The filter uses ScratchSlot::kTablesPrimary of the calling thread.
  explicit StagedFilter(const DepthwiseConvParams& layer)
      : layer_(layer),
        geometry_(layer.geometry),
        halo_length_((geometry_.kernel_shape[1] - 1) * geometry_.dilations[1] / geometry_.strides[1]),
        phase_pitch_((kMaxSegmentPixels + halo_length_) * kSlabChannels),
        row_pitch_(phase_pitch_ * geometry_.strides[1]),
        output_height_(layer.get_output_shape().height) {
    const int tap_element_count = (layer.get_tap_count() + 1) * kSlabChannels;
    taps_ = get_scratch(ScratchSlot::kTablesPrimary,
                        tap_element_count + static_cast<size_t>(geometry_.kernel_shape[0]) * row_pitch_);
    staged_rows_ = taps_ + tap_element_count;
    for (int column = 0; column < geometry_.kernel_shape[1]; ++column) {
      const int x = column * geometry_.dilations[1];
      tap_offsets_[column] = x % geometry_.strides[1] * phase_pitch_ + x / geometry_.strides[1] * kSlabChannels;
    }
  }

  // Selects `channel_count` input channels from `channel_start`, at most kSlabChannels, for the following calls.
  void select_slab(int channel_start, int channel_count) {
    channel_start_ = channel_start, channel_count_ = channel_count, x_start_ = -1;
    const int64_t pitch = layer_.input.channels;
    const float* source = layer_.filter_table + channel_start;
    float* taps = taps_;
    for (int index = 0, tap_count = layer_.get_tap_count(); index <= tap_count; ++index)
      stage_slab(source + index * pitch, taps + index * kSlabChannels, channel_count);
  }

  // Consecutive segments with the same columns share staged rows.
  void filter_segment(const Segment& segment) {
    const int kernel_height = geometry_.kernel_shape[0], height = layer_.input.shape.height,
              image_row_start = segment.output_row / output_height_ * height,
              y_start = segment.output_row % output_height_ * geometry_.strides[0] - geometry_.pads[0],
              x_start = segment.x_start, pixel_count = round_up(segment.pixel_count, kTilePixels / 2);
    if (x_start != x_start_ || pixel_count != pixel_count_) std::fill_n(staged_row_indices_, kernel_height, -1);
    x_start_ = x_start, pixel_count_ = pixel_count, window_row_count_ = 0;
    for (int tap_row = 0, slot = -1; tap_row < kernel_height; ++tap_row) {
      const int y = y_start + tap_row * geometry_.dilations[0];
      if (y < 0 || y >= height) continue;
      slot = slot < 0 ? y / geometry_.dilations[0] % kernel_height : slot + 1 < kernel_height ? slot + 1 : 0;
      float* staged_row = staged_rows_ + static_cast<int64_t>(slot) * row_pitch_;
      if (staged_row_indices_[slot] != image_row_start + y) stage_row(image_row_start + y, staged_row);
      staged_row_indices_[slot] = image_row_start + y;
      window_rows_[window_row_count_++] = {staged_row, taps_ + tap_row * geometry_.kernel_shape[1] * kSlabChannels};
    }
    const int dense_width = geometry_.strides[1] * geometry_.dilations[1] == 1 ? geometry_.kernel_shape[1] : 0;
    if (dense_width == 3) return filter_tiles<3>(segment);
    if (dense_width == 5) return filter_tiles<5>(segment);
    if (dense_width == 7) return filter_tiles<7>(segment);
    filter_tiles<0>(segment);
  }

 private:
  static constexpr int kTilePixels = 8;

  struct WindowRow {
    const float *pixels, *taps;
  };

  __attribute__((noinline, flatten)) void stage_row(int64_t input_row, float* staged_row) const {
    const int64_t pitch = layer_.input.channels;
    const int width = layer_.input.shape.width, stride = geometry_.strides[1], length = pixel_count_ + halo_length_;
    const Half* row = static_cast<const Half*>(layer_.input.data) + input_row * width * pitch + channel_start_;
    for (int phase = 0; phase < stride; ++phase) {
      float *destination = staged_row + phase * phase_pitch_, *end = destination + length * kSlabChannels;
      int x = x_start_ * stride + phase - geometry_.pads[1];
      for (; x < 0 && destination != end; x += stride, destination += kSlabChannels)
        store_floats(destination, FloatVector<kSlabVectorCount>(0.f));
      dispatch_slab_channels(channel_count_, [&](auto channel_count) {
        for (const Half* source = row + x * pitch; x < width && destination != end;
             x += stride, source += stride * pitch, destination += kSlabChannels) {
          __builtin_prefetch(source + kSlabChannels, 0, 2);  // For the next slab.
          stage_slab(source, destination, channel_count);
        }
      });
      for (; destination != end; destination += kSlabChannels)
        store_floats(destination, FloatVector<kSlabVectorCount>(0.f));
    }
  }

  // kDenseWidth is the kernel width if the horizontal stride and dilation are 1, or 0 for the general loop.
  template <int kDenseWidth>
  __attribute__((noinline, flatten)) void filter_tiles(const Segment segment) const {
    const int channel_count = channel_count_;
    const auto filter_channels = [&](int pixel_start, auto tile_pixel_count) {
      for (int offset = 0; offset < channel_count; offset += kLaneCount)
        filter_tile<kDenseWidth, tile_pixel_count>(segment, pixel_start, offset, channel_count - offset);
    };
    int pixel_start = 0;
    for (; pixel_start + kTilePixels / 2 < segment.pixel_count; pixel_start += kTilePixels)
      filter_channels(pixel_start, Constant<kTilePixels>());
    if (pixel_start < segment.pixel_count) filter_channels(pixel_start, Constant<kTilePixels / 2>());
  }

  template <int kDenseWidth, int kPixelCount>
  void filter_tile(const Segment& segment, int pixel_start, int channel_offset, int element_count) const {
    const int pixel_offset = pixel_start * kSlabChannels + channel_offset;
    FloatVector<> accumulators[kPixelCount];
    const FloatVector<> bias = load_floats(staged_rows_ - kSlabChannels + channel_offset);
    CAMOQUANT_UNROLL
    for (int i = 0; i < kPixelCount; ++i) accumulators[i] = bias;
    for (const WindowRow* row = window_rows_; row != window_rows_ + window_row_count_; ++row) {
      const float *pixels = row->pixels + pixel_offset, *row_taps = row->taps + channel_offset;
      asm("" : "+r"(pixels), "+r"(row_taps));  // Keeps each constant offset a displacement, not a spilled index.
      if constexpr (kDenseWidth > 0) {
        FloatVector<> taps[kDenseWidth];
        CAMOQUANT_UNROLL
        for (int column = 0; column < kDenseWidth; ++column)
          taps[column] = load_floats(row_taps + column * kSlabChannels);
        // The inputs alternate between the tile's halves, which shortens the wait for each accumulator.
        constexpr int kInputCount = kPixelCount + kDenseWidth - 1;
        CAMOQUANT_UNROLL
        for (int index = 0; index < kInputCount; ++index) {
          const int x = index / 2 + index % 2 * ((kInputCount + 1) / 2);
          FloatVector<> values = load_floats(pixels + x * kSlabChannels);
          asm("" : "+v"(values[0]));  // Keeps the compiler from repeating the load in each FMA.
          CAMOQUANT_UNROLL
          for (int column = 0; column < kDenseWidth; ++column)
            if (x - column >= 0 && x - column < kPixelCount)
              accumulators[x - column] = fmaf(values, taps[column], accumulators[x - column]);
        }
      } else {
        for (int column = 0; column < geometry_.kernel_shape[1]; ++column) {
          const FloatVector<> tap = load_floats(row_taps + column * kSlabChannels);
          const float* tap_pixels = pixels + tap_offsets_[column];
          asm("" : "+r"(tap_pixels));
          CAMOQUANT_UNROLL
          for (int i = 0; i < kPixelCount; ++i)
            accumulators[i] = fmaf(load_floats(tap_pixels + i * kSlabChannels), tap, accumulators[i]);
        }
      }
    }
    float* results = segment.results + pixel_start * segment.result_pitch + channel_offset;
    const auto store_pixels = [&](auto stored_element_count) {
      CAMOQUANT_UNROLL
      for (int i = 0; i < kPixelCount; ++i, results += segment.result_pitch)
        if (pixel_start + i < segment.pixel_count) store_floats(results, accumulators[i], stored_element_count);
    };
    element_count >= kLaneCount ? store_pixels(kFullCount) : store_pixels(element_count);
  }

  const DepthwiseConvParams& layer_;
  const ConvGeometry geometry_;
  const int halo_length_, phase_pitch_, row_pitch_, output_height_;
  float *taps_, *staged_rows_;  // The bias is the last row of taps_, directly before staged_rows_.
  int channel_start_ = 0, channel_count_ = 0, x_start_ = -1, pixel_count_ = 0, window_row_count_ = 0;
  int tap_offsets_[kMaxFilterExtent];         // The offset of each kernel column in a staged row.
  int staged_row_indices_[kMaxFilterExtent];  // The input row in each slot of staged_rows_, or -1.
  WindowRow window_rows_[kMaxFilterExtent];   // The kernel rows that are not padding.
};

}  // namespace
}  // namespace camoquant::cpu
