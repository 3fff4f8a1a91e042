// Reads and writes rows of packed codes (common/packed_codes.h). A group's 32 nibbles are the bytes of one register.
#pragma once

#include <array>

#include "load_store.h"

namespace camoquant::cpu {
namespace {

CAMOQUANT_INLINE void store_packed_group(int8_t* destination, GroupBytes nibbles) {
  const __m128i high_nibbles = _mm_slli_epi16(_mm256_extracti128_si256(__m256i(nibbles), 1), 4);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(destination), _mm256_castsi256_si128(__m256i(nibbles)) | high_nibbles);
}

// Writes the `group_count` multipliers of a row and its padding. Reads `multipliers` up to the next register.
CAMOQUANT_INLINE void store_multipliers(int8_t* destination, const float* multipliers, int group_count) {
  for (int start = 0; start < pad_channel_count(group_count); start += kLaneCount) {
    const FloatVector<> values = start < group_count ? load_floats(multipliers + start) : 0.f;
    store_codes(destination + start, mask_tail(values, max(group_count - start, 0), 0.f) + kRoundingBias);
  }
}

class PackedRowReader {
 public:
  explicit PackedRowReader(const MatmulParams& matmul)
      : group_count_(matmul.channels / kPackedGroupSize), grid_(matmul.packing), table_(select_table(matmul.packing)) {}

  // Returns the maximum magnitude of a code before its multiplier.
  int get_max_quotient() const { return max(-grid_.min_code, grid_.min_code + 15 * grid_.code_stride); }

  void unpack_codes(const int8_t* row, int8_t* codes) const {
    for_each_group(row, codes, [](int multiplier) { return multiplier; });
  }

  // Writes the codes before their multipliers, and the multipliers as the microkernel's factors.
  void unpack_factored_codes(const int8_t* row, int8_t* codes, uint32_t* factors, int factor_stride) const {
    for_each_group(row, codes, [&](int multiplier) {
      *factors = multiplier * kShortBroadcast, factors += factor_stride;
      return 1;
    });
  }

 private:
  using CodeTable = std::array<std::array<uint8_t, 16>, 256>;  // [multiplier][nibble]

  template <CodePacking kPacking>
  static constexpr CodeTable kCodeTable = [] {
    CodeTable table = {};
    for (int i = 0; i < 256 * 16; ++i)
      table[i / 16][i % 16] = (NibbleGrid(kPacking).min_code + i % 16 * NibbleGrid(kPacking).code_stride) * (i / 16);
    return table;
  }();

  static const CodeTable* select_table(CodePacking packing) {
    return packing == CodePacking::kOdd      ? &kCodeTable<CodePacking::kOdd>
           : packing == CodePacking::kSigned ? &kCodeTable<CodePacking::kSigned>
                                             : &kCodeTable<CodePacking::kUnsigned>;
  }

  // select_multiplier(stored multiplier) returns the one to apply to a group.
  template <class SelectMultiplier>
  CAMOQUANT_INLINE void for_each_group(const int8_t* row, int8_t* codes, SelectMultiplier select_multiplier) const {
    const auto load_twice = [](const void* bytes) {
      return _mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(bytes)));
    };
    const CodeTable& table = *table_;
    const auto* multiplier = reinterpret_cast<const uint8_t*>(row) + group_count_ * kPackedGroupBytes;
    for (const uint8_t* end = multiplier + group_count_; multiplier < end;
         ++multiplier, row += kPackedGroupBytes, codes += kPackedGroupSize) {
      const GroupBytes nibbles =
          GroupBytes(_mm256_srlv_epi32(load_twice(row), _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4))) & 15;
      store_vector(codes, _mm256_shuffle_epi8(load_twice(&table[select_multiplier(*multiplier)]), __m256i(nibbles)));
    }
  }

  int group_count_;
  NibbleGrid grid_;
  const CodeTable* table_;
};

}  // namespace
}  // namespace camoquant::cpu
