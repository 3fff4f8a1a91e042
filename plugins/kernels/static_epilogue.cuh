// OutputChannelQuantize as the last step of a matmul's epilogue. It needs no reduction, and so no other lane:
//
//   codes[m, n] = quantize_channel(result[m, n] rounded to matmul.data_type)
//
//                                 n_start ... n_start + 7
//   m_start + get_row_offset(0)   [   0 .. 3   |   4 .. 7   ]    the quantizers of 4 columns are in registers at a time
//   m_start + get_row_offset(1)   [            |            ]    one 8-byte store per row
#pragma once

#include "code_packing.cuh"

namespace camoquant {

// Returns `value` after a round trip through `data_type`.
__device__ __forceinline__ float round_to_data_type(float value, DataType data_type) {
  return data_type == DataType::kFloat16 ? static_cast<float>(__float2half_rn(value)) : value;
}

// The parameters are those of finish_output_rows. matmul.n must be a multiple of kCodeAlignment.
template <int kRowCount, class GetRowOffset>
__device__ __forceinline__ void store_static_codes(const MatmulParams& matmul, FloatVector (&rows)[kRowCount],
                                                   int n_start, int m_start, int row_limit,
                                                   GetRowOffset get_row_offset) {
  constexpr int kColumnCount = 4;
#pragma unroll
  for (int column_start = 0; column_start < kVectorSize; column_start += kColumnCount) {
    AlignedArray<float, kColumnCount> table[kQuantTableRows];
#pragma unroll
    for (int row = 0; row < kQuantTableRows; ++row)
      table[row] = load_floats<kColumnCount>(matmul.output_quant_table + row * matmul.n + n_start + column_start);
#pragma unroll
    for (int i = 0; i < kRowCount * kColumnCount; ++i) {
      float& value = rows[i / kColumnCount][column_start + i % kColumnCount];
      value = load_static_quantizer([&](int row) {
                return table[row][i % kColumnCount];
              }).compute_biased_code(round_to_data_type(value, matmul.data_type));
    }
  }
#pragma unroll
  for (int row_index = 0; row_index < kRowCount; ++row_index) {
    if (get_row_offset(row_index) >= row_limit) break;
    const int row = m_start + get_row_offset(row_index);
    *reinterpret_cast<CodeVector*>(gpu::offset_pointer(static_cast<int8_t*>(matmul.output) + n_start, row, matmul.n)) =
        pack_low_bytes(rows[row_index]);
    if (n_start == 0) matmul.output_row_scale[row] = 1.f;
  }
}

}  // namespace camoquant
