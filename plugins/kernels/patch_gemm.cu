// A patch quantizer and its GEMM in one kernel, for few rows with a long k, as in spatial-reduction attention:
//
//   output[m, :] = dequantize(quantize(concatenate(LayerNorm(x[token]) for each token of patch m)) * weights^T) + bias
//
// A thread block cluster computes 16 rows, and splits k by tokens, so no block repeats another's work:
//
//             <------------------------- k ------------------------->       <-- 32 -->
//             +---------------------------+---------------------------+     +--------+--------+----
//   16 rows   | block 0: token 0, token 1 | block 1: token 2, token 3 |     | warp 0 | warp 1 | ...   in every block
//             +---------------------------+---------------------------+     +--------+--------+----
//
//   Shared memory: | ColumnParams | row scales | block radii | codes | ring of warp 0 | ring of warp 1 | ... |
//
// The blocks exchange their clip radii, and later their partial accumulators, through distributed shared memory. With
// many rows, or without clusters, launch_quantize and launch_gemm run instead, with the codes in the workspace.
//
// If the next layer joins the launch, every block receives the 16 rows of the result in FP16. It normalizes and
// quantizes them, and computes its share of that layer's columns, in the same shared memory:
//
//   | ColumnParams | row scales | block radii | FP16 result, then its codes | ring of warp 0 | ring of warp 1 | ... |
#include <optional>

#include "patch_gemm.h"
#include "resident_rows.cuh"

namespace camoquant {
namespace {

constexpr int kStageCount = 3, kMaxWarpCount = 16;
using Ring = WeightRing<kStageCount>;
using AccumulatorFragment = AlignedArray<int32_t, 4>;
constexpr int kFragmentCount = 4;  // Per lane.

struct KernelParams {
  TokenInput tokens;
  QuantizerParams quantizer;
  MatmulParams matmul;
  ThreadLayout layout;
  int m, tokens_per_row, tokens_per_block, cluster_size;
  OutputGemmParams next_layer;  // All zero if there is none.
  ThreadLayout next_layout;

  constexpr bool has_next_layer() const { return next_layer.matmul.n > 0; }
  constexpr int get_next_padded_k() const { return round_up(next_layer.matmul.channels, kWeightTileK); }
  constexpr int get_hidden_bytes() const { return kMmaM * next_layer.matmul.channels * sizeof(__half); }
  constexpr int get_block_k() const { return tokens_per_block * tokens.channels; }
  constexpr int get_tile_count() const { return ceil_div(matmul.n, kWarpTileN); }
  constexpr int get_row_scales_offset() const { return get_tile_count() * kWarpTileN * ColumnParams::kBytesPerColumn; }
  constexpr int get_codes_offset() const { return get_row_scales_offset() + 2 * kMmaM * sizeof(float); }

  // A warp's partial accumulators reuse the memory of its ring.
  constexpr int get_ring_offset(int warp) const {
    const int ring_bytes = std::max<int>(Ring::get_byte_count(std::max(matmul.bits, next_layer.matmul.bits)),
                                         kFragmentCount * kWarpSize * sizeof(AccumulatorFragment));
    const int code_bytes = std::max(kMmaM * get_code_pitch(get_block_k()),
                                    get_hidden_bytes() + kMmaM * get_code_pitch(get_next_padded_k()));
    return get_codes_offset() + code_bytes + warp * ring_bytes;
  }
};

// Quantizes the block's tokens of the 16 rows from `m_start`. All threads of the cluster must call it.
template <QuantScheme kScheme>
__device__ __forceinline__ void quantize_patches(const KernelParams& params, const ResidentRows& rows, int m_start,
                                                 int rank) {
  const ThreadLayout& layout = params.layout;
  float* block_radii = rows.row_scale + kMmaM;
  const int lanes_per_row = params.tokens_per_block * layout.get_lane_count();
  const bool is_active = static_cast<int>(threadIdx.x) < kMmaM * lanes_per_row;
  const bool is_row_leader = is_active && threadIdx.x % lanes_per_row == 0;
  const int row = threadIdx.x / lanes_per_row % kMmaM;
  const int index_in_block = layout.get_token_in_block() % params.tokens_per_block;
  const int index_in_patch = rank * params.tokens_per_block + index_in_block;
  const int source_token = min(m_start + row, params.m - 1) * params.tokens_per_row + index_in_patch;
  const auto reduce_radius = [&](float max_radius) {
    max_radius = reduce_max_in_warp(max_radius, lanes_per_row);
    if (is_row_leader) block_radii[row] = max_radius;
    gpu::synchronize_cluster();
#pragma unroll
    for (int other_rank = 0; other_rank < kMaxClusterSize; ++other_rank)
      if (other_rank < params.cluster_size)
        max_radius = fmaxf(max_radius, gpu::map_to_cluster_rank(block_radii, other_rank)[row]);
    return max_radius;
  };
  const QuantizerParams& quantizer = [&]() -> decltype(auto) {
    if constexpr (kScheme == QuantScheme::kTokenGroups)
      return omit_order_statistics(params.quantizer);
    else
      return (params.quantizer);  // By reference, because a copy spills registers.
  }();
  dispatch_layout<true>(layout, [&](auto fast_path_vector_count) {
    const float scale = quantize_token<kScheme, RegisterTile<fast_path_vector_count()>, false>(
        rows.get_row(row) + index_in_block * layout.channel_count, is_active, quantizer, layout,
        index_in_patch * layout.channel_count,
        [&](auto& tile) { tile.load_normalized_token(params.tokens, source_token); }, reduce_radius);
    if (is_row_leader) rows.row_scale[row] = scale;
  });
}

// Writes the result of `warp_mma` over the codes of `rows`, as FP16, in every block of the cluster.
__device__ __forceinline__ void broadcast_hidden_tile(const KernelParams& params, const ResidentRows& rows,
                                                      const WarpMma<1>& warp_mma, const ColumnParams& columns) {
  FloatVector values[WarpMma<1>::kRowsPerLane];
  warp_mma.dequantize_rows(values, rows.row_scale, columns.load_bias(warp_mma.get_lane_column()));
  __half* hidden = reinterpret_cast<__half*>(rows.codes) + warp_mma.get_lane_column();
#pragma unroll 1
  for (int rank = 0; rank < params.cluster_size; ++rank) {
#pragma unroll
    for (int row_index = 0; row_index < WarpMma<1>::kRowsPerLane; ++row_index)
      store_floats(gpu::map_to_cluster_rank(hidden + warp_mma.get_lane_row(row_index) * params.matmul.n, rank),
                   values[row_index]);
  }
}

// Computes the block's columns of the next layer, from the rows of broadcast_hidden_tile. All threads must call it.
template <QuantScheme kScheme>
__device__ __forceinline__ void run_next_layer(const KernelParams& params, const ResidentRows& input_rows, int m_start,
                                               int rank) {
  const OutputGemmParams& layer = params.next_layer;
  const int tiles_per_block = ceil_div(ceil_div(layer.matmul.n, kWarpTileN), params.cluster_size);
  const int warp = gpu::make_warp_uniform(get_warp_index()), tile_n = rank * tiles_per_block + warp;
  const int n_start = rank * tiles_per_block * kWarpTileN;
  const bool has_tile = warp < tiles_per_block && tile_n * kWarpTileN < layer.matmul.n;
  const ColumnParams columns(layer.matmul, gpu::get_shared_memory(), tiles_per_block * kWarpTileN);
  const ResidentRows rows = {input_rows.codes + params.get_hidden_bytes(), input_rows.row_scale, kMmaM,
                             params.get_next_padded_k()};
  Ring ring(layer.matmul, rows.padded_k, gpu::get_shared_memory() + params.get_ring_offset(warp),
            {tile_n, tile_n + has_tile, 1});
  columns.load_columns_async(n_start);
  ring.load_first_stages_async();
  rows.quantize_rows<kScheme, true>(
      omit_order_statistics(layer.quantizer), params.next_layout, [&](auto& tile, int row) {
        tile.load_aligned_token(reinterpret_cast<const __half*>(input_rows.codes) + row * layer.tokens.channels);
        tile.normalize_token(layer.tokens);
      });
  gpu::wait_for_copies<kStageCount - 2>();
  __syncthreads();
  if (!has_tile) return;
  WarpMma<1> warp_mma(columns, warp * kWarpTileN);
  ring.accumulate_next_tile(warp_mma, rows.codes);
  warp_mma.run_epilogue(layer.matmul, rows.row_scale, m_start, params.m, n_start);
}

template <QuantScheme kScheme>
__global__ void __launch_bounds__(kMaxWarpCount* kWarpSize, 1)
    compute_patch_gemm(const __grid_constant__ KernelParams params) {
  const MatmulParams& matmul = params.matmul;
  const int m_start = blockIdx.x / params.cluster_size * kMmaM, rank = blockIdx.x % params.cluster_size;
  const int warp = gpu::make_warp_uniform(get_warp_index()), block_k = params.get_block_k();
  const bool has_tile = warp < params.get_tile_count();
  int8_t* shared_memory = gpu::get_shared_memory();
  const ColumnParams columns(matmul, shared_memory, params.get_tile_count() * kWarpTileN);
  const ResidentRows rows = {shared_memory + params.get_codes_offset(),
                             reinterpret_cast<float*>(shared_memory + params.get_row_scales_offset()), kMmaM, block_k};
  int8_t* ring_memory = shared_memory + params.get_ring_offset(warp);
  Ring ring(matmul, block_k, ring_memory, {warp, warp + has_tile, 1}, rank * block_k);
  prefetch_weights(matmul, matmul.channels), prefetch_norm_table(params.tokens);
  prefetch_quantizer_tables(params.quantizer), prefetch_row_map(params.tokens);
  prefetch_weights(params.next_layer.matmul, params.next_layer.matmul.channels);
  prefetch_norm_table(params.next_layer.tokens), prefetch_quantizer_tables(params.next_layer.quantizer);
  gpu::wait_for_inputs();

  columns.load_columns_async(0);
  ring.load_first_stages_async();
  quantize_patches<kScheme>(params, rows, m_start, rank);
  gpu::wait_for_copies<kStageCount - 2>();
  __syncthreads();

  WarpMma<1> warp_mma(columns, has_tile ? warp * kWarpTileN : 0);
  auto* partials = reinterpret_cast<AccumulatorFragment*>(ring_memory) + get_lane_index();
  if (has_tile) {
    ring.accumulate_next_tile(warp_mma, rows.codes);
    __syncwarp();
#pragma unroll
    for (int index = 0; index < kFragmentCount; ++index)
      partials[index * kWarpSize] = bit_cast<AccumulatorFragment>(warp_mma.accumulators[0][index]);
  }
  gpu::synchronize_cluster();
  if (has_tile && warp % params.cluster_size == rank) {
#pragma unroll
    for (int other_rank = 0; other_rank < kMaxClusterSize; ++other_rank) {
      if (other_rank >= params.cluster_size || other_rank == rank) continue;
#pragma unroll
      for (int index = 0; index < kFragmentCount; ++index) {
        const AccumulatorFragment partial = gpu::map_to_cluster_rank(partials, other_rank)[index * kWarpSize];
#pragma unroll
        for (int i = 0; i < 4; ++i) warp_mma.accumulators[0][index][i] += partial[i];
      }
    }
    if (params.has_next_layer())
      broadcast_hidden_tile(params, rows, warp_mma, columns);
    else
      warp_mma.run_epilogue(matmul, rows.row_scale, m_start, params.m, 0);
  }
  gpu::synchronize_cluster();  // A block must not exit while another reads its shared memory.
  if (kScheme != QuantScheme::kStatic && params.has_next_layer()) run_next_layer<kScheme>(params, rows, m_start, rank);
}

// Returns nullopt, and launches nothing, if the kernel does not support the layer or would be slow for its `m` rows.
std::optional<cudaError_t> try_launch_cluster_kernel(const TokenInput& tokens, int m, const QuantizerParams& quantizer,
                                                     const MatmulParams& matmul, const OutputGemmParams& next_layer,
                                                     const LaunchContext& context) {
  if (!is_fast_path_eligible(quantizer, tokens) || has_order_statistics(quantizer.groups) ||
      has_order_statistics(next_layer.quantizer.groups))
    return std::nullopt;
  const auto kernel = quantizer.scheme == QuantScheme::kStatic     ? compute_patch_gemm<QuantScheme::kStatic>
                      : quantizer.scheme == QuantScheme::kBalanced ? compute_patch_gemm<QuantScheme::kBalanced>
                                                                   : compute_patch_gemm<QuantScheme::kTokenGroups>;
  // A block's part of k consists of whole weight tiles.
  const int tokens_per_row = quantizer.channels / tokens.channels;
  const int tokens_per_block =
      std::max(tokens_per_row / gpu::get_max_cluster_size(kernel), tokens.channels % kWeightTileK ? 2 : 1);
  const int cluster_size = tokens_per_row / tokens_per_block, max_lane_count = kWarpSize / tokens_per_block;
  const int64_t block_count = static_cast<int64_t>(ceil_div(m, kMmaM)) * cluster_size;
  if (cluster_size < 2 || max_lane_count < kFastPathGroupLanes ||
      (!context.tactic && block_count > kMaxPatchGemmBlocksPerSm * context.sm_count))
    return std::nullopt;
  for (int vector_count = 1; vector_count <= kMaxVectorsPerLane; ++vector_count) {
    const ThreadLayout layout(tokens.channels, tokens.channels, kFastPathGroupLanes, max_lane_count, vector_count,
                              true);
    if (!layout.fast_path_vector_count) continue;
    KernelParams params = {tokens,         quantizer,        matmul,       layout,     m,
                           tokens_per_row, tokens_per_block, cluster_size, next_layer, layout};
    const int thread_count =
        std::max(params.get_tile_count() * kWarpSize, kMmaM * tokens_per_block * layout.get_lane_count());
    if (thread_count > kMaxWarpCount * kWarpSize) break;
    if (params.has_next_layer()) {
      params.next_layout = select_resident_layout(next_layer.tokens, next_layer.quantizer, kMmaM, thread_count);
      if (!params.next_layout.fast_path_vector_count || next_layer.matmul.n > kMaxOutputGemmExpansion * matmul.n) break;
    }
    const LaunchDims grid = {block_count, thread_count, params.get_ring_offset(params.get_tile_count()), cluster_size};
    if (grid.is_valid()) return gpu::launch_kernel(kernel, grid, context, params);
  }
  return std::nullopt;
}

}  // namespace

cudaError_t launch_patch_gemm(const TokenInput& tokens, const QuantizerParams& quantizer, const MatmulParams& matmul,
                              const LaunchContext& context) {
  const int64_t m = tokens.shape.get_token_count() / (quantizer.channels / tokens.channels);
  if (context.tactic <= 1)
    if (const auto status = try_launch_cluster_kernel(tokens, m, quantizer, matmul, {}, context)) return *status;
  int8_t* workspace = static_cast<int8_t*>(context.workspace);
  const QuantizedRows codes = {workspace,
                               reinterpret_cast<float*>(workspace + m * pad_channel_count(quantizer.channels))};
  LaunchContext kernel_context = context;
  kernel_context.tactic = 0;
  if (const cudaError_t status = launch_quantize(tokens, {1, 1}, quantizer, codes, kernel_context)) return status;
  kernel_context.tactic = std::max(context.tactic - 1, 0);
  return launch_gemm(codes, m, matmul, kernel_context);
}

cudaError_t launch_chained_patch_gemm(const TokenInput& tokens, const QuantizerParams& quantizer,
                                      const MatmulParams& matmul, const OutputGemmParams& next_layer,
                                      const LaunchContext& context) {
  const int64_t m = next_layer.tokens.shape.get_token_count();
  if (context.tactic <= 1)
    if (const auto status = try_launch_cluster_kernel(tokens, m, quantizer, matmul, next_layer, context))
      return *status;
  MatmulParams first_matmul = matmul;
  TokenInput hidden = next_layer.tokens;
  hidden.data = first_matmul.output = context.workspace;
  LaunchContext kernel_context = context;
  kernel_context.workspace = static_cast<uint16_t*>(context.workspace) + m * matmul.n;
  if (const cudaError_t status = launch_patch_gemm(tokens, quantizer, first_matmul, kernel_context)) return status;
  kernel_context.tactic = 0;
  kernel_context.allow_overlap = should_overlap(m * matmul.n, context.sm_count);
  return launch_quantize_gemm(hidden, next_layer.quantizer, next_layer.matmul, kernel_context);
}

}  // namespace camoquant
