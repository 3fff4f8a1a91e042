// Thread indices, prefetching, and reductions across lanes and warps.
#pragma once

#include "gpu.cuh"

namespace camoquant {

constexpr unsigned kFullWarpMask = 0xffffffffu;
constexpr int kCopyBytes = 16;  // One cp.async copy, and one ldmatrix row.

// Matmuls process their rows in ascending order. A kernel between two of them runs in descending order, so that each
// kernel starts with the data that the previous one left in the L2 cache.
__device__ __forceinline__ unsigned get_reversed_block_index() { return gridDim.x - 1 - blockIdx.x; }

__device__ __forceinline__ int get_lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int get_warp_index() { return threadIdx.x / kWarpSize; }

// Prefetches `table` into the L2 cache, distributed over the grid. `table` may be null.
__device__ __forceinline__ void prefetch_table(const void* table, unsigned byte_count) {
  const unsigned line_count = table ? (byte_count + gpu::kPrefetchBytes - 1) / gpu::kPrefetchBytes : 0;
#pragma unroll 1
  for (unsigned line_index = blockIdx.x * blockDim.x + threadIdx.x; line_index < line_count;
       line_index += gridDim.x * blockDim.x)
    gpu::prefetch_l2(static_cast<const char*>(table) + line_index * gpu::kPrefetchBytes);
}

// These reduce over aligned groups of `lane_count` lanes, a power of two. All lanes of the warp must call them.
__device__ __forceinline__ float reduce_max_in_warp(float value, int lane_count) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lane_count) break;
    value = fmaxf(value, __shfl_xor_sync(kFullWarpMask, value, distance));
  }
  return value;
}

__device__ __forceinline__ float reduce_sum_in_warp(float value, int lane_count) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lane_count) break;
    value += __shfl_xor_sync(kFullWarpMask, value, distance);
  }
  return value;
}

// Reduces over aligned groups of `thread_count` threads, which may span warps. All threads of the block must call it,
// and only once, because no barrier protects the reuse of warp_maxima.
__device__ __forceinline__ float reduce_max_in_block(float value, int thread_count) {
  __shared__ float warp_maxima[kWarpSize];
  value = reduce_max_in_warp(value, thread_count);
  if (thread_count <= kWarpSize) return value;
  if (get_lane_index() == 0) warp_maxima[get_warp_index()] = value;
  __syncthreads();
  const int warp_count = thread_count / kWarpSize;
  return reduce_max_in_warp(warp_maxima[(get_warp_index() & -warp_count) + (threadIdx.x & (warp_count - 1))],
                            warp_count);
}

}  // namespace camoquant
