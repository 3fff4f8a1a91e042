// The int32 accumulators of one panel, and their conversion to the layer's output:
//
//   value[row, n] = (level_stride * accumulator[row, n] - zero_point[n] * code_sum[row]) * scale[row] * col_scale[n]
#pragma once

#include "epilogue.h"

namespace camoquant::cpu {
namespace {

struct RowInfo {
  int64_t output_row;  // Negative for a row that is discarded.
  float scale;
  uint32_t code_sum;
  bool has_extended_interval = false;  // For the tile that starts at this row (widening.h).
};

struct PanelAccumulators {
  const WordRegister* values;  // [row_count][panel width]
  const RowInfo* rows;
  int row_count, level_stride;

  // Calls callback(output_row, values) with each row's dequantized accumulators.
  template <int kVectorCount, class ElementCount, class Callback>
  CAMOQUANT_INLINE void dequantize_rows(const MatmulParams& matmul, int panel_index, ElementCount element_count,
                                        Callback callback) const {
    const int n_start = panel_index * kPanelN;
    const WordRegister stride_shift = broadcast_word(level_stride - 1);
    const auto zero_points = load_floats<kVectorCount>(matmul.zero_points + n_start, element_count),
               col_scale = load_floats<kVectorCount>(matmul.col_scale + n_start, element_count);
    const WordRegister* accumulators = values;
    for (const RowInfo *row = rows, *end = rows + row_count; row < end; ++row, accumulators += kVectorCount) {
      if (row->output_row < 0) continue;
      FloatVector<kVectorCount> row_values;
      CAMOQUANT_UNROLL
      for (int i = 0; i < kVectorCount; ++i) {
        const WordRegister corrected = (accumulators[i] << stride_shift) - WordRegister(zero_points[i]) * row->code_sum;
        row_values[i] = __builtin_convertvector(SignedRegister(corrected), FloatRegister) * row->scale * col_scale[i];
      }
      callback(row->output_row, row_values);
    }
  }
};

// Dequantizes `accumulators`, applies the epilogue of `matmul`, and stores the result.
__attribute__((noinline)) void store_panel(const PanelAccumulators& accumulators, const MatmulParams& matmul,
                                           int panel_index) {
  dispatch_panel(matmul, panel_index, [&](auto vector_count, auto element_count, const auto epilogue) {
    accumulators.dequantize_rows<vector_count>(matmul, panel_index, element_count,
                                               [&](int64_t row, const auto& values)
                                                   __attribute__((always_inline)) { epilogue(row, values); });
  });
}

}  // namespace
}  // namespace camoquant::cpu
