// Unpacks low-bit weights to int8 mma fragments in registers.
#pragma once

#include "code_packing.cuh"

namespace camoquant {

// One lane's part of a 16 x 64 weight tile. It unpacks to eight fragment registers of four weights each.
template <int kBits>
using LaneWeights = AlignedArray<uint32_t, kBits>;

constexpr int get_weight_tile_bytes(int bit_width) { return kWeightTileLanes * bit_width * sizeof(uint32_t); }

// A strip is all weight tiles along k for 16 output channels. It is contiguous in memory.
constexpr int get_strip_bytes(int k, int bit_width) {
  return ceil_div(k, kWeightTileK) * get_weight_tile_bytes(bit_width);
}

// Adding 128 - zero_point keeps every byte within 0..255, so no carry crosses bytes, and flipping the top bit then
// subtracts 128. This is a four-way int8 subtraction in two instructions.
__device__ __forceinline__ uint32_t make_zero_point_offset(int zero_point) {
  return (128 - zero_point) * kByteBroadcast;
}

// Returns level * level_stride - zero_point in each byte.
template <int kBits>
__device__ __forceinline__ uint32_t center_weights(uint32_t levels, uint32_t level_stride, uint32_t zero_point_offset) {
  return ((kBits == 8 ? levels : levels * level_stride) + zero_point_offset) ^ 0x80 * kByteBroadcast;
}

constexpr int get_output_element_bytes(const MatmulParams& matmul) {
  return matmul.data_type == DataType::kFloat16 ? 2 : 4;
}

__device__ __forceinline__ void prefetch_weights(const MatmulParams& matmul, int k) {
  prefetch_table(matmul.weights, ceil_div(matmul.n, kWeightTileN) * get_strip_bytes(k, matmul.bits));
  prefetch_table(matmul.zero_points, matmul.n * sizeof(int32_t));
  prefetch_table(matmul.col_scale, matmul.n * sizeof(float));
  prefetch_table(matmul.bias, matmul.n * get_output_element_bytes(matmul));
}

}  // namespace camoquant
