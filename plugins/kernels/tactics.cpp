// Tactic selection by timing, for runtimes that lack TensorRT's autotuning.
#include <map>
#include <mutex>

#include "c_interface.h"
#include "kernels.h"

namespace camoquant {
namespace {

// A tactic must be faster than the kernel's heuristic by this fraction, so that timing noise does not select it.
constexpr float kMinGain = 0.02f;

std::string format_cache_key(const Node& node, const Tensor* inputs, int sm_count) {
  std::string key = node.format_signature() + '@' + std::to_string(sm_count);
  for (const Tensor* input = inputs; input != inputs + node.get_input_count(); ++input) {
    key += ';' + std::to_string(static_cast<int>(input->type));
    for (int axis = 0; axis < input->rank; ++axis) key += ',' + std::to_string(input->dims[axis]);
  }
  return key;
}

}  // namespace

Error Node::select_tactic(const Tensor* inputs, void* const* outputs, void* workspace, void* stream,
                          int* tactic) const {
  static std::mutex mutex;
  static std::map<std::string, int> cache;
  *tactic = 0;
  int sm_count;
  if (const cudaError_t status = get_sm_count(&sm_count))
    return add_error_context(format_error("the device query failed with CUDA error {}", static_cast<int>(status)));
  const std::string key = format_cache_key(*this, inputs, sm_count);
  const std::lock_guard lock(mutex);
  if (const auto entry = cache.find(key); entry != cache.end()) return *tactic = entry->second, std::nullopt;
  if (inputs[0].get_token_count() == 0 || !is_timing_supported(static_cast<cudaStream_t>(stream))) return std::nullopt;

  std::vector<float> milliseconds(get_tactic_count() + 1);
  for (int tactic_index = 0; tactic_index <= get_tactic_count(); ++tactic_index) {
    const auto enqueue_candidate = [&](cudaStream_t timing_stream) {
      return enqueue_kernels(inputs, outputs, workspace, tactic_index, timing_stream) ? cudaErrorUnknown : cudaSuccess;
    };
    // Another thread's cudaDeviceSynchronize invalidates the timing's capture. The next run then times again, and a
    // fault in the kernel itself recurs in the caller's launch.
    if (measure_milliseconds(enqueue_candidate, static_cast<cudaStream_t>(stream), &milliseconds[tactic_index]))
      return std::nullopt;
  }
  milliseconds[0] *= 1 - kMinGain;
  cache[key] = *tactic = std::min_element(milliseconds.begin(), milliseconds.end()) - milliseconds.begin();
  return std::nullopt;
}

// Part of the C interface; see nodes/c_interface.cpp.
CAMOQUANT_API int32_t camoquant_select_tactic(const Node* node, const Tensor* inputs, int32_t input_count,
                                              void* const* outputs, void* workspace, int32_t* tactic, void* stream) {
  return record_error(check_inputs(*node, inputs, input_count)) ||
         record_error(node->select_tactic(inputs, outputs, workspace, stream, tactic));
}

}  // namespace camoquant
