// A node on ONNX Runtime's CPU provider, with the session's thread pool.
#include "kernel.h"
#include "layer.h"

namespace camoquant::ort {
namespace {

struct RunContext {
  const Api& api;
  const Context* context;
};

void run_session_tasks(void* user_data, cpu::ThreadPool::Task task, void* closure, size_t task_count) {
  const auto& [api, context] = *static_cast<const RunContext*>(user_data);
  throw_if_error(api[KernelContext_ParallelFor](context, task, task_count, 0, closure));
}

class CpuKernel final : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  void run_node(const Context* context, const Tensor* inputs, void* const* outputs) override {
    RunContext run_context = {api_, context};
    cpu::ThreadPool thread_pool = {run_session_tasks, &run_context};
    layer_.run_kernels(inputs, outputs, thread_pool);
  }

  cpu::Layer layer_{node_};
};

}  // namespace

Provider get_provider() {
  cpu::get_instruction_set();  // Throws on an unsupported processor.
  return {"CPUExecutionProvider", 17};
}

// The layer repacks the weights once, so they must not change between runs.
Kernel* create_kernel(const Node& node, const std::vector<DataType>& types, const Api& api, const Info* kernel_info) {
  for (const Operand operand : {kWeights, kOutputWeights}) {
    int is_constant = true;
    Value* weights;
    if (const int index = node.get_operand_index(operand); index < node.get_input_count())
      throw_if_error(api[KernelInfoGetConstantInput_tensor](kernel_info, index, &is_constant, &weights));
    if (!is_constant) throw std::runtime_error("the weights must be an initializer, not a graph input");
  }
  return new CpuKernel(node, types, api);
}

}  // namespace camoquant::ort
