// Per-token quantization of any RowSource. For the dynamic schemes:
//
//   scale = max over groups of radius / (quant_max * max_multiplier)
//   multiplier = clamp(ceil(radius / (quant_max * scale)), 1, max_multiplier)      for each group
//   code = multiplier * (the grid point nearest to x / (multiplier * scale))
//
//   task: a range of rows, in blocks that fit in L1       stage           vector lanes
//            +---------+---------+---------+              radii           groups
//   row 0    | group 0 | group 1 | group 2 |              scales          rows
//   row 1    | group 3 | group 4 | group 5 |              multipliers     groups
//            +---------+---------+---------+              codes           channels
//
// A per-image scale needs an additional first pass over the rows, which computes the maximum radius.
#pragma once

#include <vector>

#include "group_statistics.h"
#include "narrow_quantize.h"
#include "packed_rows.h"
#include "packing.h"
#include "rotation.h"
#include "row_source.h"

namespace camoquant::cpu {
namespace {

// The table reads as zero for padding channels, which gives code 0.
void write_static_codes(const float* values, int row_count, const QuantizerParams& quantizer, QuantizedRows codes) {
  const int channel_count = quantizer.channels, padded_channel_count = pad_channel_count(channel_count);
  for (int channel_index = 0; channel_index < padded_channel_count; channel_index += kLaneCount) {
    const auto channel_quantizers = load_static_quantizer([&](int row) {
      return load_floats(quantizer.quant_table + row * channel_count + channel_index, channel_count - channel_index);
    });
    for (int offset = channel_index; offset < row_count * padded_channel_count; offset += padded_channel_count)
      store_codes(codes.codes + offset, channel_quantizers.compute_biased_code(load_floats(values + offset)));
  }
  std::fill_n(codes.row_scale, row_count, 1.f);
}

// Quantizes one block of rows. The constructor computes the clip radii.
template <QuantScheme kScheme>
class GroupQuantizer {
 public:
  // Reduces group_size for a token with few channels, to reduce padding. With order statistics it is unchanged,
  // because their ranks are relative to group_size.
  static int get_group_size(const QuantizerParams& quantizer) {
    int group_size = quantizer.groups.group_size;
    while (!has_order_statistics(quantizer.groups) && group_size / 2 >= pad_channel_count(quantizer.channels))
      group_size /= 2;
    return group_size;
  }

  // Avoids a pitch that is a multiple of 2 KiB, with which rows would map to the same cache sets.
  static int get_row_pitch(const QuantizerParams& quantizer) {
    const int alignment = max(get_group_size(quantizer), kCodeAlignment),
              aligned_channel_count = round_up(quantizer.channels, alignment);
    return aligned_channel_count % 512 ? aligned_channel_count : aligned_channel_count + alignment;
  }

  GroupQuantizer(float* values, int row_count, const QuantizerParams& quantizer)
      : quantizer_(quantizer),
        values_(values),
        row_count_(row_count),
        group_size_(get_group_size(quantizer)),
        groups_per_row_(get_row_pitch(quantizer) / group_size_),
        padded_group_count_(round_up(row_count * groups_per_row_, kLaneCount)),
        radii_(get_scratch(ScratchSlot::kTablesPrimary, 2 * padded_group_count_)) {
    if (kScheme == QuantScheme::kBalanced)
      smooth_and_rotate(values, row_count, groups_per_row_ * group_size_, quantizer);
    compute_group_radii(values, row_count * groups_per_row_, group_size_, groups_per_row_ * group_size_, quantizer,
                        radii_);
  }

  float get_max_radius() const { return *std::max_element(radii_, radii_ + row_count_ * groups_per_row_); }

  // `image_radius` is the image's maximum radius for a per-image scale, and otherwise null.
  __attribute__((flatten)) void quantize_rows(QuantizedRows codes, const float* image_radius) {
    // In place: each group's radius becomes its multiplier, and its scale becomes its inverse step size.
    float *multipliers = radii_, *inverse_step_sizes = radii_ + padded_group_count_, *scales = codes.row_scale;
    const auto get_row_maxima = [&](int row) {
      FloatVector<> max_radius = 0.f;
      for_each_vector(groups_per_row_, [&](int offset, auto element_count) {
        max_radius =
            fmaxf(max_radius, mask_tail(load_floats(radii_ + row * groups_per_row_ + offset), element_count, 0.f));
      });
      return max_radius;
    };
    if (!image_radius) reduce_rows(row_count_, get_row_maxima, kMaxOp, scales);
    for_each_vector(row_count_, [&](int row, auto element_count) {
      const auto get_max_radii = [&] {
        return image_radius ? *image_radius : load_floats(scales + row, element_count);
      };
      store_floats(
          scales + row,
          compute_shared_scale<kScheme>(quantizer_, quantizer_.groups.scope == ScaleScope::kFixed, get_max_radii),
          element_count);
    });
    for (int row = 0; row < row_count_; ++row)
      for (int offset = 0; offset < groups_per_row_; offset += kLaneCount)
        store_floats(inverse_step_sizes + row * groups_per_row_ + offset, FloatVector<>(scales[row]));
    for (int start = 0; start < padded_group_count_; start += kLaneCount) {
      const GroupStepSizes<kScheme, FloatVector<>> step_sizes(quantizer_, load_floats(inverse_step_sizes + start));
      const FloatVector<> multiplier = step_sizes.compute_multiplier(load_floats(radii_ + start));
      store_floats(multipliers + start, multiplier),
          store_floats(inverse_step_sizes + start, step_sizes.compute_inverse_step_size(multiplier));
    }
    if (quantizer_.is_packed())
      write_packed_codes(codes.codes, multipliers, inverse_step_sizes);
    else if (kScheme == QuantScheme::kBalanced && group_size_ == kBalancedGroupSize)
      write_balanced_codes(codes.codes, multipliers, inverse_step_sizes);
    else if (group_size_ < kLaneCount)
      write_codes<kMinGroupSize, 1>(codes.codes, multipliers, inverse_step_sizes);
    else if (group_size_ == kBalancedGroupSize && quantizer_.channels % group_size_ == 0)
      write_codes<kLaneCount, kBalancedGroupSize / kLaneCount>(codes.codes, multipliers, inverse_step_sizes);
    else
      write_codes<kLaneCount, 1>(codes.codes, multipliers, inverse_step_sizes);
  }

 private:
  // Returns a function that computes a group's 32 levels as bytes. It adds `signed_offset` to signed levels.
  auto make_level_function(const float* inverse_step_sizes, int signed_offset = 0) const {
    const LevelMapper<kScheme> level_mapper(quantizer_);
    const __m256i max_levels = _mm256_set1_epi8(static_cast<uint8_t>(level_mapper.get_max_level()));
    return [=, values = values_](int64_t group_index) {
      const auto group_values = load_floats<kBalancedGroupSize / kLaneCount>(values + group_index * kBalancedGroupSize);
      const decltype(group_values) inverse_step_size = inverse_step_sizes[group_index];
      if constexpr (kScheme == QuantScheme::kBalanced) {
        const GroupBytes levels =
            round_to_bytes(level_mapper.compute_unclamped_level(group_values, inverse_step_size).registers);
        return GroupBytes(_mm256_min_epu8(__m256i(levels), max_levels));
      } else {
        return round_to_bytes((level_mapper.compute_level(group_values, inverse_step_size) + kRoundingBias -
                               (kRoundingBias - signed_offset))
                                  .registers);
      }
    };
  }

  void write_packed_codes(int8_t* codes, const float* multipliers, const float* inverse_step_sizes) const {
    const NibbleGrid grid(quantizer_.packing);
    const auto compute_levels = make_level_function(inverse_step_sizes, -grid.min_code);
    const uint8_t nibble_offset =
        kScheme == QuantScheme::kBalanced ? grid.get_nibble(BalancedCodeRange(quantizer_).quant_min) : 0;
    const int group_count = quantizer_.channels / kPackedGroupSize, row_bytes = quantizer_.get_row_bytes(),
              groups_per_row = groups_per_row_;
    for (int64_t start = 0, end = row_count_ * groups_per_row; start < end;
         start += groups_per_row, codes += row_bytes) {
      for (int i = 0; i < group_count; ++i)
        store_packed_group(codes + i * kPackedGroupBytes, compute_levels(start + i) + nibble_offset);
      store_multipliers(codes + group_count * kPackedGroupBytes, multipliers + start, group_count);
    }
  }

  // Clamps and multiplies a group's 32 levels as bytes. A 16-bit multiplication serves two bytes, because each product
  // is less than 256. Overwrites `multipliers`.
  void write_balanced_codes(int8_t* codes, float* multipliers, const float* inverse_step_sizes) const {
    const BalancedCodeRange range(quantizer_);
    const auto compute_levels = make_level_function(inverse_step_sizes);
    const int channel_count = quantizer_.channels, padded_channel_count = pad_channel_count(channel_count),
              row_count = row_count_, groups_per_row = groups_per_row_;
    for (int start = 0; start < padded_group_count_; start += kLaneCount)
      store_vector(multipliers + start,
                   (WordRegister((load_floats(multipliers + start) + kRoundingBias)[0]) & 0xff) * kShortBroadcast);
    const auto broadcast_byte = [](int value) { return GroupBytes(_mm256_set1_epi8(value)); };
    const GroupBytes offsets = broadcast_byte(-range.quant_min), stride_mask = broadcast_byte(1 - range.level_stride);
    const auto compute_codes = [=](int64_t group_index) {
      const GroupBytes levels = compute_levels(group_index);
      const GroupShorts multiplier = GroupShorts(_mm256_broadcast_ss(multipliers + group_index));
      return GroupBytes(GroupShorts(levels + (levels & stride_mask)) * multiplier) -
             GroupBytes(GroupShorts(offsets) * multiplier);
    };
    const int tail_start = channel_count / kBalancedGroupSize * kBalancedGroupSize;
    GroupBytes tail_mask = {};
    for (int i = 0; i < channel_count - tail_start; ++i) tail_mask[i] = 0xff;
    for (int row = 0; row < row_count; ++row, codes += padded_channel_count) {
      int64_t group_index = row * groups_per_row;
      for (int start = 0; start < tail_start; start += kBalancedGroupSize)
        store_vector(codes + start, compute_codes(group_index++));
      if (tail_start < channel_count)
        store_vector(codes + tail_start, compute_codes(group_index) & tail_mask, padded_channel_count - tail_start);
    }
  }

  // Each iteration writes kVectorCount vectors of kCodeCount codes, all from one group.
  template <int kCodeCount, int kVectorCount>
  void write_codes(int8_t* codes, const float* multipliers, const float* inverse_step_sizes) const {
    const int channel_count = quantizer_.channels, padded_channel_count = pad_channel_count(channel_count),
              log2_group_size = __builtin_ctz(group_size_);
    const int row_count = row_count_, pitch = groups_per_row_ * group_size_;
    const float* values = values_;
    const LevelMapper<kScheme> level_mapper(quantizer_);
    const BalancedCodeRange range(quantizer_);
    for (int row = 0; row < row_count; ++row, codes += padded_channel_count) {
      for (int channel_index = 0, offset = row * pitch; channel_index < padded_channel_count;
           channel_index += kCodeCount * kVectorCount, offset += kCodeCount * kVectorCount) {
        const FloatVector<kVectorCount> inverse_step_size = inverse_step_sizes[offset >> log2_group_size];
        auto levels = level_mapper.compute_level(load_floats<kVectorCount>(values + offset), inverse_step_size) +
                      kRoundingBias - kRoundingBias;
        if (kScheme == QuantScheme::kBalanced)
          levels = levels * static_cast<float>(range.level_stride) + static_cast<float>(range.quant_min);
        const auto biased_codes = levels * multipliers[offset >> log2_group_size] + kRoundingBias;
        CAMOQUANT_UNROLL
        for (int i = 0; i < kVectorCount; ++i)
          store_codes<kCodeCount>(codes + channel_index + i * kCodeCount, biased_codes[i]);
      }
      // Padding is zeroed explicitly: a grid of odd codes has no zero, and an overflow corrupts all codes.
      if (channel_count < padded_channel_count)
        store_partial_vector(codes + channel_count, HalfRegister{}, padded_channel_count - channel_count);
    }
  }

  const QuantizerParams& quantizer_;
  float* values_;
  int row_count_, group_size_, groups_per_row_, padded_group_count_;
  float* radii_;
};

template <QuantScheme kScheme>
void quantize_rows_with_scheme(const RowSource& source, int batch_size, const QuantizerParams& quantizer,
                               QuantizedRows codes, ThreadPool& thread_pool) {
  using BlockQuantizer = GroupQuantizer<kScheme>;
  const int row_bytes = quantizer.get_row_bytes(),
            pitch = kScheme == QuantScheme::kStatic ? row_bytes : BlockQuantizer::get_row_pitch(quantizer);
  const int64_t segment_count = has_image_scale(quantizer) ? batch_size : 1,
                segment_row_count = source.row_count / segment_count;
  const Partition partition = source.partition_rows(segment_row_count, thread_pool);
  const auto for_each_block = [&](auto callback) {
    thread_pool.parallel_for(segment_count * partition.get_range_count(), [&](int64_t task_index) {
      const int64_t range_index = task_index % partition.get_range_count();
      source.for_each_block(
          task_index / partition.get_range_count() * segment_row_count + partition.get_start(range_index),
          partition.get_length(range_index), pitch, [&](int64_t row_start, int row_count, float* values) {
            for (int offset = 0; offset < row_count * row_bytes; offset += kCacheLineBytes)
              __builtin_prefetch(codes.codes + row_start * row_bytes + offset, 1);
            callback(task_index, values, row_count,
                     QuantizedRows{codes.codes + row_start * row_bytes, codes.row_scale + row_start});
          });
    });
  };
  if constexpr (kScheme == QuantScheme::kStatic) {
    for_each_block([&](int64_t, float* values, int row_count, QuantizedRows block_codes) {
      write_static_codes(values, row_count, quantizer, block_codes);
    });
  } else {
    std::vector<float> task_radii(has_image_scale(quantizer) ? segment_count * partition.get_range_count() : 0);
    if (!task_radii.empty()) {
      for_each_block([&](int64_t task_index, float* values, int row_count, QuantizedRows) {
        task_radii[task_index] =
            fmaxf(task_radii[task_index], BlockQuantizer(values, row_count, quantizer).get_max_radius());
      });
      for (auto image_radii = task_radii.begin(); image_radii != task_radii.end();
           image_radii += partition.get_range_count())
        std::fill_n(image_radii, partition.get_range_count(),
                    float{*std::max_element(image_radii, image_radii + partition.get_range_count())});
    }
    for_each_block([&](int64_t task_index, float* values, int row_count, QuantizedRows block_codes) {
      BlockQuantizer(values, row_count, quantizer)
          .quantize_rows(block_codes, task_radii.empty() ? nullptr : &task_radii[task_index]);
    });
  }
}

void run_quantize(const RowSource& source, int batch_size, const QuantizerParams& quantizer, QuantizedRows codes,
                  ThreadPool& thread_pool) {
  if (is_narrow_image(quantizer)) return quantize_narrow_image(source, batch_size, quantizer, codes, thread_pool);
  const auto quantize_function =
      quantizer.scheme == QuantScheme::kStatic     ? quantize_rows_with_scheme<QuantScheme::kStatic>
      : quantizer.scheme == QuantScheme::kBalanced ? quantize_rows_with_scheme<QuantScheme::kBalanced>
                                                   : quantize_rows_with_scheme<QuantScheme::kTokenGroups>;
  quantize_function(source, batch_size, quantizer, codes, thread_pool);
}

}  // namespace
}  // namespace camoquant::cpu
