// A node on ONNX Runtime's CUDA provider, with the session's stream and allocator.
#include "kernel.h"
#include "kernels.h"

namespace camoquant::ort {
namespace {

// A buffer from the arena that holds the node's first input. The arena ties it to the compute stream, so it may be
// freed while the kernel is still queued.
class Workspace {
 public:
  Workspace(const Api& api, const Context* context, size_t byte_count)
      : api_(api), allocator_(nullptr, api[ReleaseAllocator]) {
    if (!byte_count) return;
    Value* input;
    const MemoryInfo* memory;
    Allocator* allocator;
    throw_if_error(api[KernelContext_GetInput](context, 0, &input));
    throw_if_error(api[GetTensorMemoryInfo](input, &memory));
    throw_if_error(api[KernelContext_GetAllocator](context, memory, &allocator));
    allocator_.reset(allocator);
    throw_if_error(api[KernelContext_GetScratchBuffer](context, memory, byte_count, &data));
  }
  ~Workspace() {
    if (data) api_[ReleaseStatus](api_[AllocatorFree](allocator_.get(), data));
  }

  void* data = nullptr;

 private:
  const Api& api_;
  std::unique_ptr<Allocator, void (*)(Allocator*)> allocator_;
};

class CudaKernel final : public Kernel {
 public:
  using Kernel::Kernel;

 private:
  void run_node(const Context* context, const Tensor* inputs, void* const* outputs) override {
    void* stream;
    throw_if_error(api_[KernelContext_GetGPUComputeStream](context, &stream));
    const Workspace workspace(api_, context, node_.get_workspace_size(inputs));
    int tactic;
    throw_if_error(api_, node_.select_tactic(inputs, outputs, workspace.data, stream, &tactic));
    throw_if_error(api_, node_.enqueue_kernels(inputs, outputs, workspace.data, tactic, stream));
  }
};

}  // namespace

Provider get_provider() { return {kExecutionProvider, 18}; }

Kernel* create_kernel(const Node& node, const std::vector<DataType>& types, const Api& api, const Info*) {
  return new CudaKernel(node, types, api);
}

}  // namespace camoquant::ort
