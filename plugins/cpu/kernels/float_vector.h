// kVectorCount SIMD registers with the arithmetic of one float. With kVectorCount > 1, independent dependency chains
// hide instruction latency.
#pragma once

#include "intrinsics.h"
#include "quantizers.h"

namespace camoquant::cpu {
namespace {

#define CAMOQUANT_RETURN_ELEMENTWISE(expression)                                    \
  FloatVector output;                                                               \
  CAMOQUANT_UNROLL for (int i = 0; i < kVectorCount; ++i) output[i] = (expression); \
  return output

template <int kVectorCount = 1>
struct FloatVector {
  FloatRegister registers[kVectorCount];

  FloatVector() = default;
  CAMOQUANT_INLINE FloatVector(FloatRegister value) {
    CAMOQUANT_UNROLL
    for (int i = 0; i < kVectorCount; ++i) registers[i] = value;
  }
  CAMOQUANT_INLINE FloatVector(float value) : FloatVector(CAMOQUANT_INTRINSIC(set1_ps)(value)) {}

  CAMOQUANT_INLINE FloatRegister& operator[](int index) { return registers[index]; }
  CAMOQUANT_INLINE const FloatRegister& operator[](int index) const { return registers[index]; }
  CAMOQUANT_INLINE FloatVector& operator+=(const FloatVector& rhs) { return *this = *this + rhs; }

  using ConstRef = const FloatVector&;
  CAMOQUANT_INLINE friend FloatVector operator+(ConstRef lhs, ConstRef rhs) {
    CAMOQUANT_RETURN_ELEMENTWISE(lhs[i] + rhs[i]);
  }
  CAMOQUANT_INLINE friend FloatVector operator-(ConstRef lhs, ConstRef rhs) {
    CAMOQUANT_RETURN_ELEMENTWISE(lhs[i] - rhs[i]);
  }
  CAMOQUANT_INLINE friend FloatVector operator*(ConstRef lhs, ConstRef rhs) {
    CAMOQUANT_RETURN_ELEMENTWISE(lhs[i] * rhs[i]);
  }
  CAMOQUANT_INLINE friend FloatVector operator/(ConstRef lhs, ConstRef rhs) {
    CAMOQUANT_RETURN_ELEMENTWISE(lhs[i] / rhs[i]);
  }
  CAMOQUANT_INLINE friend FloatVector operator-(ConstRef value) { CAMOQUANT_RETURN_ELEMENTWISE(-value[i]); }
  CAMOQUANT_INLINE friend FloatVector fmaf(ConstRef lhs, ConstRef rhs, ConstRef addend) {
    CAMOQUANT_RETURN_ELEMENTWISE(CAMOQUANT_INTRINSIC(fmadd_ps)(lhs[i], rhs[i], addend[i]));
  }
  CAMOQUANT_INLINE friend FloatVector fabsf(ConstRef value) {
    CAMOQUANT_RETURN_ELEMENTWISE(FloatRegister(WordRegister(value[i]) & INT32_MAX));
  }
  CAMOQUANT_INLINE friend FloatVector ceilf(ConstRef value) {
    CAMOQUANT_RETURN_ELEMENTWISE(CAMOQUANT_INTRINSIC(ceil_ps)(value[i]));
  }
  CAMOQUANT_INLINE friend FloatVector approximate_reciprocal(ConstRef value) { return 1.f / value; }
  CAMOQUANT_INLINE friend FloatVector multiply_unfused(ConstRef lhs, ConstRef rhs) { return fmaf(lhs, rhs, 0.f); }

  // fminf and fmaxf drop a NaN in `lhs`; compute_max_with_nan keeps it.
  CAMOQUANT_INLINE friend FloatVector fminf(ConstRef lhs, ConstRef rhs) {
    CAMOQUANT_RETURN_ELEMENTWISE(CAMOQUANT_INTRINSIC(min_ps)(lhs[i], rhs[i]));
  }
  CAMOQUANT_INLINE friend FloatVector fmaxf(ConstRef lhs, ConstRef rhs) {
    CAMOQUANT_RETURN_ELEMENTWISE(CAMOQUANT_INTRINSIC(max_ps)(lhs[i], rhs[i]));
  }
  CAMOQUANT_INLINE friend FloatVector compute_max_with_nan(ConstRef lhs, ConstRef rhs) { return fmaxf(rhs, lhs); }

  // The maximum of two non-negative values, compared as integers so that a NaN in either propagates.
  CAMOQUANT_INLINE friend FloatVector select_max_magnitude(ConstRef lhs, ConstRef rhs) {
    CAMOQUANT_RETURN_ELEMENTWISE(
        FloatRegister(CAMOQUANT_INTRINSIC(max_epi32)(IntrinsicRegister(lhs[i]), IntrinsicRegister(rhs[i]))));
  }

  // For exponent <= 100, accurate to 2e-7. The exponent is clamped to avoid denormals, which are slow.
  CAMOQUANT_INLINE friend FloatVector approximate_exp2(ConstRef exponent) {
    constexpr float kExponentRoundingBias = kRoundingBias + 127;
    const FloatVector clamped = compute_max_with_nan(exponent, -100.f), rounded = clamped + kExponentRoundingBias,
                      remainder = clamped - (rounded - kExponentRoundingBias);
    const FloatVector mantissa =
        ((((0.00132647271f * remainder + 0.00967151265f) * remainder + 0.0555073374f) * remainder + 0.240222421f) *
             remainder +
         0.693146978f) *
            remainder +
        1.f;
    CAMOQUANT_RETURN_ELEMENTWISE(mantissa[i] * FloatRegister(WordRegister(rounded[i]) << 23));
  }
};

#undef CAMOQUANT_RETURN_ELEMENTWISE

}  // namespace
}  // namespace camoquant::cpu
