// A small FP32 GEMM for cache-resident operands, used by attention: result[m, n] = sum over k of lhs[m, k] * rhs[k, n].
//
//                       rhs[k, :]: up to kFloatTileVectors registers
//                       +-----+-----+-----+-----+
//   broadcast lhs[m, k] | acc | acc | acc | acc |     x kFloatTileM (6) rows; one column per lane
//                       +-----+-----+-----+-----+
#pragma once

#include "cross_lane.h"

namespace camoquant::cpu {
namespace {

constexpr int kFloatTileM = 6, kFloatTileVectors = kRegisterCount / 8;

struct MatrixView {
  float* values;
  int pitch, column_stride = 1;  // In elements; pitch is the row stride.
};

// Calls store(row, accumulators) for each row of one tile. `k` must be positive.
template <int kRowCount, int kVectorCount, class Store>
CAMOQUANT_INLINE void multiply_tile(const float* lhs, int pitch, int column_stride, const float* rhs, int rhs_pitch,
                                    int k, Store store) {
  FloatVector<kVectorCount> accumulators[kRowCount];
  CAMOQUANT_UNROLL
  for (int row = 0; row < kRowCount; ++row) accumulators[row] = 0.f;
  do {
    const auto rhs_vectors = load_floats<kVectorCount>(rhs);
    CAMOQUANT_UNROLL
    for (int64_t row = 0; row < kRowCount; ++row)
      accumulators[row] = fmaf(rhs_vectors, lhs[row * pitch], accumulators[row]);
    lhs += column_stride, rhs += rhs_pitch;
  } while (--k);
  CAMOQUANT_UNROLL
  for (int row = 0; row < kRowCount; ++row) store(row, accumulators[row]);
}

// `n` must be a multiple of kLaneCount. `lhs` and `result` must have `m` rounded up to kFloatTileM rows.
void multiply_matrices(MatrixView lhs, MatrixView rhs, MatrixView result, int m, int k, int n) {
  for (int n_start = 0, remaining_vector_count = n / kLaneCount, vector_count; remaining_vector_count;
       n_start += vector_count * kLaneCount, remaining_vector_count -= vector_count) {
    vector_count = ceil_div(remaining_vector_count, ceil_div(remaining_vector_count, kFloatTileVectors));
    dispatch_count<kFloatTileVectors>(vector_count, [&](auto tile_vector_count) {
      for (int64_t row = 0; row < m; row += kFloatTileM)
        multiply_tile<kFloatTileM, tile_vector_count>(
            lhs.values + row * lhs.pitch, lhs.pitch, lhs.column_stride, rhs.values + n_start, rhs.pitch, k,
            [&](int tile_row, const auto& accumulators) {
              store_floats(result.values + (row + tile_row) * result.pitch + n_start, accumulators);
            });
    });
  }
}

}  // namespace
}  // namespace camoquant::cpu
