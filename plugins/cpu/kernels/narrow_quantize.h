// BalancedQuantize of an image with few channels, such as RGB, for which one vector per token would be mostly padding.
// Without a rotation or multipliers, each code depends only on its value, its channel and the image's scale, so the
// lanes run over consecutive tokens:
//
//   values    | r g b r g b r g | b r g b r g b r | g b r g b r g b |      the tables repeat after `channels` registers
//   codes     | r g b 0 ... 0 | r g b 0 ... 0 | ...                        kCodeAlignment bytes per token
#pragma once

#include <vector>

#include "group_statistics.h"
#include "row_source.h"

namespace camoquant::cpu {
namespace {

bool is_narrow_image(const QuantizerParams& quantizer) {
  return quantizer.scheme == QuantScheme::kBalanced && quantizer.channels < kCodeAlignment / 2 &&
         has_image_scale(quantizer) && quantizer.rotation.size == 1 && quantizer.groups.max_multiplier == 1;
}

__attribute__((flatten)) void quantize_narrow_image(const RowSource& source, int batch_size,
                                                    const QuantizerParams& quantizer, QuantizedRows codes,
                                                    ThreadPool& thread_pool) {
  constexpr QuantScheme kScheme = QuantScheme::kBalanced;
  using CodeRow = int8_t __attribute__((vector_size(kCodeAlignment)));
  const int channel_count = quantizer.channels, period = channel_count * kLaneCount;
  float tables[2][kCodeAlignment * kLaneCount];
  for (int i = 0; i < 2 * period; ++i)
    tables[i / period][i % period] = quantizer.smoothing_table[i / period * channel_count + i % channel_count];
  CodeRow channel_mask = {};
  for (int i = 0; i < channel_count; ++i) channel_mask[i] = -1;
  const auto for_each_smoothed_vector = [&](const float* values, int row_count, auto callback) {
    int table_offset = 0;
    for_each_vector(row_count * channel_count, [&](int start, auto element_count) {
      const FloatVector<> smoothed_values =
          (load_floats(values + start) - load_floats(tables[0] + table_offset)) * load_floats(tables[1] + table_offset);
      callback(start, mask_tail(smoothed_values, element_count, 0.f));
      table_offset = table_offset + kLaneCount == period ? 0 : table_offset + kLaneCount;
    });
  };

  const int64_t image_row_count = source.row_count / batch_size;
  const Partition partition(image_row_count, kElementsPerTask / thread_pool.task_size_divisor / channel_count);
  std::vector<FloatVector<>> task_maxima(partition.get_range_count());
  for (int64_t image_start = 0; image_start < source.row_count; image_start += image_row_count) {
    const auto for_each_block = [&](auto callback) {
      thread_pool.parallel_for(partition.get_range_count(), [&](int64_t task_index) {
        source.for_each_block(image_start + partition.get_start(task_index), partition.get_length(task_index),
                              channel_count, [&](auto... block) { callback(task_index, block...); });
      });
    };
    std::fill(task_maxima.begin(), task_maxima.end(), 0.f);
    for_each_block([&](int64_t task_index, int64_t, int row_count, float* values) {
      FloatVector<> maxima = task_maxima[task_index];
      for_each_smoothed_vector(values, row_count, [&](int, FloatVector<> smoothed_values) {
        maxima = select_max_magnitude(maxima, fabsf(smoothed_values));
      });
      task_maxima[task_index] = replace_nan_with_infinity(maxima);
    });
    float max_magnitude = 0.f;
    for (const FloatVector<>& maxima : task_maxima)
      for (int lane = 0; lane < kLaneCount; ++lane) max_magnitude = max(max_magnitude, maxima[0][lane]);
    const FloatVector<> scale = compute_shared_scale<kScheme>(
        quantizer, false, [&] { return FloatVector<>(max_magnitude * quantizer.rotation.clip_ratio); });
    const FloatVector<> inverse_step_size =
        GroupStepSizes<kScheme, FloatVector<>>(quantizer, scale).compute_inverse_step_size(1.f);

    for_each_block([&](int64_t, int64_t row_start, int row_count, float* values) {
      const LevelMapper<kScheme> level_mapper(quantizer);
      const BalancedCodeRange range(quantizer);
      int8_t* dense_codes = get_scratch<int8_t>(ScratchSlot::kTablesPrimary, row_count * channel_count);
      for_each_smoothed_vector(values, row_count, [&](int start, FloatVector<> smoothed_values) {
        const FloatVector<> levels =
            level_mapper.compute_level(smoothed_values, inverse_step_size) + kRoundingBias - kRoundingBias;
        store_codes(dense_codes + start,
                    levels * static_cast<float>(range.level_stride) + (range.quant_min + kRoundingBias));
      });
      CodeRow code_row;
      for (int row = 0; row < row_count; ++row) {
        std::memcpy(&code_row, dense_codes + row * channel_count, kCodeAlignment);
        code_row &= channel_mask;
        std::memcpy(codes.codes + (row_start + row) * kCodeAlignment, &code_row, kCodeAlignment);
      }
      for_each_vector(row_count, [&](int row, auto element_count) {
        store_floats(codes.row_scale + row_start + row, scale, element_count);
      });
    });
  }
}

}  // namespace
}  // namespace camoquant::cpu
