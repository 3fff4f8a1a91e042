// kernels/run.cpp is compiled once per instruction set. The variant is selected at run time from the CPU's features.
#pragma once

#include "node.h"
#include "weight_panels.h"

namespace camoquant::cpu {

struct InstructionSet {
  int lane_count, panel_n;

  // `operands` must have passed Node::check_input_shapes. `panels` has an element for each matmul of the node.
  void (*run_node)(const Node& node, const OperandMap& operands, const WeightPanels* panels, void* const* outputs,
                   ThreadPool& thread_pool);
};

extern const InstructionSet avx512_vnni, avx512, avx_vnni, avx2;

// Returns the instruction set that CAMOQUANT_CPU_ISA names or, by default, the fastest supported one. Throws
// std::runtime_error if the CPU does not support it.
const InstructionSet& get_instruction_set();

}  // namespace camoquant::cpu
