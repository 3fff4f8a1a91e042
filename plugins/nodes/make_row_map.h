// Builds the token input of a node that contains GatherRows or ConcatRows.
#pragma once

#include "node.h"

namespace camoquant {

// Returns the row count of the primary input of `node`, after its row map if it has one.
inline int64_t get_row_count(const Node& node, const OperandMap& operands) {
  const int32_t* grid = node.config.row_map.grid;
  const Tensor& input = operands.primary_input;
  return operands.has_operand(kRowMap) ? input.dims[0] * grid[0] * grid[1] : input.get_token_count();
}

// Returns `tokens`, which describes the operand x, as read through the row map of `node`. If the LayerNorm precedes the
// map, each segment is a token, and the consumer concatenates the tokens of a row.
inline TokenInput apply_row_map(TokenInput tokens, const Node& node, const OperandMap& operands) {
  const RowMapConfig& config = node.config.row_map;
  RowMap& map = tokens.map;
  map.table = operands.get_data<int32_t>(kRowMap);
  map.is_after_norm = node.fused_op.ops.front() == kNorm;
  const int tokens_per_row = map.is_after_norm ? config.segments_per_row : 1;
  map.segments_per_row = config.segments_per_row / tokens_per_row;
  tokens.shape = {tokens.shape.batch_size, config.grid[0], config.grid[1] * tokens_per_row};
  tokens.channels = map.segments_per_row * config.segment_size;
  map.segment_size = Divisor(config.segment_size);
  map.period_row_count = Divisor(operands[kRowMap].dims[0] * tokens_per_row);
  map.image_row_count = Divisor(tokens.shape.height * tokens.shape.width);
  constexpr Operand kSources[kMaxRowMapSourceCount] = {kInput, kSource1, kSource2, kSource3, kSource4, kSource5};
  for (int i = 0; i < config.source_count; ++i)
    map.sources[i] = {
        operands.get_data(kSources[i]), static_cast<uint32_t>(operands[kSources[i]].dims[1]),
        static_cast<uint32_t>(node.has_op(kConcatRows) ? config.period_strides[i] : config.period_stride)};
  return tokens;
}

}  // namespace camoquant
