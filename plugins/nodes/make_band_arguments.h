// Builds the structs of band_arguments.h from a node, its operands and its output buffers.
#pragma once

#include "band_arguments.h"
#include "make_arguments.h"

namespace camoquant {

// Returns the tiling of a feature map of `shape`, with the bands that the operand `indices` lists.
inline BandParams make_band_params(const Node& node, const OperandMap& operands, Operand indices,
                                   FeatureMapShape shape) {
  return {operands.get_data<int32_t>(indices),
          shape,
          {node.config.tile[0], node.config.tile[1]},
          static_cast<int32_t>(operands[indices].get_last_dim())};
}

inline BandQuantizeParams make_band_quantize_params(const Node& node, const OperandMap& operands,
                                                    void* const* outputs) {
  const TokenInput tokens = make_token_input(node, operands);
  return {tokens,
          operands.get_data<float>(kFilterTable),
          node.config.activation,
          {make_band_params(node, operands, kBandIndices, tokens.shape),
           tokens.channels,
           operands.get_data<float>(kSmoothingTable),
           operands.get_data<float>(kQuantTable),
           {static_cast<int8_t*>(outputs[0]), static_cast<float*>(outputs[1])}}};
}

inline BandGemmParams make_band_gemm_params(const Node& node, const OperandMap& operands, void* const* outputs) {
  const auto get_dim = [&](int axis) { return static_cast<int32_t>(operands[kCodes].dims[axis]); };
  const FeatureMapShape shape = {get_dim(0), get_dim(1) * node.config.tile[0], get_dim(2) * node.config.tile[1]};
  BandGemmParams layer = {{operands.get_data<int8_t>(kCodes), operands.get_data<float>(kRowScale)},
                          make_band_params(node, operands, kBandIndices, shape),
                          make_matmul_params(node, operands, outputs[0]),
                          operands.get_data<int32_t>(kRowDestinations)};
  if (node.has_quantized_output())
    layer.output_quantizer = {make_band_params(node, operands, kOutputBandIndices, shape),
                              layer.matmul.n,
                              operands.get_data<float>(kOutputSmoothingTable),
                              operands.get_data<float>(kOutputQuantTable),
                              {static_cast<int8_t*>(outputs[0]), static_cast<float*>(outputs[1])}};
  return layer;
}

}  // namespace camoquant
