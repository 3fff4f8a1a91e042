// The warp-level low-bit GEMM on mma.m16n8k32: accumulator[m, n] += sum over 64 k of codes[m, k] * weight[n, k]. The
// loop over k has integer instructions only.
//
// A warp tile has 16 * kMmaCountM rows and 32 columns. The lane that holds each accumulator:
//
//   column    0 .. 7   8 .. 15   16 .. 23   24 .. 31
//   row 0        0        1          2          3
//   row 1        4        5          6          7
//   ...
//   row 7       28       29         30         31        rows 8 .. 15 repeat this pattern, and so on
//
// The 32 columns (two weight strips) are permuted across the four 8-wide mma instructions: instruction j computes
// columns 2 * j and 2 * j + 1 of each lane's eight. The epilogue can then store 8 consecutive columns per lane.
#pragma once

#include "epilogue.cuh"

namespace camoquant {

constexpr int kWarpTileN = 2 * kWeightTileN;

// Rows of codes in shared memory have 16 bytes of padding, so that the eight rows of an ldmatrix have no bank
// conflicts.
constexpr int get_code_pitch(int k) { return k + kCopyBytes; }

// A lane's weights for 32 columns and 64 values of k.
template <int kBits>
class WarpWeights {
 public:
  // `weight_tile` belongs to the first strip, and the second strip's tile is `strip_pitch` bytes after it.
  __device__ __forceinline__ WarpWeights(const int8_t* weight_tile, int strip_pitch) {
    const int lane = get_lane_index();
    const auto* weights = reinterpret_cast<const LaneWeights<kBits>*>(weight_tile + lane / 16 * strip_pitch);
    packed_[0] = weights[lane / 8 % 2 * 16 + lane % 8], packed_[1] = weights[lane / 8 % 2 * 16 + lane % 8 + 8];
  }

  // Returns the levels of register `half` of mma instruction `n`, for the 32 values of k of `k_iteration`. The
  // arguments must be compile-time constants, so that the weights stay in registers.
  __device__ __forceinline__ uint32_t get_levels(int k_iteration, int n, int half) const {
    return unpack_levels<kBits>(packed_[n / 2].values, k_iteration * 4 + n % 2 * 2 + half);
  }

 private:
  LaneWeights<kBits> packed_[2];
};

template <int kMmaCountM>
class WarpMma {
 public:
  static constexpr int kRowsPerLane = 2 * kMmaCountM;
  int32_t accumulators[kMmaCountM][4][4] = {};

  // `n_offset` is the warp tile's first column in `columns`.
  __device__ __forceinline__ WarpMma(const ColumnParams& columns, int n_offset)
      : columns_(columns), n_offset_(n_offset) {
#pragma unroll
    for (int n = 0; n < 4; ++n)
      zero_point_offsets_[n] = make_zero_point_offset(
          columns.get_zero_point(n_offset + get_lane_index() / 8 * 8 + 2 * n + get_lane_index() / 4 % 2));
  }

  // Accumulates 64 values of k. `codes` is the warp's first row, with `pitch` bytes per row. WarpWeights describes
  // `weight_tile` and `strip_pitch`.
  template <int kBits>
  __device__ __forceinline__ void accumulate_tile(const int8_t* codes, int pitch, const int8_t* weight_tile,
                                                  int strip_pitch, int level_stride) {
    const int lane = get_lane_index();
    const WarpWeights<kBits> weights(weight_tile, strip_pitch);
    codes += lane % 16 * pitch + lane / 16 * kCopyBytes;
#pragma unroll
    for (int k_iteration = 0; k_iteration < 2; ++k_iteration) {
      uint32_t fragments_a[kMmaCountM][4];
#pragma unroll
      for (int m = 0; m < kMmaCountM; ++m)
        gpu::load_matrices(fragments_a[m], codes + m * kMmaM * pitch + k_iteration * 2 * kCopyBytes);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        uint32_t fragment_b[2];
        unpack_fragment(fragment_b, weights, k_iteration, n, level_stride);
#pragma unroll
        for (int m = 0; m < kMmaCountM; ++m) gpu::run_mma_int8(accumulators[m][n], fragments_a[m], fragment_b);
      }
    }
  }

  // Writes the int8 weights of mma instruction `n` of `k_iteration` to `fragment`.
  template <int kBits>
  __device__ __forceinline__ void unpack_fragment(uint32_t (&fragment)[2], const WarpWeights<kBits>& weights,
                                                  int k_iteration, int n, int level_stride) const {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      fragment[half] =
          center_weights<kBits>(weights.get_levels(k_iteration, n, half), level_stride, zero_point_offsets_[n]);
  }

  // The lane's rows relative to the warp tile, and its first column relative to the block tile.
  __device__ __forceinline__ static int get_lane_row(int row_index) { return row_index * 8 + get_lane_index() / 4; }
  __device__ __forceinline__ int get_lane_column() const { return n_offset_ + get_lane_index() % 4 * kVectorSize; }

  __device__ __forceinline__ void dequantize_rows(FloatVector (&rows)[kRowsPerLane], const float* row_scale,
                                                  const FloatVector& bias) const {
    const FloatVector col_scale = columns_.load_scales(get_lane_column());
#pragma unroll
    for (int row_index = 0; row_index < kRowsPerLane; ++row_index) {
      const float scale = row_scale[get_lane_row(row_index)];
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i)
        rows[row_index][i] = static_cast<float>(get_accumulator(row_index, i)) * scale * col_scale[i] + bias[i];
    }
  }

  // `row_scale` and `m_start` refer to the warp's first row, and `n_start` to the block's first column.
  template <bool kSupportsCodes = false>
  __device__ __forceinline__ void run_epilogue(const MatmulParams& matmul, const float* row_scale, int m_start, int m,
                                               int n_start) const {
    FloatVector rows[kRowsPerLane];
    dequantize_rows(rows, row_scale, columns_.load_bias(get_lane_column()));
    finish_output_rows<kSupportsCodes>(matmul, rows, n_start + get_lane_column(), m_start + get_lane_row(0),
                                       m - m_start - get_lane_row(0), [](int row_index) { return row_index * 8; });
  }

 private:
  __device__ __forceinline__ int32_t get_accumulator(int row_index, int i) const {
    return accumulators[row_index / 2][i / 2][row_index % 2 * 2 + i % 2];
  }

  const ColumnParams& columns_;
  int n_offset_;
  uint32_t zero_point_offsets_[4];
};

}  // namespace camoquant
