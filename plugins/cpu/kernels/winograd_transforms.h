// The 1-D transforms of Winograd's F(4, 3) at the points 0, 1, -1, 2, -2 and infinity, in integers. Four outputs of a
// 3-tap filter take 6 products instead of 12:
//
//   24 * output = transform_output(transform_input(input) * transform_filter(filter))
//
// All fractions are in that factor, so the arithmetic is exact modulo 2^32.
#pragma once

#include <array>

#include "real.h"

namespace camoquant::cpu {
namespace {

constexpr int kWinogradOutputs = 4, kWinogradPoints = 6, kWinogradTaps = 3;

// The coefficients of transform_filter.
constexpr int16_t kFilterCoefficients[kWinogradPoints][kWinogradTaps] = {{1, 0, 0}, {1, 1, 1},  {1, -1, 1},
                                                                         {1, 2, 4}, {1, -2, 4}, {0, 0, 1}};
constexpr int kMaxFilterGain = 7;

template <class T>
CAMOQUANT_INLINE std::array<T, kWinogradPoints> transform_filter(const T (&taps)[kWinogradTaps]) {
  const T near_even = taps[0] + taps[2], far_even = taps[0] + 4 * taps[2], far_odd = taps[1] + taps[1];
  return {taps[0], near_even + taps[1], near_even - taps[1], far_even + far_odd, far_even - far_odd, taps[2]};
}

// The gain is at most 10, so two passes over int8 codes fit in 16 bits.
template <class GetValue>
CAMOQUANT_INLINE auto transform_input(GetValue get_value) {
  using T = decltype(get_value(0));
  const T x0 = get_value(0), x1 = get_value(1), x2 = get_value(2), x3 = get_value(3), x4 = get_value(4),
          x5 = get_value(5);
  const T near_even = x4 - 4 * x2, near_odd = x3 - 4 * x1, far_even = x4 - x2, far_odd = 2 * (x3 - x1);
  return std::array<T, kWinogradPoints>{4 * (x0 - x2) + far_even, near_even + near_odd, near_even - near_odd,
                                        far_even + far_odd,       far_even - far_odd,   x5 - x3 - 2 * far_odd};
}

template <class GetValue>
CAMOQUANT_INLINE auto transform_output(GetValue get_value) {
  using T = decltype(get_value(0));
  const T near_sum = 4 * (get_value(1) + get_value(2)), near_difference = 4 * (get_value(1) - get_value(2)),
          far_sum = get_value(3) + get_value(4), far_difference = 2 * (get_value(3) - get_value(4));
  return std::array<T, kWinogradOutputs>{6 * get_value(0) + far_sum - near_sum, far_difference - near_difference,
                                         4 * far_sum - near_sum,
                                         24 * get_value(5) + 4 * far_difference - near_difference};
}

// Two passes scale the output by 24 * 24 = 9 * 2^6. A multiplication modulo 2^32 removes the 9 and a shift removes the
// rest, which leaves 26 bits.
constexpr uint32_t kModularInverseOf9 = 0x38e38e39;
constexpr int kWinogradShift = 6;
static_assert(9 * kModularInverseOf9 == 1);

}  // namespace
}  // namespace camoquant::cpu
