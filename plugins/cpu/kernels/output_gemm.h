// A GEMM and the next layer, whose few rows stay in the cache:
//
//   output = second matmul(quantize(LayerNorm(fp16(first matmul(input codes)))))
//
//   | run_gemm | run_quantize | run_gemm |      each step is parallel over all rows
#pragma once

#include "gemm.h"
#include "output_gemm_params.h"
#include "quantize.h"

namespace camoquant::cpu {
namespace {

// `panels` has the weights of `matmul`, then those of `next_layer`. `input_codes` may be in the shared scratch slots.
void run_chained_gemms(QuantizedRows input_codes, MatmulParams matmul, OutputGemmParams next_layer,
                       const WeightPanels* panels, ThreadPool& thread_pool) {
  const int64_t m = next_layer.tokens.shape.get_token_count();
  next_layer.tokens.data = matmul.output = get_scratch<Half>(ScratchSlot::kSharedResult, m * matmul.n);
  run_gemm(input_codes, m, matmul, panels[0], thread_pool);
  const QuantizedRows codes = {get_scratch<int8_t>(ScratchSlot::kSharedPrimary, m * pad_channel_count(matmul.n)),
                               get_scratch(ScratchSlot::kSharedSecondary, m)};
  run_quantize(TokenRowSource(next_layer.tokens, {1, 1}), 1, next_layer.quantizer, codes, thread_pool);
  run_gemm(codes, m, next_layer.matmul, panels[1], thread_pool);
}

}  // namespace
}  // namespace camoquant::cpu
