// The layout of packed activation codes. docs/reference/formats.md specifies it.
//
//   row     | group 0: 16 bytes | group 1: 16 bytes | ... | one multiplier byte per group | zeros, to 16 bytes |
//   byte j of a group: the nibble of its channel j in bits 0..3, and that of its channel 16 + j in bits 4..7
//
//   code = (min_code + nibble * code_stride) * multiplier
//
// Zero bytes decode to code 0, because the multiplier is then 0.
#pragma once

#include <cstdint>

#include "generated/constants.h"

namespace camoquant {

constexpr int kPackedGroupSize = kBalancedGroupSize, kPackedGroupBytes = kPackedGroupSize / 2;

// The attribute `packing`: the grid that a nibble indexes, or kNone for one int8 code per byte.
enum class CodePacking : int32_t {
  kNone,
  kUnsigned,  // 0, 1, ..., 15
  kSigned,    // -8, -7, ..., 7
  kOdd,       // -15, -13, ..., 15
};

// A grid of fewer than 4 bits uses a subset of the nibbles. With its multiplier, every stored code fits in int8.
struct NibbleGrid {
  int min_code, code_stride;

  // `packing` must not be kNone.
  constexpr explicit NibbleGrid(CodePacking packing)
      : min_code(packing == CodePacking::kOdd      ? -15
                 : packing == CodePacking::kSigned ? -8
                                                   : 0),
        code_stride(packing == CodePacking::kOdd ? 2 : 1) {}

  // Returns the nibble of `code`, a code before its multiplier.
  constexpr int get_nibble(int code) const { return (code - min_code) >> (code_stride - 1); }
};

// Returns the offset of the multipliers in a packed row of `channel_count` channels.
constexpr int get_multiplier_offset(int channel_count) { return channel_count / kPackedGroupSize * kPackedGroupBytes; }

// Returns the offset of the zeros after the multipliers.
constexpr int get_padding_offset(int channel_count) {
  return channel_count / kPackedGroupSize * (kPackedGroupBytes + 1);
}

}  // namespace camoquant
