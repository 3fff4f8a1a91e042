// Builds the kernels' parameter structs from a node and its operands.
#pragma once

#include "make_row_map.h"
#include "node.h"

namespace camoquant {

inline FeatureMapShape get_feature_map_shape(const Tensor& tensor) {
  const int32_t width = tensor.rank > 2 ? tensor.dims[tensor.rank - 2] : 1;
  return {static_cast<int32_t>(tensor.dims[0]), static_cast<int32_t>(tensor.get_token_count(1) / width), width};
}

inline TokenInput make_token_input(const Node& node, const OperandMap& operands) {
  const TokenInput tokens = {operands.get_data(kInput),
                             operands[kInput].type,
                             get_feature_map_shape(operands[kInput]),
                             static_cast<int32_t>(operands[kInput].get_last_dim()),
                             operands.get_data<float>(kNormTable),
                             node.config.epsilon};
  return operands.has_operand(kRowMap) ? apply_row_map(tokens, node, operands) : tokens;
}

// Codes that pass from a quantizer to a matmul inside one node are never packed.
inline CodePacking get_code_packing(const Node& node) {
  return node.has_quantizer() && node.has_matmul() ? CodePacking::kNone : node.config.quantizer.packing;
}

inline QuantizerParams make_quantizer_params(const Node& node, const OperandMap& operands) {
  QuantizerParams quantizer = node.config.quantizer;
  quantizer.channels = node.config.channels;
  quantizer.packing = get_code_packing(node);
  quantizer.quant_table = operands.get_data<float>(kQuantTable);
  quantizer.smoothing_table = operands.get_data<float>(kSmoothingTable);
  return quantizer;
}

inline MatmulParams make_matmul_params(const Node& node, const OperandMap& operands, void* output) {
  return {operands.get_data<uint32_t>(kWeights),
          operands.get_data<int32_t>(kZeroPoints),
          operands.get_data<float>(kColScale),
          operands.get_data(kBias),
          operands.get_data(kResidual),
          node.config.activation,
          output,
          operands[kBias].type,
          static_cast<int32_t>(operands[kWeights].get_last_dim()),
          node.config.channels,
          static_cast<int32_t>(operands[kBias].get_last_dim()),
          node.config.level_stride,
          get_code_packing(node)};
}

inline AttentionParams make_attention_params(const Node& node, const OperandMap& operands, void* output) {
  const NodeConfig& config = node.config;
  const auto make_head_view = [&](Operand operand, int index) {
    return HeadView{operands.get_data<uint16_t>(operand) + config.channel_offsets[index],
                    static_cast<int32_t>(operands[operand].dims[1]),
                    static_cast<int32_t>(operands[operand].get_last_dim())};
  };
  return {make_head_view(kInput, 0),
          make_head_view(kKey, 1),
          make_head_view(kValue, 2),
          output,
          get_feature_map_shape(operands[kInput]).batch_size,
          config.head_count,
          config.head_size};
}

inline ScoreParams make_score_params(const Node& node, const OperandMap& operands) {
  const auto get_dim = [&](Operand operand, int axis) -> int32_t {
    return operands.has_operand(operand) ? operands[operand].dims[axis] : 1;
  };
  return {node.config.scale,
          operands.get_data(kScoreBias),
          operands.get_data(kScoreMask),
          get_dim(kScoreMask, 0),
          operands.get_data<float>(kScoreAddend),
          get_dim(kScoreAddend, 1),
          get_dim(kScoreAddend, 2),
          operands.get_data(kRowBias),
          operands.get_data(kColumnBias),
          get_dim(kRowBias, 3),
          get_dim(kColumnBias, 3),
          operands.get_data(kRotaryTable),
          node.config.pair_distance};
}

}  // namespace camoquant
