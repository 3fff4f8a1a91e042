// Bilinear resizing of an FP16 channels-last feature map:
//
//   output[y, x, :] = bilinear sample of the input at ((y, x) + offset) * (row_step, column_step) - offset
//
// A task is a tile of output pixels. It keeps the two most recent input rows, interpolated horizontally, in FP32:
//
//   lower row     | pixel 0 | pixel 1 | ...  |     An output row blends them as flat arrays, so all lanes are in use
//   upper row     | pixel 0 | pixel 1 | ...  |     for any channel count.
#pragma once

#include <utility>
#include <vector>

#include "interpolation.h"
#include "load_store.h"
#include "memory.h"
#include "partition.h"
#include "spatial_arguments.h"

namespace camoquant::cpu {
namespace {

// Interpolates rows horizontally.
class RowInterpolator {
 public:
  explicit RowInterpolator(const ResizeParams& resize)
      : channel_count_(resize.input.channels), has_narrow_sources_(channel_count_ == 1) {
    for (int x = 0; x < resize.width + kLaneCount; ++x) {
      const LinearInterpolator& column =
          columns_.emplace_back(min(x, resize.width - 1), resize.column_step, resize.offset, resize.input.shape.width);
      lower_indices_.push_back(column.lower_index), upper_indices_.push_back(column.upper_index);
      upper_weights_.push_back(column.upper_weight);
      has_narrow_sources_ &= column.upper_index - lower_indices_[max(x - kLaneCount + 1, 0)] < kLaneCount;
    }
  }

  // Writes `column_count` output pixels from `column_start` to `results`, and overruns them by less than a register.
  void interpolate_row(const Half* input_row, int column_start, int column_count, float* results) const {
    const int64_t channel_count = channel_count_;
    const int column_end = column_start + column_count, source_start = lower_indices_[column_start],
              source_length = (upper_indices_[column_end - 1] + 1 - source_start) * channel_count;
    float* sources = get_scratch(ScratchSlot::kValuesSecondary, source_length + kLaneCount);
    store_floats(sources + source_length, FloatVector<>(0.f));
    copy_row(input_row + source_start * channel_count, sources, source_length);
    if (has_narrow_sources_) {
      for (int x = column_start; x < column_end; x += kLaneCount, results += kLaneCount) {
        const FloatRegister window = load_floats(sources + lower_indices_[x] - source_start)[0];
        const auto select_sources = [&](const std::vector<uint32_t>& indices) -> FloatVector<> {
          return permute_lanes(window, load_vector<WordRegister>(&indices[x]) - lower_indices_[x]);
        };
        store_floats(results, interpolate_linearly(select_sources(lower_indices_), select_sources(upper_indices_),
                                                   load_floats(&upper_weights_[x])));
      }
      return;
    }
    for (int x = column_start; x < column_end; ++x, results += channel_count) {
      const LinearInterpolator column = columns_[x];
      const float *lower = sources + (column.lower_index - source_start) * channel_count,
                  *upper = sources + (column.upper_index - source_start) * channel_count;
      for (int offset = 0; offset < channel_count; offset += kLaneCount)
        store_floats(results + offset,
                     column.interpolate_values(load_floats(lower + offset), load_floats(upper + offset)));
    }
  }

 private:
  int channel_count_;
  bool has_narrow_sources_;  // Whether one register holds the sources of any kLaneCount adjacent outputs.
  std::vector<LinearInterpolator> columns_;
  std::vector<uint32_t> lower_indices_, upper_indices_;  // These repeat columns_, for vector loads.
  std::vector<float> upper_weights_;
};

void run_resize(const ResizeParams& resize, Half* output, ThreadPool& thread_pool) {
  constexpr int kTileRowCount = 32, kTileRowElements = 2048;
  const FeatureMapShape& shape = resize.input.shape;
  const int64_t channel_count = resize.input.channels;
  const RowInterpolator row_interpolator(resize);
  const Partition rows(int64_t{shape.batch_size} * resize.height, kTileRowCount / thread_pool.task_size_divisor),
      columns(resize.width, kTileRowElements / thread_pool.task_size_divisor / channel_count);
  thread_pool.parallel_for(rows.get_range_count() * columns.get_range_count(), [&](int64_t task_index) {
    const int64_t row_range = task_index / columns.get_range_count(),
                  column_range = task_index % columns.get_range_count();
    const int column_start = columns.get_start(column_range), column_count = columns.get_length(column_range),
              length = column_count * channel_count, pitch = round_up(length, kLaneCount) + kLaneCount;
    float* cached_rows = get_scratch(ScratchSlot::kValuesPrimary, 2 * pitch);
    int64_t cached_row_indices[2] = {-1, -1};
    const auto get_row = [&](int64_t input_row) {
      float* values = cached_rows + input_row % 2 * pitch;
      if (std::exchange(cached_row_indices[input_row % 2], input_row) != input_row)
        row_interpolator.interpolate_row(
            static_cast<const Half*>(resize.input.data) + input_row * shape.width * channel_count, column_start,
            column_count, values);
      return values;
    };
    for (int output_row = rows.get_start(row_range), end = rows.get_start(row_range + 1); output_row < end;
         ++output_row) {
      const LinearInterpolator vertical(output_row % resize.height, resize.row_step, resize.offset, shape.height);
      const int image_row_start = output_row / resize.height * shape.height;
      const float *lower = get_row(image_row_start + vertical.lower_index),
                  *upper = get_row(image_row_start + vertical.upper_index);
      Half* results = output + (int64_t{output_row} * resize.width + column_start) * channel_count;
      for_each_vector(length, [=](int offset, auto element_count) {
        store_floats(results + offset,
                     vertical.interpolate_values(load_floats(lower + offset), load_floats(upper + offset)),
                     element_count);
      });
    }
  });
}

}  // namespace
}  // namespace camoquant::cpu
