// Chooses how many k iterations the microkernel accumulates in 16 bits, on processors without VNNI. A 16-bit sum
// receives two adjacent codes of each iteration, each times a level from 0 to max_level. It therefore lies between
//
//   -max_level * (sum of its negative codes' magnitudes)   and   max_level * (sum of its positive codes).
//
// The worst case gives an interval for any codes. Real codes have both signs and are far from their maximum, so most
// tiles pass this check for a longer interval. The accumulators are exact either way.
#pragma once

#include "microkernel.h"
#include "packing.h"

namespace camoquant::cpu {
namespace {

// Returns the k iterations whose products cannot overflow 16 bits, which may be 0.
constexpr int compute_widening_interval(int max_level, int max_code) {
  return INT16_MAX / (2 * max_level * max(max_code, 1));
}

// Sums the 16-bit halves of each kCount adjacent lanes.
template <int kCount>
CAMOQUANT_INLINE ShortRegister sum_adjacent_lanes(ShortRegister values) {
  if constexpr (kCount > 1)
    return sum_adjacent_lanes<kCount / 2>(values + ShortRegister(shuffle_xor<kCount / 2>(FloatRegister(values))));
  return values;
}

// Returns whether no 16-bit sum of kInterval iterations can overflow, for `row_count` rows of `k` codes.
template <int kInterval>
__attribute__((flatten)) bool is_interval_exact(const int8_t* codes, int64_t pitch, int row_count, int k,
                                                int max_level) {
  constexpr int kRegisterBytes = sizeof(ByteRegister), kSpanBytes = max(kInterval * kDotProductK, kRegisterBytes);
  const WordRegister ones = broadcast_word(kByteBroadcast);
  ShortRegister max_sums = {};
  const auto check_span = [&](const int8_t* span_codes, auto byte_count) {
    ShortRegister positive_sums = {}, signed_sums = {};
    CAMOQUANT_UNROLL
    for (int offset = 0; offset < kSpanBytes; offset += kRegisterBytes) {
      const ByteRegister values = load_vector<ByteRegister>(span_codes + offset, byte_count - offset);
      positive_sums += ShortRegister(compute_dot_products(ones, WordRegister(values > 0 ? values : 0)));
      signed_sums += ShortRegister(compute_dot_products(ones, WordRegister(values)));
    }
    // The first reduction step also packs the positive and the negative sums into one register.
    const FloatRegister positive = FloatRegister(positive_sums), negative = FloatRegister(positive_sums - signed_sums);
    const ShortRegister sums =
        sum_adjacent_lanes<min(kInterval, kLaneCount) / 2>(ShortRegister(deinterleave_lanes<0>(positive, negative)) +
                                                           ShortRegister(deinterleave_lanes<1>(positive, negative)));
    max_sums = sums > max_sums ? sums : max_sums;
  };
  for (int row = 0; row < row_count; ++row, codes += pitch) {
    int start = 0;
    for (; start + kSpanBytes <= k; start += kSpanBytes) check_span(codes + start, kFullCount);
    if (start < k) check_span(codes + start, k - start);
  }
  return is_all_zero(WordRegister(max_sums > static_cast<int16_t>(INT16_MAX / max_level)));
}

}  // namespace
}  // namespace camoquant::cpu
