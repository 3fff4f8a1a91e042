// Stores and widens packed codes, whose layout is in common/packed_codes.h. Four adjacent lanes hold one group, and one
// shuffle gives each of them one word of it:
//
//   lane               0          1           2           3
//   holds channels     0 .. 7     8 .. 15     16 .. 23    24 .. 31
//   stores bytes       0 .. 3     8 .. 11     4 .. 7      12 .. 15
#pragma once

#include "code_packing.cuh"

namespace camoquant {

constexpr int kPackedGroupLanes = kPackedGroupSize / kVectorSize;

// Returns the address of channel `channel_start`, a multiple of the group size, in row `row` of `rows`.
__device__ __forceinline__ int8_t* get_token_codes(QuantizedRows rows, const QuantizerParams& quantizer, int row,
                                                   int channel_start = 0) {
  return gpu::offset_pointer(rows.codes, row, quantizer.get_row_bytes()) + (channel_start >> quantizer.is_packed());
}

// Stores one vector of a token. All lanes of the warp must call it.
// @param token_codes The result of get_token_codes for `channel_start`, the token's offset in its row.
// @param channel The vector's first channel in the token.
// @param is_active Whether to write. It must be equal for the lanes of a group.
template <bool kMayBePacked = true>
__device__ __forceinline__ void store_code_vector(int8_t* token_codes, const QuantizerParams& quantizer,
                                                  int channel_start, unsigned channel, const GroupCodes& codes,
                                                  bool is_active) {
  if (!kMayBePacked || !quantizer.is_packed()) {
    if (is_active) *reinterpret_cast<CodeVector*>(token_codes + channel) = codes;
    return;
  }
  const unsigned lane = threadIdx.x % kPackedGroupLanes, group = channel / kPackedGroupSize;
  const bool is_high = lane / 2;
  const uint32_t other = __shfl_xor_sync(kFullWarpMask, is_high ? codes[0] : codes[1], 2);
  if (!is_active) return;
  reinterpret_cast<uint32_t*>(token_codes + group * kPackedGroupBytes)[lane % 2 * 2 + lane / 2] =
      is_high ? other | codes[1] << 4 : codes[0] | other << 4;
  const int multiplier_offset = get_multiplier_offset(quantizer.channels - channel_start);
  token_codes[multiplier_offset + channel_start / kPackedGroupSize + group] = codes.multiplier;
}

// Zeroes the bytes after the multipliers of `row`, if it is packed. The lanes 0 to `lane_count` - 1 share the work.
__device__ __forceinline__ void clear_row_padding(int8_t* row, const QuantizerParams& quantizer, int lane,
                                                  int lane_count) {
  if (!quantizer.is_packed()) return;
#pragma unroll 1
  for (int offset = get_padding_offset(quantizer.channels) + lane; offset < quantizer.get_row_bytes();
       offset += lane_count)
    row[offset] = 0;
}

// Converts the nibbles of one group to int8 codes, four at a time.
class NibbleWidener {
 public:
  __device__ __forceinline__ NibbleWidener(NibbleGrid grid, uint32_t multiplier)
      : code_stride_(grid.code_stride * multiplier), min_code_(grid.min_code * multiplier) {}

  // Returns the codes of the low nibbles of `word` for `half` 0, and those of its high nibbles for 1.
  __device__ __forceinline__ uint32_t widen_nibbles(uint32_t word, int half) const {
    return convert_level_bytes(word >> 4 * half & 0xf * kByteBroadcast, min_code_, code_stride_);
  }

 private:
  uint32_t code_stride_, min_code_;
};

}  // namespace camoquant
