// Builds the parameters of a pointwise program from its node and operands.
#pragma once

#include "make_arguments.h"
#include "pointwise_program.h"

namespace camoquant {

inline PointwiseParams make_pointwise_params(const Node& node, const OperandMap& operands) {
  constexpr Operand kProgramOperands[] = {kInput, kProgramInput1, kProgramInput2, kProgramInput3};
  PointwiseParams params = {node.config.program, {}, get_feature_map_shape(operands[kInput])};
  for (int i = 0; i < params.program.operand_count; ++i) {
    const Tensor& tensor = operands[kProgramOperands[i]];
    const auto get_stride = [&](int axis) -> uint32_t {
      return tensor.dims[axis] == 1 ? 0 : tensor.get_token_count(axis + 1);
    };
    params.operands[i] = {static_cast<const uint16_t*>(tensor.data) + params.program.channel_offsets[i], get_stride(0),
                          get_stride(1), get_stride(2), static_cast<int32_t>(tensor.get_last_dim())};
  }
  return params;
}

}  // namespace camoquant
