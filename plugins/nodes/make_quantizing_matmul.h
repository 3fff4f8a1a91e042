// Builds the parameter struct of a node that ends with an output quantizer.
#pragma once

#include "make_arguments.h"
#include "quantizing_matmul.h"

namespace camoquant {

// `output` receives the codes and row scales of the output quantizer.
inline QuantizingMatmulParams make_quantizing_matmul_params(const Node& node, const OperandMap& operands,
                                                            QuantizedRows output) {
  QuantizingMatmulParams layer = {};
  if (node.has_quantizer()) {
    layer.tokens = make_token_input(node, operands);
    layer.input_quantizer = make_quantizer_params(node, operands);
  }
  layer.input_codes = {operands.get_data<int8_t>(kCodes), operands.get_data<float>(kRowScale)};
  layer.input_shape = layer.output_shape = get_feature_map_shape(operands.primary_input);
  if (node.has_op(kLowBitConv)) {
    layer.geometry = &node.config.geometry;
    layer.output_shape.height = layer.geometry->compute_output_size(0, layer.input_shape.height);
    layer.output_shape.width = layer.geometry->compute_output_size(1, layer.input_shape.width);
  }
  layer.matmul = make_matmul_params(node, operands, nullptr);
  layer.output_quantizer = node.config.output_quantizer;
  layer.output_quantizer.smoothing_table = operands.get_data<float>(kOutputSmoothingTable);
  layer.output_quantizer.quant_table = operands.get_data<float>(kOutputQuantTable);
  layer.output = output;
  return layer;
}

}  // namespace camoquant
