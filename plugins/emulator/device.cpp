// The emulator's replacement for kernels/device.cpp.
#include <cstring>

#include "kernels.h"

namespace camoquant {

// The emulator addresses host memory, so ONNX Runtime's CPU provider is the harness for the CUDA operators.
const char* const kExecutionProvider = "CPUExecutionProvider";

cudaError_t get_sm_count(int* sm_count) {
  *sm_count = 4;  // A small count lets small tests reach every branch of the tactic heuristics.
  return cudaSuccess;
}

cudaError_t copy_device_memory(void* destination, const void* source, size_t byte_count, cudaStream_t) {
  std::memcpy(destination, source, byte_count);
  return cudaSuccess;
}

bool is_timing_supported(cudaStream_t) { return false; }

cudaError_t measure_milliseconds(const std::function<cudaError_t(cudaStream_t)>&, cudaStream_t, float*) {
  return cudaErrorNotSupported;
}

}  // namespace camoquant
