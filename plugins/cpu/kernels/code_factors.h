// Reduces the magnitude of codes, for 8-bit weights on processors without VNNI. There, two products of a full code and
// a full level already overflow the 16-bit sums. A low-bit code is a small level times its group's multiplier, so each
// group of 32 codes is divided by its greatest common divisor, which the microkernel applies when it widens the sums:
//
//   maximum quotient        8    16    32    64    128
//   widening interval       8     4     2     1    8, in two passes over the high and the low nibbles
//   instructions per dot  2.1  2.25   2.5     3    4.25
//
// widening.h doubles the interval for most tiles. Packed codes already have their factors.
// The result is exact for any codes.
#pragma once

#include <array>

#include "widening.h"

namespace camoquant::cpu {
namespace {

static_assert(sizeof(GroupBytes) == kGroupK);

bool needs_factors(const WeightPanels& panels) { return kHas16BitAccumulators && panels.levels_per_byte == 1; }

// With few columns, the nibble passes cost less than finding the factors.
bool is_factoring_faster(const WeightPanels& panels) { return needs_factors(panels) && panels.padded_n > kLaneCount; }

CAMOQUANT_INLINE int get_min_byte(GroupBytes values) {
  __m128i minima = _mm_min_epu8(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  minima = _mm_min_epu8(minima, _mm_srli_epi16(minima, 8));
  return _mm_cvtsi128_si32(_mm_minpos_epu16(minima)) & 0xff;
}

// Entry i is floor(65535 / (i + 1)), twice. The high half of (x + 1) times that is floor(x / (i + 1)) for a byte x.
constexpr auto kReciprocals = [] {
  std::array<uint32_t, 256> reciprocals = {};
  for (int i = 0; i < 256; ++i) reciprocals[i] = UINT16_MAX / (i + 1) * kShortBroadcast;
  return reciprocals;
}();

// Divides a group of `codes` in place by its greatest common divisor, and returns that as a factor. Euclid's algorithm
// starts with the minimum nonzero magnitude, which is usually the result. Updates `max_quotients`.
CAMOQUANT_INLINE uint32_t factor_group(int8_t* codes, GroupBytes& max_quotients) {
  const __m256i values = load_vector<__m256i>(codes);
  const GroupBytes magnitudes = GroupBytes(_mm256_abs_epi8(values));
  const GroupShorts dividends = GroupShorts(magnitudes + 1);
  for (GroupBytes remainders = magnitudes;;) {
    const int divisor_index = get_min_byte(remainders - 1);  // Zeros wrap around to 255.
    const uint32_t factor = (divisor_index + 1) * kShortBroadcast;
    const auto divide_shorts = [reciprocal = _mm256_set1_epi32(kReciprocals[divisor_index])](GroupShorts shorts) {
      return GroupShorts(_mm256_mulhi_epu16(__m256i(shorts), reciprocal));
    };
    const GroupShorts quotients = divide_shorts(dividends & 0xff) | divide_shorts(dividends >> 8) << 8;
    remainders = magnitudes - GroupBytes(quotients * GroupShorts(_mm256_set1_epi32(factor)));
    if (!_mm256_testz_si256(__m256i(remainders), __m256i(remainders))) continue;
    max_quotients = GroupBytes(_mm256_max_epu8(__m256i(max_quotients), __m256i(quotients)));
    store_vector(codes, _mm256_sign_epi8(__m256i(quotients), values));
    return factor;
  }
}

// Factors each group of `length` codes, and returns the maximum quotient.
int factor_groups(int8_t* codes, int64_t length, uint32_t* factors, int factor_stride) {
  GroupBytes max_quotients = {};
  for (int64_t start = 0; start < length; start += kGroupK, factors += factor_stride)
    *factors = factor_group(codes + start, max_quotients);
  return UINT8_MAX - get_min_byte(~max_quotients);
}

// Splits each of `k` codes as 16 * high + low, both from -8 to 8. `codes` receives the high parts, followed by the low.
void split_nibbles(int8_t* codes, int k) {
  for (int start = 0; start < k; start += kGroupK) {
    const GroupBytes offset_codes = load_vector<GroupBytes>(codes + start) ^ 128;
    const GroupBytes carries = offset_codes >> 3 & 1;
    store_vector(codes + start, (offset_codes >> 4) + carries - 8);
    store_vector(codes + k + start, (offset_codes & 15) - (carries << 4));
  }
}

}  // namespace
}  // namespace camoquant::cpu
