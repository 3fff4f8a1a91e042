// Everything that differs between instruction sets. This directory is compiled once per instruction set, so all its
// definitions have internal linkage.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#include "real.h"

namespace camoquant::cpu {
namespace {

using Half = uint16_t;

#ifdef __AVX512F__
#define CAMOQUANT_INTRINSIC(name) _mm512_##name
constexpr int kLaneCount = 16, kRegisterCount = 32;
#else
#define CAMOQUANT_INTRINSIC(name) _mm256_##name
constexpr int kLaneCount = 8, kRegisterCount = 16;
#endif

using FloatRegister = float __attribute__((vector_size(4 * kLaneCount)));
using WordRegister = uint32_t __attribute__((vector_size(4 * kLaneCount)));
using SignedRegister = int32_t __attribute__((vector_size(4 * kLaneCount)));
using ShortRegister = int16_t __attribute__((vector_size(4 * kLaneCount)));
using ByteRegister = int8_t __attribute__((vector_size(4 * kLaneCount)));
using GroupBytes = uint8_t __attribute__((vector_size(32)));  // The codes of a group of 32 channels.
using GroupShorts = uint16_t __attribute__((vector_size(32)));
using IntrinsicRegister = long long __attribute__((vector_size(4 * kLaneCount)));  // The integer intrinsics' type.

constexpr uint32_t kShortBroadcast = 0x00010001u;  // Multiplying by this replicates a value into both 16-bit halves.

CAMOQUANT_INLINE WordRegister broadcast_word(uint32_t word) {
  return WordRegister(CAMOQUANT_INTRINSIC(set1_epi32)(word));
}

#ifdef __AVX512F__

constexpr WordRegister kLaneIndices = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
using HalfRegister = __m256i;

CAMOQUANT_INLINE bool is_all_zero(WordRegister values) {
  return !_mm512_test_epi32_mask(IntrinsicRegister(values), IntrinsicRegister(values));
}

CAMOQUANT_INLINE FloatRegister permute_lanes(FloatRegister values, WordRegister indices) {
  return _mm512_permutexvar_ps(IntrinsicRegister(indices), values);
}

// Returns the even (kParity = 0) or odd lanes of `low`, followed by those of `high`.
template <int kParity>
CAMOQUANT_INLINE FloatRegister deinterleave_lanes(FloatRegister low, FloatRegister high) {
  return _mm512_permutex2var_ps(low, IntrinsicRegister(2 * kLaneIndices + kParity), high);
}

CAMOQUANT_INLINE __m128i pack_low_bytes(FloatRegister values) {
  return _mm512_cvtepi32_epi8(IntrinsicRegister(values));
}

// Rounds 32 `values` to the nearest integers, saturated to 0..255. NaN gives 0.
CAMOQUANT_INLINE GroupBytes round_to_bytes(const FloatRegister (&values)[2]) {
  const __m512i shorts = _mm512_packs_epi32(_mm512_cvtps_epi32(values[0]), _mm512_cvtps_epi32(values[1]));
  const __m256i bytes = _mm256_packus_epi16(_mm512_castsi512_si256(shorts), _mm512_extracti64x4_epi64(shorts, 1));
  return GroupBytes(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7)));
}

// Loads `byte_count` < sizeof(Vector) bytes, and zeroes the rest.
template <class Vector>
CAMOQUANT_INLINE Vector load_partial_vector(const void* source, int byte_count) {
  const uint64_t mask = (uint64_t{1} << byte_count) - 1;
  if constexpr (sizeof(Vector) == sizeof(FloatRegister))
    return Vector(_mm512_maskz_loadu_epi8(mask, source));
  else
    return Vector(_mm256_maskz_loadu_epi8(mask, source));
}

template <class Vector>
CAMOQUANT_INLINE void store_partial_vector(void* destination, Vector values, int byte_count) {
  const uint64_t mask = (uint64_t{1} << byte_count) - 1;
  if constexpr (sizeof(Vector) == sizeof(FloatRegister))
    _mm512_mask_storeu_epi8(destination, mask, IntrinsicRegister(values));
  else
    _mm256_mask_storeu_epi8(destination, mask, __m256i(values));
}

#else

constexpr WordRegister kLaneIndices = {0, 1, 2, 3, 4, 5, 6, 7};
using HalfRegister = __m128i;

CAMOQUANT_INLINE bool is_all_zero(WordRegister values) { return _mm256_testz_si256(__m256i(values), __m256i(values)); }

CAMOQUANT_INLINE FloatRegister permute_lanes(FloatRegister values, WordRegister indices) {
  return _mm256_permutevar8x32_ps(values, IntrinsicRegister(indices));
}

template <int kParity>
CAMOQUANT_INLINE FloatRegister deinterleave_lanes(FloatRegister low, FloatRegister high) {
  return FloatRegister(
      _mm256_permute4x64_epi64(IntrinsicRegister(_mm256_shuffle_ps(low, high, kParity ? 0xdd : 0x88)), 0xd8));
}

CAMOQUANT_INLINE __m128i pack_low_bytes(FloatRegister values) {
  const IntrinsicRegister packed_halves =
      _mm256_shuffle_epi8(IntrinsicRegister(values), IntrinsicRegister(broadcast_word(0x0c080400)));
  return _mm256_castsi256_si128(IntrinsicRegister(permute_lanes(FloatRegister(packed_halves), 4 * kLaneIndices)));
}

CAMOQUANT_INLINE GroupBytes round_to_bytes(const FloatRegister (&values)[4]) {
  const auto pack_pair = [&](int index) {
    return _mm256_packs_epi32(_mm256_cvtps_epi32(values[index]), _mm256_cvtps_epi32(values[index + 1]));
  };
  return GroupBytes(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(pack_pair(0), pack_pair(2)),
                                                _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// AVX2 masks whole words only. Other sizes take a call, whose result is not forwarded from the store buffer.
__attribute__((noinline)) void copy_bytes(void* destination, const void* source, int byte_count) {
  std::memcpy(destination, source, byte_count);
}

CAMOQUANT_INLINE __m256i make_word_mask(int byte_count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(byte_count), __m256i(4 * kLaneIndices));
}

template <class Vector>
CAMOQUANT_INLINE Vector load_partial_vector(const void* source, int byte_count) {
  const int* words = static_cast<const int*>(source);
  if (byte_count % 4 == 0) {
    if constexpr (sizeof(Vector) == sizeof(FloatRegister))
      return Vector(_mm256_maskload_epi32(words, make_word_mask(byte_count)));
    else
      return Vector(_mm_maskload_epi32(words, _mm256_castsi256_si128(make_word_mask(byte_count))));
  }
  Vector values = {};
  copy_bytes(&values, source, byte_count);
  return values;
}

template <class Vector>
CAMOQUANT_INLINE void store_partial_vector(void* destination, Vector values, int byte_count) {
  int* words = static_cast<int*>(destination);
  if (byte_count % 4) {
    const Vector copy = values;
    copy_bytes(destination, &copy, byte_count);
  } else if constexpr (sizeof(Vector) == sizeof(FloatRegister)) {
    _mm256_maskstore_epi32(words, make_word_mask(byte_count), __m256i(values));
  } else {
    _mm_maskstore_epi32(words, _mm256_castsi256_si128(make_word_mask(byte_count)), __m128i(values));
  }
}

#endif

// The dot product in each lane is that of four unsigned `levels` and four signed `codes`. The assembly works on a
// copy of `accumulators`, because GCC may otherwise keep their array in memory.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

constexpr bool kHas16BitAccumulators = false;

// Inline assembly, because GCC emits redundant register moves around the intrinsic.
CAMOQUANT_INLINE void accumulate_dot_products(WordRegister& accumulators, WordRegister levels, WordRegister codes) {
  WordRegister sums = accumulators;
#ifdef __AVX512VNNI__
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(codes));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(levels), "x"(codes));
#endif
  accumulators = sums;
}

// Adds, in each lane, the dot product of two pairs of signed 16-bit values.
CAMOQUANT_INLINE void accumulate_short_products(WordRegister& accumulators, WordRegister lhs, WordRegister rhs) {
#ifdef __AVX512VNNI__
  asm("vpdpwssd %2, %1, %0" : "+v"(accumulators) : "v"(lhs), "v"(rhs));
#else
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(accumulators) : "x"(lhs), "x"(rhs));
#endif
}

#else

constexpr bool kHas16BitAccumulators = true;

// Adds to two 16-bit sums per lane, which must be widened before they overflow. Volatile assembly keeps the order of
// the unrolled microkernel, which otherwise spills registers.
CAMOQUANT_INLINE void accumulate_dot_products(WordRegister& accumulators, WordRegister levels, WordRegister codes) {
  WordRegister sums = accumulators, products;
  asm volatile("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(levels), "v"(codes));
  accumulators = sums;
}

CAMOQUANT_INLINE void accumulate_short_products(WordRegister& accumulators, WordRegister lhs, WordRegister rhs) {
  WordRegister products;
  asm volatile("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(accumulators), "=&v"(products) : "v"(lhs), "v"(rhs));
}

#endif

CAMOQUANT_INLINE ShortRegister extend_codes(HalfRegister codes) {
  return ShortRegister(CAMOQUANT_INTRINSIC(cvtepi8_epi16)(codes));
}

// Returns the first (`pair_index` = 0) or last two bytes of each lane of `levels`, extended to 16 bits.
CAMOQUANT_INLINE ShortRegister extend_level_pairs(WordRegister levels, int pair_index) {
  const WordRegister byte_indices = ((kLaneIndices & 3) * 4 + 2 * pair_index) * kShortBroadcast + 0x80018000u;
  return ShortRegister(CAMOQUANT_INTRINSIC(shuffle_epi8)(IntrinsicRegister(levels), IntrinsicRegister(byte_indices)));
}

// Returns each lane's dot product as two 16-bit sums.
CAMOQUANT_INLINE WordRegister compute_dot_products(WordRegister levels, WordRegister codes) {
  WordRegister products;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(levels), "v"(codes));
  return products;
}

// Multiplies the two 16-bit `sums` of each lane by `factors`, and adds them in 32 bits.
CAMOQUANT_INLINE WordRegister widen_dot_products(WordRegister sums, WordRegister factors) {
  return WordRegister(CAMOQUANT_INTRINSIC(madd_epi16)(IntrinsicRegister(sums), IntrinsicRegister(factors)));
}

}  // namespace
}  // namespace camoquant::cpu
