// A GEMM or a convolution, followed by the next layer's quantizer:
//
//   codes[m, :], row_scale[m] = quantize(activation(matmul(input codes))[m, :])
//
//   rows    | range 0: run_gemm, then run_quantize | range 1 | ...      each step is parallel within a range
//
// The float result of a range is in a scratch buffer that stays in the cache. A convolution and a per-image scale take
// all rows as one range.
#pragma once

#include "conv.h"
#include "quantize.h"
#include "quantizing_matmul.h"

namespace camoquant::cpu {
namespace {

constexpr int kResultRangeBytes = 1 << 20;
constexpr int kMinResultRangeRowCount = 288;  // Every range reads all weights again.

// `input_codes` are the node's operands, or the result of its input quantizer.
void run_quantizing_matmul(const QuantizingMatmulParams& layer, QuantizedRows input_codes, const WeightPanels& panels,
                           ThreadPool& thread_pool) {
  MatmulParams matmul = layer.matmul;
  const int64_t m = layer.output_shape.get_token_count();
  const bool is_single_range = layer.geometry || has_image_scale(layer.output_quantizer);
  const int64_t max_row_count =
      std::max<int64_t>(kResultRangeBytes / layer.get_result_row_bytes(), kMinResultRangeRowCount);
  const Partition ranges(m, is_single_range ? m : max_row_count / thread_pool.task_size_divisor);
  for (int64_t range_index = 0; range_index < ranges.get_range_count(); ++range_index) {
    const int64_t row_start = ranges.get_start(range_index);
    const int row_count = ranges.get_length(range_index);
    matmul.output = get_scratch_bytes(ScratchSlot::kSharedResult, row_count * layer.get_result_row_bytes());
    if (layer.geometry)
      run_conv(input_codes, layer.input_shape, *layer.geometry, matmul, panels, thread_pool);
    else
      run_gemm(offset_rows(input_codes, row_start, matmul.get_code_row_bytes()), row_count, matmul, panels,
               thread_pool);
    const FeatureMapShape shape = is_single_range ? layer.output_shape : FeatureMapShape{1, 1, row_count};
    run_quantize(TokenRowSource(layer.make_result_tokens(matmul.output, shape), {1, 1}), shape.batch_size,
                 layer.output_quantizer, offset_rows(layer.output, row_start, layer.output_quantizer.get_row_bytes()),
                 thread_pool);
  }
}

}  // namespace
}  // namespace camoquant::cpu
