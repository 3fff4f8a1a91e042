// Builds the parameters of DeformablePatches from its node and operands.
#pragma once

#include "deformable_params.h"
#include "make_arguments.h"

namespace camoquant {

inline DeformableParams make_deformable_params(const Node& node, const OperandMap& operands) {
  return {make_token_input(node, operands), operands.get_data(kTapOffsets), node.config.geometry};
}

}  // namespace camoquant
