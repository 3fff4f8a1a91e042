// Unpacking of low-bit weights. docs/reference/formats.md specifies the layout.
#pragma once

#include <type_traits>

#include "arguments.h"
#include "real.h"

namespace camoquant {

constexpr uint32_t kByteBroadcast = 0x01010101u;  // Multiplying a byte by this replicates it into all four bytes.

// A 16 x 64 (n x k) tile has 32 lanes of `bit_width` words each. A lane's words unpack to 8 registers, and a register
// holds the levels of four consecutive k for one n.
constexpr int kWeightTileLanes = 32, kRegistersPerLane = 8;

// The coordinates of a register in its tile. The layout matches the mma.sync fragments, so only the CPU needs these.
constexpr int get_tile_n_offset(int lane, int register_index) {
  return lane / 8 * 4 + (register_index & 2) + lane / 4 % 2;
}
constexpr int get_tile_k_offset(int lane, int register_index) {
  return register_index / 4 * 32 + register_index % 2 * 16 + lane % 4 * 4;
}

// Returns the four levels of register `register_index`, one in each byte.
template <int kBits>
CAMOQUANT_INLINE uint32_t unpack_levels(const uint32_t* lane_words, int register_index) {
  const int word_index = register_index * kBits / 8, shift = register_index * kBits % 8;
  const uint32_t level_mask = ((1u << kBits) - 1) * kByteBroadcast;
  const uint32_t low_word_mask = level_mask & (0xffu >> shift) * kByteBroadcast;
  uint32_t levels = lane_words[word_index] >> shift & low_word_mask;
  if (low_word_mask != level_mask) levels |= lane_words[word_index + 1] << (8 - shift) & level_mask & ~low_word_mask;
  return levels;
}

// Calls `callback` with `bit_width` as a compile-time constant, so that only the inner loop is instantiated per bit
// width. `bit_width` must be at most kMaxBits, which is 4 or 8.
template <int kMaxBits = 8, class Callback>
CAMOQUANT_INLINE void dispatch_bit_width(int bit_width, Callback callback) {
  if (bit_width == 4) return callback(std::integral_constant<int, 4>());
  if (bit_width == 2) return callback(std::integral_constant<int, 2>());
  if (bit_width == 3) return callback(std::integral_constant<int, 3>());
  if constexpr (kMaxBits == 8) callback(std::integral_constant<int, 8>());
}

}  // namespace camoquant
