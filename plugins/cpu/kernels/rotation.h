// The preprocessing of BalancedQuantize: y = H * ((x - mean) * smoothing_scale), where H is a block-diagonal,
// unnormalized Hadamard matrix with blocks of up to 32 channels.
//
//   32 channels    | register 0 | register 1 | ... |      butterfly distance <  kLaneCount: lane shuffles
//                                                         butterfly distance >= kLaneCount: between registers
#pragma once

#include "cross_lane.h"

namespace camoquant::cpu {
namespace {

// Transforms each block of `rotation_size` channels in place.
template <int kDistance = 1, int kVectorCount, class RotationSize>
CAMOQUANT_INLINE void apply_hadamard(FloatVector<kVectorCount>& values, RotationSize rotation_size) {
  if constexpr (kDistance < kVectorCount * kLaneCount) {
    if (kDistance >= rotation_size) return;
    CAMOQUANT_UNROLL
    for (int i = 0; i < kVectorCount; ++i) {
      if constexpr (kDistance < kLaneCount) {
        const FloatRegister sign = kLaneIndices & kDistance ? FloatVector<>(-1.f)[0] : FloatVector<>(1.f)[0];
        values[i] = CAMOQUANT_INTRINSIC(fmadd_ps)(sign, values[i], shuffle_xor<kDistance>(values[i]));
      } else if (const int partner_index = i ^ kDistance / kLaneCount; i < partner_index) {
        const FloatRegister low = values[i], high = values[partner_index];
        values[i] = low + high, values[partner_index] = low - high;
      }
    }
    apply_hadamard<2 * kDistance>(values, rotation_size);
  }
}

// In place. The padding up to `pitch`, a multiple of kCodeAlignment, must be zero and stays zero.
__attribute__((flatten)) void smooth_and_rotate(float* values, int row_count, int pitch,
                                                const QuantizerParams& quantizer) {
  const float* table = quantizer.smoothing_table;
  const int channel_count = quantizer.channels;
  const auto transform_columns = [=](int channel_index, auto vector_count, auto rotation_size) {
    const int element_count = channel_count - channel_index;
    const auto mean = load_floats<vector_count>(table + channel_index, element_count),
               smoothing_scale = load_floats<vector_count>(table + channel_count + channel_index, element_count);
    for (float* row_values = values + channel_index; row_values < values + row_count * pitch; row_values += pitch) {
      auto smoothed_values = (load_floats<vector_count>(row_values) - mean) * smoothing_scale;
      apply_hadamard(smoothed_values, rotation_size);
      store_floats(row_values, smoothed_values);
    }
  };
  if (quantizer.rotation.size == kBalancedGroupSize) {
    for (int start = 0; start < channel_count; start += kBalancedGroupSize)
      transform_columns(start, Constant<kBalancedGroupSize / kLaneCount>(), Constant<kBalancedGroupSize>());
  } else {
    for (int start = 0; start < channel_count; start += kCodeAlignment)
      transform_columns(start, Constant<kCodeAlignment / kLaneCount>(), quantizer.rotation.size);
  }
}

}  // namespace
}  // namespace camoquant::cpu
