// The CUDA runtime calls that the nodes need besides their launches. The emulator replaces this file.
#include <algorithm>
#include <cmath>

#include "kernels.h"

#define CAMOQUANT_CHECK(call) \
  if (const cudaError_t status = call) return status

namespace camoquant {
namespace {

constexpr int kLaunchesPerGraph = 6, kReplayCount = 3;

template <class Handle, cudaError_t (*kDestroy)(Handle)>
struct ScopedHandle {
  Handle handle = nullptr;
  ~ScopedHandle() {
    if (handle) kDestroy(handle);
  }
};

}  // namespace

const char* const kExecutionProvider = "CUDAExecutionProvider";

cudaError_t get_sm_count(int* sm_count) {
  int device = 0;
  CAMOQUANT_CHECK(cudaGetDevice(&device));
  return cudaDeviceGetAttribute(sm_count, cudaDevAttrMultiProcessorCount, device);
}

cudaError_t copy_device_memory(void* destination, const void* source, size_t byte_count, cudaStream_t stream) {
  return cudaMemcpyAsync(destination, source, byte_count, cudaMemcpyDeviceToDevice, stream);
}

bool is_timing_supported(cudaStream_t stream) {
  cudaStreamCaptureStatus capture_status;
  return cudaStreamIsCapturing(stream, &capture_status) == cudaSuccess && capture_status == cudaStreamCaptureStatusNone;
}

// Takes the minimum over kReplayCount replays of a graph that repeats the launch, so operands may stay in the L2 cache.
cudaError_t measure_milliseconds(const std::function<cudaError_t(cudaStream_t)>& enqueue, cudaStream_t stream,
                                 float* milliseconds) {
  ScopedHandle<cudaStream_t, cudaStreamDestroy> timing_stream;
  ScopedHandle<cudaGraph_t, cudaGraphDestroy> graph;
  ScopedHandle<cudaGraphExec_t, cudaGraphExecDestroy> executable;
  ScopedHandle<cudaEvent_t, cudaEventDestroy> events[kReplayCount + 1];
  CAMOQUANT_CHECK(cudaStreamSynchronize(stream));
  CAMOQUANT_CHECK(cudaStreamCreateWithFlags(&timing_stream.handle, cudaStreamNonBlocking));
  CAMOQUANT_CHECK(enqueue(timing_stream.handle));  // Loads the kernel's module.

  CAMOQUANT_CHECK(cudaStreamBeginCapture(timing_stream.handle, cudaStreamCaptureModeThreadLocal));
  cudaError_t launch_status = cudaSuccess;
  for (int i = 0; i < kLaunchesPerGraph && !launch_status; ++i) launch_status = enqueue(timing_stream.handle);
  const cudaError_t capture_status = cudaStreamEndCapture(timing_stream.handle, &graph.handle);
  CAMOQUANT_CHECK(launch_status ? launch_status : capture_status);
  CAMOQUANT_CHECK(cudaGraphInstantiate(&executable.handle, graph.handle, 0));

  for (auto& event : events) {
    CAMOQUANT_CHECK(cudaEventCreate(&event.handle));
    CAMOQUANT_CHECK(cudaGraphLaunch(executable.handle, timing_stream.handle));
    CAMOQUANT_CHECK(cudaEventRecord(event.handle, timing_stream.handle));
  }
  CAMOQUANT_CHECK(cudaStreamSynchronize(timing_stream.handle));
  *milliseconds = INFINITY;
  for (int i = 0; i < kReplayCount; ++i) {
    float elapsed_milliseconds;
    CAMOQUANT_CHECK(cudaEventElapsedTime(&elapsed_milliseconds, events[i].handle, events[i + 1].handle));
    *milliseconds = std::min(*milliseconds, elapsed_milliseconds / kLaunchesPerGraph);
  }
  return cudaSuccess;
}

}  // namespace camoquant
