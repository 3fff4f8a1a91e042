// The warp-level GEMM on packed codes. It has the accumulators of warp_mma.cuh, and computes them in one of two ways:
//
//   WideningMma   accumulator += mma.s8((min_code + nibble * code_stride) * multiplier, weight)
//   Int4Mma       accumulator += multiplier * (code_stride * mma.u4(nibble, level) + min_code * sum of the levels)
//                 and finally accumulator = accumulator * level_stride - zero_point * sum of the row's codes
//
//   A row in shared memory   | group 0 | group 1 | ... | word 0 | word 1 | ... |     word i contains the multiplier
//                              16 bytes each             4 bytes each                of group i
//
// One ldmatrix loads two groups of 16 rows. A lane's word of a group holds k = 4 * (lane % 4) + (0 .. 3) in its low
// nibbles and k + 16 in its high ones. Those are the k of the lane's two int8 registers, and of its weights.
#pragma once

#include "packed_codes.cuh"
#include "warp_mma.cuh"

namespace camoquant {

constexpr int kGroupsPerTile = kWeightTileK / kPackedGroupSize;
constexpr int kMultiplierWordBytes = 4;  // The smallest cp.async copy.

// 64 values of k of a warp's rows.
struct PackedCodeTile {
  const int8_t* nibbles;                      // Of the warp's first row.
  const int8_t* multipliers[kGroupsPerTile];  // Likewise.
  int pitch;

  // Loads the rows from 16 * `m`. The register 2 * group + i belongs to the lane's row 2 * m + i.
  __device__ __forceinline__ void load_nibbles(uint32_t (&words)[4], int m) const {
    gpu::load_matrices(words,
                       nibbles + (m * kMmaM + get_lane_index() % 16) * pitch + get_lane_index() / 16 * kCopyBytes);
  }

  __device__ __forceinline__ int load_multiplier(int group, int row_index) const {
    return static_cast<uint8_t>(multipliers[group][WarpMma<1>::get_lane_row(row_index) * pitch]);
  }
};

template <int kMmaCountM>
class WideningMma {
 public:
  __device__ __forceinline__ WideningMma(WarpMma<kMmaCountM>& warp_mma, const MatmulParams& matmul)
      : warp_mma_(warp_mma), grid_(matmul.packing), level_stride_(matmul.level_stride) {}

  template <int kBits>
  __device__ __forceinline__ void accumulate_tile(const PackedCodeTile& codes, const WarpWeights<kBits>& weights) {
    uint32_t fragments_b[kGroupsPerTile][4][2];
#pragma unroll
    for (int index = 0; index < kGroupsPerTile * 4; ++index)
      warp_mma_.unpack_fragment(fragments_b[index / 4][index % 4], weights, index / 4, index % 4, level_stride_);
#pragma unroll
    for (int m = 0; m < kMmaCountM; ++m) {
      uint32_t words[4];
      codes.load_nibbles(words, m);
#pragma unroll
      for (int group = 0; group < kGroupsPerTile; ++group) {
        uint32_t fragment_a[4];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const NibbleWidener widener(grid_, codes.load_multiplier(group, 2 * m + i));
          fragment_a[i] = widener.widen_nibbles(words[2 * group + i], 0);
          fragment_a[2 + i] = widener.widen_nibbles(words[2 * group + i], 1);
        }
#pragma unroll
        for (int n = 0; n < 4; ++n) gpu::run_mma_int8(warp_mma_.accumulators[m][n], fragment_a, fragments_b[group][n]);
      }
    }
  }

 private:
  WarpMma<kMmaCountM>& warp_mma_;
  NibbleGrid grid_;
  int level_stride_;
};

// For weights of at most 4 bits.
template <int kMmaCountM>
class Int4Mma {
 public:
  __device__ __forceinline__ Int4Mma(WarpMma<kMmaCountM>& warp_mma, const MatmulParams& matmul)
      : warp_mma_(warp_mma), grid_(matmul.packing), level_stride_(matmul.level_stride) {}

  template <int kBits>
  __device__ __forceinline__ void accumulate_tile(const PackedCodeTile& codes, const WarpWeights<kBits>& weights) {
    uint32_t words[kMmaCountM][4];
#pragma unroll
    for (int m = 0; m < kMmaCountM; ++m) codes.load_nibbles(words[m], m);
#pragma unroll
    for (int group = 0; group < kGroupsPerTile; ++group) {
      // A fifth fragment, whose levels are all 1, gives the sum of each row's codes.
      uint32_t levels[5];
      int32_t offsets[5][4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        levels[n] = weights.get_levels(group, n, 0) | weights.get_levels(group, n, 1) << 4;
        int32_t level_sums[4] = {};
        gpu::run_mma_uint4(level_sums, {kAllOnes, kAllOnes}, levels[n]);
#pragma unroll
        for (int i = 0; i < 4; ++i) offsets[n][i] = grid_.min_code * level_sums[i];
      }
      levels[4] = kAllOnes;
#pragma unroll
      for (int i = 0; i < 4; ++i) offsets[4][i] = grid_.min_code * kPackedGroupSize;
#pragma unroll
      for (int m = 0; m < kMmaCountM; ++m) {
        const uint32_t fragment_a[2] = {words[m][2 * group], words[m][2 * group + 1]};
        const int multipliers[2] = {codes.load_multiplier(group, 2 * m), codes.load_multiplier(group, 2 * m + 1)};
#pragma unroll
        for (int n = 0; n < 5; ++n) {
          int32_t sums[4] = {offsets[n][0], offsets[n][1], offsets[n][2], offsets[n][3]};
          gpu::run_mma_uint4(sums, fragment_a, levels[n]);
          if (grid_.code_stride == 2) gpu::run_mma_uint4(sums, fragment_a, levels[n]);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if (n < 4)
              warp_mma_.accumulators[m][n % 4][i] += multipliers[i / 2] * sums[i];
            else if (i % 2 == 0)
              code_sums_[m][i / 2] += multipliers[i / 2] * sums[i];
          }
        }
      }
    }
  }

  // Converts the sums over levels to sums over weights.
  __device__ __forceinline__ void finish_accumulators(const ColumnParams& columns) {
#pragma unroll
    for (int column = 0; column < kVectorSize; ++column) {
      const int zero_point = columns.get_zero_point(warp_mma_.get_lane_column() + column);
#pragma unroll
      for (int row_index = 0; row_index < 2 * kMmaCountM; ++row_index) {
        int32_t& accumulator = warp_mma_.accumulators[row_index / 2][column / 2][row_index % 2 * 2 + column % 2];
        accumulator = accumulator * level_stride_ - zero_point * code_sums_[row_index / 2][row_index % 2];
      }
    }
  }

 private:
  static constexpr uint32_t kAllOnes = 0x11 * kByteBroadcast;

  WarpMma<kMmaCountM>& warp_mma_;
  NibbleGrid grid_;
  int level_stride_;
  int32_t code_sums_[kMmaCountM][2] = {};
};

}  // namespace camoquant
