// The per-token scales of rows whose columns are split over the warps of a thread block cluster.
//
//   Shared memory: | row scales | block radii | radii of warp 0 | radii of warp 1 | ... |      row_count floats each
#pragma once

#include "token_quantizer.cuh"

namespace camoquant {

// Reduces the warps' clip radii, which follow `row_scale`, and writes each row's scale. All threads of the cluster must
// call it, and a block must have at least `row_count` threads.
template <QuantScheme kScheme>
__device__ __forceinline__ void compute_cluster_scales(const QuantizerParams& quantizer, float* row_scale,
                                                       int row_count, int warp_count, int cluster_size) {
  float* block_radii = row_scale + row_count;
  const float* warp_radii = block_radii + row_count;
  const int row = threadIdx.x;
  float max_radius = 0.f;
  __syncthreads();
  if (row < row_count) {
    for (int warp = 0; warp < warp_count; ++warp) max_radius = fmaxf(max_radius, warp_radii[warp * row_count + row]);
    block_radii[row] = max_radius;
  }
  gpu::synchronize_cluster();
  if (row < row_count) {
#pragma unroll
    for (int rank = 0; rank < kMaxClusterSize; ++rank)
      if (rank < cluster_size) max_radius = fmaxf(max_radius, gpu::map_to_cluster_rank(block_radii, rank)[row]);
    row_scale[row] = compute_shared_scale<kScheme>(quantizer, false, [&] { return max_radius; });
  }
  gpu::synchronize_cluster();  // A block must also not exit while another reads its shared memory.
}

}  // namespace camoquant
