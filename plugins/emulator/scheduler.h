// Runs a grid on one CPU thread: thread block clusters one after another, and each GPU thread as a fiber.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

inline uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace camoquant::emulator {

// Fails if a warp diverges at a collective operation, or if only some warps or blocks reach a barrier.
cudaError_t run_grid(unsigned block_count, unsigned thread_count, unsigned cluster_size,
                     const std::function<void()>& kernel);

// Returns which of two buffers the warp's next collective operation uses. Lanes may still be reading the other.
int get_exchange_buffer_index();
void wait_for_warp();
void wait_for_block();
void wait_for_cluster();

// Returns the index of the running block in its cluster.
int get_cluster_rank();

}  // namespace camoquant::emulator
