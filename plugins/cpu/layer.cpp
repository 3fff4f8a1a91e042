#include "layer.h"

#include "make_output_gemm.h"

namespace camoquant::cpu {

void Layer::run_kernels(const Tensor* inputs, void* const* outputs, ThreadPool& thread_pool) {
  const OperandMap operands(node.operand_order, inputs);
  if (operands.primary_input.get_token_count() == 0) return;
  if (node.has_matmul()) {
    const int32_t* kernel_shape = node.config.geometry.kernel_shape;
    const int tap_count = node.has_op(kLowBitConv) ? kernel_shape[0] * kernel_shape[1] : 1;
    const std::lock_guard lock(repack_mutex_);
    if (panels_.empty())
      panels_.emplace_back(make_matmul_params(node, operands, nullptr), tap_count, kernels_.lane_count,
                           kernels_.panel_n, thread_pool);
    if (node.has_op(kOutputLowBitGemm) && panels_.size() == 1)
      panels_.emplace_back(make_output_gemm_params(node, operands, nullptr).matmul, 1, kernels_.lane_count,
                           kernels_.panel_n, thread_pool);
  }
  kernels_.run_node(node, operands, panels_.data(), outputs, thread_pool);
}

}  // namespace camoquant::cpu
