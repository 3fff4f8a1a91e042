// The CPU implementation behind nodes/c_interface.cpp.
#include "layer.h"

namespace camoquant {

const bool kHasCudaLimits = false;

int Node::get_tactic_count() const { return 0; }
size_t Node::get_workspace_size(const Tensor*) const { return 0; }

Error Node::enqueue_kernels(const Tensor* inputs, void* const* outputs, void*, int tactic, void* stream) const try {
  if (Error error = check_tactic(tactic)) return error;
  cpu::ThreadPool thread_pool = stream ? *static_cast<const cpu::ThreadPool*>(stream) : cpu::ThreadPool{};
  if (thread_pool.task_size_divisor < 1)
    return add_error_context(format_error("task_size_divisor={} must be at least 1", thread_pool.task_size_divisor));
  cpu::Layer(*this).run_kernels(inputs, outputs, thread_pool);
  return std::nullopt;
} catch (const std::exception& error) {
  return name + ": " + error.what();
}

}  // namespace camoquant
