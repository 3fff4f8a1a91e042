// A GEMM whose epilogue applies the activation and the next layer's per-token quantizer:
//
//   codes[m, :], row_scale[m] = quantize(fp16(activation(dequantize(input codes * weights^T) + bias))[m, :])
//
// The input codes are an operand, or are quantize(LayerNorm(x)). The scale needs a complete output row, so one thread
// block cluster computes all columns of its rows, and the float result never leaves the registers:
//
//                     <------------------- cluster: n columns -------------------->
//                     <--------- block 0 ---------> <--------- block 1 --------->
//                     +--------+--------+--------+  +--------+--------+--------+
//   16 * kMmaCountM   | warp 0 | warp 1 | warp 2 |  | warp 0 | warp 1 | warp 2 |      32 columns per warp
//                     +--------+--------+--------+  +--------+--------+--------+
//
//   Shared memory: | ColumnParams | row scales | block radii | warp radii | codes | ring of warp 0 | ... |
//
// Each row's clip radii are reduced over a block's warps in its shared memory, and then over the cluster's blocks in
// distributed shared memory. Before sm_90 a cluster is a single block, which covers up to 512 columns.
#include "cluster_scales.cuh"
#include "quantizing_epilogue.cuh"
#include "resident_rows.cuh"

namespace camoquant {
namespace {

constexpr int kStageCount = 3, kMaxWarpCount = 16;
using Ring = WeightRing<kStageCount>;

struct KernelParams {
  QuantizingMatmulParams layer;
  GroupQuantizer output_quantizer;
  ThreadLayout layout;  // Of the input quantizer.
  int m, padded_k, block_m, warp_count, cluster_size;

  constexpr int get_row_scales_offset() const { return warp_count * kWarpTileN * ColumnParams::kBytesPerColumn; }
  constexpr int get_codes_offset() const {
    return get_row_scales_offset() + (2 + warp_count) * block_m * sizeof(float);
  }
  constexpr int get_ring_offset(int warp) const {
    return get_codes_offset() + block_m * get_code_pitch(padded_k) + warp * Ring::get_byte_count(layer.matmul.bits);
  }
};

template <int kMmaCountM, QuantScheme kScheme>
__global__ void __launch_bounds__(kMaxWarpCount* kWarpSize, 1)
    compute_gemm_quantize(const __grid_constant__ KernelParams params) {
  using WarpTile = WarpMma<kMmaCountM>;
  constexpr int kBlockM = kMmaCountM * kMmaM, kRowsPerLane = WarpTile::kRowsPerLane;
  const QuantizingMatmulParams& layer = params.layer;
  const MatmulParams& matmul = layer.matmul;
  const int m_start = blockIdx.x / params.cluster_size * kBlockM;
  const int block_tile_n = blockIdx.x % params.cluster_size * params.warp_count;
  const int warp = gpu::make_warp_uniform(get_warp_index()), tile_n = block_tile_n + warp;
  const int n_start = tile_n * kWarpTileN;
  const bool has_tile = n_start < matmul.n;
  int8_t* shared_memory = gpu::get_shared_memory();
  const ColumnParams columns(matmul, shared_memory, params.warp_count * kWarpTileN);
  float* row_scale = reinterpret_cast<float*>(shared_memory + params.get_row_scales_offset());
  const ResidentRows input_rows = {shared_memory + params.get_codes_offset(), row_scale, kBlockM, params.padded_k};
  Ring ring(matmul, params.padded_k, shared_memory + params.get_ring_offset(warp), {tile_n, tile_n + has_tile, 1});
  prefetch_weights(matmul, params.padded_k), prefetch_norm_table(layer.tokens);
  prefetch_quantizer_tables(layer.input_quantizer), prefetch_quantizer_tables(layer.output_quantizer);
  gpu::wait_for_inputs();

  columns.load_columns_async(block_tile_n * kWarpTileN);
  if (!layer.tokens.data && !matmul.has_packed_codes())
    input_rows.load_codes_async(layer.input_codes, matmul.channels, m_start, params.m - 1);
  ring.load_first_stages_async();
  if (matmul.has_packed_codes()) input_rows.load_packed_codes(layer.input_codes, matmul, m_start, params.m - 1);
  if (layer.tokens.data)
    input_rows.quantize_tokens<kScheme, true>(layer.tokens, omit_order_statistics(layer.input_quantizer), params.layout,
                                              m_start, params.m - 1);
  gpu::wait_for_copies<kStageCount - 2>();
  __syncthreads();

  FloatVector rows[kRowsPerLane] = {};
  float radii[kRowsPerLane] = {};
  if (has_tile) {
    WarpTile warp_mma(columns, warp * kWarpTileN);
    ring.accumulate_next_tile(warp_mma, input_rows.codes);
    warp_mma.dequantize_rows(rows, row_scale, columns.load_bias(warp_mma.get_lane_column()));
    apply_activation(rows, matmul.activation);
#pragma unroll
    for (int row_index = 0; row_index < kRowsPerLane; ++row_index) {
      PackedWords<__half, kVectorSize> words;
      store_floats(reinterpret_cast<__half*>(&words), rows[row_index]);
      rows[row_index] = convert_to_floats<__half>(words);
      radii[row_index] = params.output_quantizer.transform_group<kScheme>(rows[row_index], n_start);
    }
  }
  const int lane_in_group = get_lane_index() % kFastPathGroupLanes;
#pragma unroll
  for (int row_index = 0; row_index < kRowsPerLane; ++row_index)
    if (lane_in_group == 0) row_scale[(2 + warp) * kBlockM + WarpTile::get_lane_row(row_index)] = radii[row_index];
  compute_cluster_scales<kScheme>(params.output_quantizer.params, row_scale, kBlockM, params.warp_count,
                                  params.cluster_size);

  if (!has_tile) return;
#pragma unroll
  for (int row_index = 0; row_index < kRowsPerLane; ++row_index) {
    const int row = m_start + WarpTile::get_lane_row(row_index);
    const float scale = row_scale[row - m_start];
    const GroupCodes codes = params.output_quantizer.compute_codes<kScheme>(rows[row_index], radii[row_index], scale);
    params.output_quantizer.store_codes(layer.output, row, n_start, codes, row < params.m);
    if (row < params.m && tile_n == 0 && lane_in_group == 0) layer.output.row_scale[row] = scale;
  }
}

// The tallest tile would spill registers for kTokenGroups.
constexpr int get_max_mma_count_m(QuantScheme scheme) { return scheme == QuantScheme::kBalanced ? 4 : 2; }

auto select_kernel(int mma_count_m, QuantScheme scheme) {
  const auto select_tile = [&](auto scheme_constant) {
    return mma_count_m > 2    ? compute_gemm_quantize<get_max_mma_count_m(scheme_constant()), scheme_constant()>
           : mma_count_m == 2 ? compute_gemm_quantize<2, scheme_constant()>
                              : compute_gemm_quantize<1, scheme_constant()>;
  };
  return scheme == QuantScheme::kBalanced
             ? select_tile(std::integral_constant<QuantScheme, QuantScheme::kBalanced>())
             : select_tile(std::integral_constant<QuantScheme, QuantScheme::kTokenGroups>());
}

struct Tactic {
  int mma_count_m, target_warp_count;
};

Tactic decode_tactic(int tactic_index) {
  constexpr int kMmaCountsM[] = {1, 2, 4}, kWarpCounts[] = {4, 8, kMaxWarpCount};
  return {kMmaCountsM[tactic_index / 3], kWarpCounts[tactic_index % 3]};
}

// Selects the tallest tile that still gives each SM 16 warps. If there is none, small blocks occupy more SMs.
Tactic select_default_tactic(int m, int tile_count_n, int sm_count) {
  for (int mma_count_m = 4; mma_count_m >= 1; mma_count_m /= 2)
    if (static_cast<int64_t>(ceil_div(m, mma_count_m * kMmaM)) * tile_count_n >= 16 * sm_count) return {mma_count_m, 8};
  return {1, 4};
}

}  // namespace

std::optional<cudaError_t> try_launch_gemm_quantize(const QuantizingMatmulParams& layer, const LaunchContext& context) {
  const MatmulParams& matmul = layer.matmul;
  const QuantScheme scheme = layer.output_quantizer.scheme;
  const int m = layer.output_shape.get_token_count(), tile_count_n = ceil_div(matmul.n, kWarpTileN);
  const int padded_k = round_up(matmul.channels, kWeightTileK);
  const int min_warp_count = ceil_div(tile_count_n, gpu::get_max_cluster_size(select_kernel(1, scheme)));
  if (layer.geometry || !is_fast_path_eligible(layer.output_quantizer, matmul.data_type) ||
      min_warp_count > kMaxWarpCount || context.tactic > kClusterTacticCount)
    return std::nullopt;
  Tactic tactic =
      context.tactic ? decode_tactic(context.tactic - 1) : select_default_tactic(m, tile_count_n, context.sm_count);
  tactic.mma_count_m = std::min(tactic.mma_count_m, get_max_mma_count_m(scheme));
  // Shrinks the tactic until it fits in shared memory.
  for (;;) {
    const int block_m = tactic.mma_count_m * kMmaM;
    const int cluster_size = ceil_div(tile_count_n, std::max(tactic.target_warp_count, min_warp_count));
    // compute_cluster_scales needs one thread per row.
    const int warp_count = std::max(ceil_div(tile_count_n, cluster_size), ceil_div(block_m, kWarpSize));
    const ThreadLayout layout =
        select_resident_layout(layer.tokens, layer.input_quantizer, block_m, warp_count * kWarpSize);
    if (layer.tokens.data && (!layout.fast_path_vector_count || has_order_statistics(layer.input_quantizer.groups)))
      return std::nullopt;
    const KernelParams params = {layer,       {layer.output_quantizer}, layout, m, padded_k, block_m, warp_count,
                                 cluster_size};
    const LaunchDims grid = {static_cast<int64_t>(ceil_div(m, block_m)) * cluster_size, warp_count * kWarpSize,
                             params.get_ring_offset(warp_count), cluster_size};
    if (grid.is_valid()) return gpu::launch_kernel(select_kernel(tactic.mma_count_m, scheme), grid, context, params);
    if (tactic.mma_count_m == 1 && tactic.target_warp_count <= min_warp_count) return std::nullopt;
    tactic.mma_count_m > 1 ? tactic.mma_count_m /= 2 : tactic.target_warp_count /= 2;
  }
}

}  // namespace camoquant
