// Shuffles, reductions and transposition across the lanes of a register.
#pragma once

#include "load_store.h"

namespace camoquant::cpu {
namespace {

// Lane i receives lane i ^ kDistance.
template <int kDistance>
CAMOQUANT_INLINE FloatRegister shuffle_xor(FloatRegister values) {
  if constexpr (kDistance < 4) return CAMOQUANT_INTRINSIC(permute_ps)(values, kDistance == 1 ? 0xb1 : 0x4e);
  return permute_lanes(values, kLaneIndices ^ kDistance);
}

// Lane i receives the reduction of all lanes of get_input(i). This tree needs a third of the instructions of reducing
// each input separately.
template <int kInputCount = kLaneCount, class GetInput, class ReduceOp>
CAMOQUANT_INLINE FloatVector<> reduce_inputs_to_lanes(GetInput get_input, ReduceOp reduce_op, int start = 0) {
  if constexpr (kInputCount == 1) {
    return get_input(start);
  } else {
    const FloatRegister low = reduce_inputs_to_lanes<kInputCount / 2>(get_input, reduce_op, start)[0];
    const FloatRegister high =
        reduce_inputs_to_lanes<kInputCount / 2>(get_input, reduce_op, start + kInputCount / 2)[0];
    return reduce_op(deinterleave_lanes<0>(low, high), deinterleave_lanes<1>(low, high));
  }
}

constexpr auto kAddOp = [](FloatVector<> lhs, FloatVector<> rhs) { return lhs + rhs; };
constexpr auto kMaxOp = [](FloatVector<> lhs, FloatVector<> rhs) { return fmaxf(lhs, rhs); };

// results[i] receives the reduction of all lanes of get_row(i).
template <class GetRow, class ReduceOp, class T>
CAMOQUANT_INLINE void reduce_rows(int row_count, GetRow get_row, ReduceOp reduce_op, T* results) {
  for (int start = 0; start < row_count; start += kLaneCount) {
    FloatVector<> inputs[kLaneCount];
    for (int i = 0; i < kLaneCount; ++i) inputs[i] = start + i < row_count ? get_row(start + i) : 0.f;
    store_floats(results + start, reduce_inputs_to_lanes([&](int i) { return inputs[i]; }, reduce_op),
                 row_count - start);
  }
}

template <int kRoundCount = kLaneCount / 2>
CAMOQUANT_INLINE void transpose_registers(FloatRegister (&rows)[kLaneCount]) {
  FloatRegister shuffled[kLaneCount];
  CAMOQUANT_UNROLL
  for (int i = 0; i < kLaneCount / 2; ++i) {
    shuffled[i] = deinterleave_lanes<0>(rows[2 * i], rows[2 * i + 1]);
    shuffled[kLaneCount / 2 + i] = deinterleave_lanes<1>(rows[2 * i], rows[2 * i + 1]);
  }
  std::memcpy(rows, shuffled, sizeof(shuffled));
  if constexpr (kRoundCount > 1) transpose_registers<kRoundCount / 2>(rows);
}

}  // namespace
}  // namespace camoquant::cpu
