// The epilogue of the GEMM and convolution kernels:
//
//   output[m, n] = activation(value[m, n] + residual[m, n])     or     activation(value[m, n]) + residual[m, n]
//
// where value is the scaled accumulator plus the bias. A lane processes 8 consecutive columns of kRows rows:
//
//                                 n_start ... n_start + 7
//   m_start + get_row_offset(0)   [       rows[0]       ]    one 16-byte store per row in FP16
//   m_start + get_row_offset(1)   [       rows[1]       ]
//   ...
#pragma once

#include "activation.cuh"
#include "packed_weights.cuh"
#include "static_epilogue.cuh"

namespace camoquant {

// The per-column parameters of a block, staged in shared memory so that the epilogue does not wait for global memory:
// `column_count` zero points, then the scales, then the biases.
class ColumnParams {
 public:
  static constexpr int kBytesPerColumn = 12;

  __device__ __forceinline__ ColumnParams(const MatmulParams& matmul, int8_t* shared_memory, int column_count)
      : matmul_(matmul), shared_memory_(shared_memory), column_count_(column_count) {}

  // Starts the copies for the columns from `n_start`; the caller commits them. Columns from matmul.n on are zero.
  __device__ __forceinline__ void load_columns_async(int n_start) const {
    const auto copy_table = [&](int table_index, const void* values, int element_bytes) {
      const int8_t* source = static_cast<const int8_t*>(values) + n_start * element_bytes;
      int8_t* destination = shared_memory_ + table_index * column_count_ * 4;
      const int valid_bytes = (matmul_.n - n_start) * element_bytes;
#pragma unroll 1
      for (int offset = threadIdx.x * kCopyBytes; offset < column_count_ * element_bytes;
           offset += blockDim.x * kCopyBytes) {
        if (offset >= valid_bytes || offset + kCopyBytes <= valid_bytes) {
          gpu::copy_async(destination + offset, source + offset, offset < valid_bytes);
          continue;
        }
        // The table ends inside these 16 bytes, and cp.async would read past it.
#pragma unroll
        for (int tail_offset = offset; tail_offset < offset + kCopyBytes; tail_offset += 2)
          *reinterpret_cast<int16_t*>(destination + tail_offset) =
              tail_offset < valid_bytes ? *reinterpret_cast<const int16_t*>(source + tail_offset) : 0;
      }
    };
    copy_table(0, matmul_.zero_points, 4), copy_table(1, matmul_.col_scale, 4),
        copy_table(2, matmul_.bias, get_output_element_bytes(matmul_));
  }

  __device__ __forceinline__ int get_zero_point(int column) const {
    return reinterpret_cast<const int32_t*>(shared_memory_)[column];
  }
  __device__ __forceinline__ FloatVector load_scales(int column) const {
    return load_floats<kVectorSize>(reinterpret_cast<const float*>(shared_memory_) + column_count_ + column);
  }

  __device__ __forceinline__ FloatVector load_bias(int column) const {
    FloatVector vector;
    dispatch_data_type(shared_memory_ + 8 * column_count_, matmul_.data_type,
                       [&](const auto* values) { vector = load_floats<kVectorSize>(values + column); });
    return vector;
  }

 private:
  const MatmulParams& matmul_;
  int8_t* shared_memory_;
  int column_count_;
};

// The residual was written several kernels earlier, so it may have been evicted from the L2 cache.
__device__ __forceinline__ void prefetch_residual(const MatmulParams& matmul, int m_start, int row_count, int n_start,
                                                  int column_count) {
  if (!matmul.residual) return;
  const int element_bytes = get_output_element_bytes(matmul),
            valid_bytes = min(column_count, matmul.n - n_start) * element_bytes;
  const int8_t* residual = static_cast<const int8_t*>(matmul.residual) + n_start * element_bytes;
#pragma unroll 1
  for (int row = threadIdx.x / 4; row < row_count; row += blockDim.x / 4) {
#pragma unroll 1
    for (int offset = threadIdx.x % 4 * gpu::kPrefetchBytes; offset < valid_bytes; offset += 4 * gpu::kPrefetchBytes)
      gpu::prefetch_l2(gpu::offset_pointer(residual + offset, m_start + row, matmul.n * element_bytes));
  }
}

// Applies `activation` to one row at a time. Unrolled beside the other activation, it would spill registers.
template <int kRowCount>
__device__ __forceinline__ void apply_activation_by_row(FloatVector (&rows)[kRowCount],
                                                        const ActivationParams& activation) {
#pragma unroll 1
  for (int row_index = 0; row_index < kRowCount; ++row_index, rotate_array(rows)) {
    FloatVector row[1] = {rows[0]};
    apply_activation(row, activation);
    rows[0] = row[0];
  }
}

// Applies the residual and the activation to `rows`, and stores the result. rows[i] holds 8 columns from `n_start` of
// output row m_start + get_row_offset(i), and is skipped if that offset is not below `row_limit`. Skipped rows must
// be the last ones. kSupportsCodes compiles the support for matmul.output_quant_table.
template <bool kSupportsCodes = false, int kRowCount, class GetRowOffset>
__device__ __forceinline__ void finish_output_rows(const MatmulParams& matmul, FloatVector (&rows)[kRowCount],
                                                   int n_start, int m_start, int row_limit,
                                                   GetRowOffset get_row_offset) {
  if (n_start >= matmul.n) return;
  if (matmul.activation.precedes_residual) apply_activation_by_row(rows, matmul.activation);
  const bool has_codes = kSupportsCodes && matmul.output_quant_table;
  if (has_codes || (matmul.data_type == DataType::kFloat16 && matmul.n % kVectorSize == 0)) {
    const int pitch = matmul.n * sizeof(__half);
    if (matmul.residual) {
      const __half* residual_base =
          gpu::offset_pointer(static_cast<const __half*>(matmul.residual) + n_start, m_start, pitch);
#pragma unroll
      for (int row_index = 0; row_index < kRowCount; ++row_index) {
        const FloatVector residual = load_floats<kVectorSize>(
            gpu::offset_pointer(residual_base, min(get_row_offset(row_index), row_limit - 1), pitch));
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) rows[row_index][i] += residual[i];
      }
    }
    if (!matmul.activation.precedes_residual) apply_activation(rows, matmul.activation);
    if (has_codes) return store_static_codes(matmul, rows, n_start, m_start, row_limit, get_row_offset);
    __half* destination = gpu::offset_pointer(static_cast<__half*>(matmul.output) + n_start, m_start, pitch);
    if (get_row_offset(kRowCount - 1) < row_limit) {
#pragma unroll
      for (int row_index = 0; row_index < kRowCount; ++row_index)
        store_floats(gpu::offset_pointer(destination, get_row_offset(row_index), pitch), rows[row_index]);
    } else {
#pragma unroll
      for (int row_index = 0; row_index < kRowCount - 1; ++row_index)
        if (get_row_offset(row_index) < row_limit)
          store_floats(gpu::offset_pointer(destination, get_row_offset(row_index), pitch), rows[row_index]);
    }
    return;
  }
#pragma unroll 1
  for (int row_index = 0; row_index < kRowCount; ++row_index, rotate_array(rows)) {
    if (get_row_offset(row_index) >= row_limit) break;
    const int64_t offset = static_cast<int64_t>(m_start + get_row_offset(row_index)) * matmul.n + n_start;
    FloatVector row[1] = {rows[0]};
    if (matmul.residual) {
      dispatch_data_type(matmul.residual, matmul.data_type, [&](const auto* values) {
        const FloatVector residual = load_padded_vector(values + (offset - n_start), n_start, matmul.n);
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) row[0][i] += residual[i];
      });
    }
    if (!matmul.activation.precedes_residual) apply_activation(row, matmul.activation);
    if (matmul.n % kVectorSize == 0) {
      store_floats(static_cast<float*>(matmul.output) + offset, row[0]);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      if (n_start + i >= matmul.n) break;
      if (matmul.data_type == DataType::kFloat16)
        static_cast<__half*>(matmul.output)[offset + i] = row[0][i];
      else
        static_cast<float*>(matmul.output)[offset + i] = row[0][i];
    }
  }
}

}  // namespace camoquant
