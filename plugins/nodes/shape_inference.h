// Shape inference through the ops of a node. `Size` is int64_t or a TensorRT dimension expression.
#pragma once

#include "generated/output_shapes.h"
#include "node.h"

namespace camoquant {

// Checks the rank of each operand of `op` in `shapes`.
template <class Size>
Error check_ranks(const OpSchema& op, const OperandShapes<Size>& shapes) {
  for (const auto& [operand, expected_rank] : op.operands) {
    const int rank = shapes[operand].rank;
    if (expected_rank == kAnyRank && rank < 2)
      return format_error("{} has rank {}, but must have at least rank 2", get_operand_schema(operand).name, rank);
    if (expected_rank != kAnyRank && rank != expected_rank)
      return format_error("{} has rank {}, but must have rank {}", get_operand_schema(operand).name, rank,
                          expected_rank);
  }
  return std::nullopt;
}

// Checks the ranks of the operands of `node`, and infers the shapes of its outputs.
// @param shapes Holds the shapes of node.operand_order, and receives those of node.output_order.
// @param check_op Called with the OpSchema of each op while `shapes` holds that op's operands. Returns an Error.
template <class Size, class CheckOp>
Error propagate_shapes(const Node& node, OperandShapes<Size>& shapes, CheckOp check_op) {
  for (const OpType op_type : node.fused_op.ops) {
    const OpSchema& op = get_op_schema(op_type);
    if (const Error error = check_ranks(op, shapes)) return node.add_error_context(error, &op);
    if (const Error error = check_op(op)) return node.add_error_context(error, &op);
    infer_op_shapes(op_type, node.config, shapes);
  }
  return std::nullopt;
}

}  // namespace camoquant
