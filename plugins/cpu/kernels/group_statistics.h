// The clip radius of each group in a block of rows: max |x| over the group, scaled by clip_ratio or bounded by order
// statistics (compute_clip_radius).
//
// Each lane handles one group. For order statistics the groups are transposed, so that one sorting network sorts all of
// them at once:
//
//                  lane 0     lane 1     ...
//   columns_[0]    group 0    group 1           element 0 of each group
//   columns_[1]    group 0    group 1           element 1 ...
#pragma once

#include "cross_lane.h"
#include "memory.h"

namespace camoquant::cpu {
namespace {

// Lane i receives the maximum magnitude of group i, or 0 if i >= remaining_group_count.
template <class GroupSize, class GroupCount>
__attribute__((flatten)) FloatVector<> compute_max_magnitudes(const float* values, GroupSize group_size,
                                                              GroupCount remaining_group_count) {
  const auto get_group_maxima = [&](int index) -> FloatVector<> {
    if (index >= remaining_group_count) return 0.f;
    FloatVector<> max_magnitudes = fabsf(load_floats(values + index * group_size));
    for (int offset = kLaneCount; offset < group_size; offset += kLaneCount)
      max_magnitudes = select_max_magnitude(max_magnitudes, fabsf(load_floats(values + index * group_size + offset)));
    return max_magnitudes;
  };
  return reduce_inputs_to_lanes(get_group_maxima,
                                [](FloatVector<> lhs, FloatVector<> rhs) { return select_max_magnitude(lhs, rhs); });
}

// kLaneCount groups, one per lane, for percentile clipping and DCRP.
class SortedGroups {
 public:
  struct GroupView {
    const SortedGroups& parent;
    int lane;

    float get_ranked_magnitude(int rank) const {
      const int scaled_rank = ceil_div(rank * static_cast<int>(parent.valid_counts_[0][lane]), parent.group_size_);
      return scaled_rank ? parent.columns_[scaled_rank - 1][0][lane] : 0.f;
    }
    float compute_stddev() const { return sqrtf(parent.variances_[0][lane]); }
  };

  // `valid_counts` has each group's channel count without padding. The padding in `values` must be zero.
  SortedGroups(const float* values, int group_size, int remaining_group_count, FloatVector<> valid_counts)
      : group_size_(group_size), valid_counts_(valid_counts) {
    for (int start = 0; start < group_size; start += kLaneCount) {
      FloatRegister registers[kLaneCount];
      for (int i = 0; i < kLaneCount; ++i)
        registers[i] =
            load_floats(values + i * group_size + start, i < remaining_group_count ? group_size - start : 0)[0];
      transpose_registers(registers);
      std::copy_n(registers, kLaneCount, columns_ + start);
    }
    FloatVector<> sums = 0.f, sums_of_squares = 0.f;
    for (int i = 0; i < group_size; ++i) sums += columns_[i];
    const FloatVector<> divisors = fmaxf(valid_counts, 1.f), means = sums / divisors;
    for (int i = 0; i < group_size; ++i) {
      const auto is_valid_channel = valid_counts[0] > static_cast<float>(i);
      const FloatVector<> centered = is_valid_channel ? (columns_[i] - means)[0] : FloatVector<>(0.f)[0],
                          magnitudes = fabsf(columns_[i]);
      sums_of_squares += centered * centered, max_magnitudes = select_max_magnitude(max_magnitudes, magnitudes);
      columns_[i] = is_valid_channel ? magnitudes[0] : FloatVector<>(INFINITY)[0];
    }
    variances_ = sums_of_squares / divisors;
  }

  FloatVector<> max_magnitudes = 0.f;

  // Batcher's bitonic network.
  void sort_magnitudes() {
    for (int sequence_length = 2; sequence_length <= group_size_; sequence_length *= 2) {
      for (int distance = sequence_length / 2; distance > 0; distance /= 2) {
        for (int pair_index = 0; pair_index < group_size_ / 2; ++pair_index) {
          const int low_index = pair_index + (pair_index & -distance),
                    high_index = low_index ^ (2 * distance == sequence_length ? sequence_length - 1 : distance);
          const FloatVector<> lhs = columns_[low_index], rhs = columns_[high_index];
          columns_[low_index] = fminf(lhs, rhs), columns_[high_index] = fmaxf(lhs, rhs);
        }
      }
    }
  }

 private:
  int group_size_;
  FloatVector<> valid_counts_, variances_, columns_[kMaxGroupSize];
};

// Infinity survives the max reductions, and so propagates to the scale and the layer's output.
CAMOQUANT_INLINE FloatVector<> replace_nan_with_infinity(FloatVector<> radii) { return fminf(radii, INFINITY); }

void compute_group_radii(const float* values, int group_count, int group_size, int pitch,
                         const QuantizerParams& quantizer, float* radii) {
  const GroupParams& group_params = quantizer.groups;
  for (int group_start = 0; group_start < group_count; group_start += kLaneCount, values += kLaneCount * group_size) {
    const int remaining_group_count = group_count - group_start;
    if (group_size >= kLaneCount && !has_order_statistics(group_params)) {
      const bool is_fast_path = group_size == kBalancedGroupSize && remaining_group_count >= kLaneCount;
      const FloatVector<> max_magnitudes =
          is_fast_path ? compute_max_magnitudes(values, Constant<kBalancedGroupSize>(), kFullCount)
                       : compute_max_magnitudes(values, group_size, remaining_group_count);
      store_floats(radii + group_start, replace_nan_with_infinity(max_magnitudes) *
                                            (quantizer.smoothing_table ? quantizer.rotation.clip_ratio : 1.f));
      continue;
    }
    FloatVector<> valid_counts;
    for (int i = 0; i < kLaneCount; ++i)
      valid_counts[0][i] = std::clamp(quantizer.channels - (group_start + i) * group_size % pitch, 0, group_size);
    SortedGroups sorted_groups(values, group_size, remaining_group_count, valid_counts);
    store_floats(radii + group_start, replace_nan_with_infinity(sorted_groups.max_magnitudes));
    if (!has_order_statistics(group_params)) continue;
    sorted_groups.sort_magnitudes();
    for (int i = 0; i < kLaneCount; ++i)
      radii[group_start + i] =
          compute_clip_radius(radii[group_start + i], SortedGroups::GroupView{sorted_groups, i}, group_params);
  }
}

}  // namespace
}  // namespace camoquant::cpu
