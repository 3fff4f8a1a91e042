// Builds the parameter struct of a node that ends with OutputLowBitGemm.
#pragma once

#include "make_arguments.h"
#include "output_gemm_params.h"

namespace camoquant {

inline OutputGemmParams make_output_gemm_params(const Node& node, const OperandMap& operands, void* output) {
  OutputGemmParams layer = {{nullptr,
                             DataType::kFloat16,
                             {1, 1, static_cast<int32_t>(get_row_count(node, operands))},
                             node.config.output_quantizer.channels,
                             operands.get_data<float>(kOutputNormTable),
                             node.config.output_epsilon},
                            node.config.output_quantizer,
                            make_matmul_params(node, operands, output)};
  layer.quantizer.smoothing_table = operands.get_data<float>(kOutputSmoothingTable);
  layer.quantizer.packing = layer.matmul.packing;  // The codes stay inside the node; see get_code_packing.
  MatmulParams& matmul = layer.matmul;
  matmul.weights = operands.get_data<uint32_t>(kOutputWeights);
  matmul.zero_points = operands.get_data<int32_t>(kOutputZeroPoints);
  matmul.col_scale = operands.get_data<float>(kOutputColScale);
  matmul.bias = operands.get_data(kOutputBias);
  matmul.bits = operands[kOutputWeights].get_last_dim();
  matmul.channels = layer.tokens.channels;
  matmul.n = operands[kOutputBias].get_last_dim();
  matmul.level_stride = node.config.output_level_stride;
  return layer;
}

}  // namespace camoquant
