// Builds the parameter struct of a node that contains a GEMM and a depthwise convolution.
#pragma once

#include "gemm_depthwise_params.h"
#include "make_quantizing_matmul.h"

namespace camoquant {

// `outputs` has node.get_output_count() buffers.
inline GemmDepthwiseParams make_gemm_depthwise_params(const Node& node, const OperandMap& operands,
                                                      void* const* outputs) {
  const QuantizedRows codes = node.has_quantized_output()
                                  ? QuantizedRows{static_cast<int8_t*>(outputs[0]), static_cast<float*>(outputs[1])}
                                  : QuantizedRows{};
  QuantizingMatmulParams gemm = make_quantizing_matmul_params(node, operands, codes);
  // The node has one activation function. It follows the filter, and may also precede it.
  const std::vector<OpType>& ops = node.fused_op.ops;
  if (std::find(ops.begin(), ops.end(), kLowBitGemm)[1] == kDepthwise) gemm.matmul.activation = {};
  const DepthwiseParams depthwise = {gemm.make_result_tokens(nullptr, gemm.output_shape),
                                     operands.get_data<float>(kFilterTable), node.config.activation};
  void* output = node.has_quantized_output() ? nullptr : outputs[0];
  return {gemm.tokens, gemm.input_quantizer, gemm.matmul, depthwise, gemm.output_quantizer, codes, output};
}

}  // namespace camoquant
