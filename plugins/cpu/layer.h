// Runs a node on the CPU and caches its repacked weights. Several threads may run one Layer concurrently.
#pragma once

#include <mutex>
#include <vector>

#include "instruction_sets.h"

namespace camoquant::cpu {

class Layer {
 public:
  const Node node;

  // Copies `node`, whose attributes must be set. Throws std::runtime_error on an unsupported CPU.
  explicit Layer(const Node& node) : node(node) {}

  // Computes the node's outputs.
  // @param inputs Tensors that pass Node::check_input_shapes. The weights must be the same in every call.
  // @param outputs node.get_output_count() buffers, with the shapes from Node::check_input_shapes.
  // @param thread_pool Runs the tasks.
  void run_kernels(const Tensor* inputs, void* const* outputs, ThreadPool& thread_pool);

 private:
  const InstructionSet& kernels_ = get_instruction_set();
  std::mutex repack_mutex_;
  std::vector<WeightPanels> panels_;
};

}  // namespace camoquant::cpu
