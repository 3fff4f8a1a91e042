// Converts a vector of levels to int8 codes, packed four to a word.
#pragma once

#include "packing.h"
#include "quantizers.h"
#include "vector.cuh"

namespace camoquant {

using CodeVector = AlignedArray<uint32_t, kVectorSize / 4>;

// Packs the low byte of each value. The values must include kRoundingBias.
__device__ __forceinline__ CodeVector pack_low_bytes(const FloatVector& biased_values) {
  const auto pack_pair = [&](int i) {
    return __byte_perm(bit_cast<uint32_t>(biased_values[i]), bit_cast<uint32_t>(biased_values[i + 1]), 0x40);
  };
  return {__byte_perm(pack_pair(0), pack_pair(2), 0x5410), __byte_perm(pack_pair(4), pack_pair(6), 0x5410)};
}

// Computes min_code + level * level_stride on four bytes at once. Each result must fit in int8, so that no byte carries
// into the next.
__device__ __forceinline__ uint32_t convert_level_bytes(uint32_t levels, uint32_t min_code, uint32_t level_stride) {
  return (levels * level_stride + (128 + min_code) * kByteBroadcast) ^ 128 * kByteBroadcast;
}

__device__ __forceinline__ uint32_t convert_to_uint8(float value) {
  return bit_cast<uint32_t>(value + kRoundingBias) & 0xff;
}

// A vector of a quantization group. Each byte is a code or, if the quantizer packs its codes, a nibble.
struct GroupCodes : CodeVector {
  uint32_t multiplier;
};

// Rounds `levels`, the results of LevelMapper, and converts them to codes or nibbles.
template <QuantScheme kScheme>
__device__ __forceinline__ GroupCodes make_group_codes(FloatVector levels, const QuantizerParams& quantizer,
                                                       float multiplier, bool is_packed) {
  constexpr bool kIsBalanced = kScheme == QuantScheme::kBalanced;
  const BalancedCodeRange range(quantizer);
  const int level_offset = kIsBalanced ? 0 : 1 << (quantizer.groups.bits - 1);
  const int quant_min = kIsBalanced ? range.quant_min : -level_offset,
            level_stride = kIsBalanced ? range.level_stride : 1;
#pragma unroll
  for (float& level : levels.values) level += kRoundingBias + level_offset;
  GroupCodes codes = {pack_low_bytes(levels), convert_to_uint8(multiplier)};
  const uint32_t min_code =
      is_packed ? NibbleGrid(quantizer.packing).get_nibble(quant_min) : quant_min * codes.multiplier;
#pragma unroll
  for (uint32_t& word : codes.values)
    word = convert_level_bytes(word, min_code, is_packed ? 1 : level_stride * codes.multiplier);
  return codes;
}

// Zeroes the codes of all channels from `channel_count` on. `codes` starts at `channel_start`.
__device__ __forceinline__ CodeVector zero_padding_codes(CodeVector codes, int channel_start, int channel_count) {
  const uint64_t valid_mask =
      channel_start < channel_count ? ~uint64_t{0} >> 8 * max(channel_start + kVectorSize - channel_count, 0) : 0;
  return bit_cast<CodeVector>(bit_cast<uint64_t>(codes) & valid_mask);
}

}  // namespace camoquant
