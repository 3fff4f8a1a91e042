// The fused-quantize GEMM: an optional LayerNorm, a quantizer and LowBitGemm in one kernel.
//
//   output = activation(dequantize(quantize(LayerNorm(x)) * weights^T) + bias + residual)
//
// A block first quantizes `block_m` complete rows into shared memory. Each warp then iterates over 32-column tiles with
// a private ring of weights, so the mainloop needs no block barrier. For warp_count_n = 2:
//
//                     codes [block_m x k]      <------------ tile_count_n x 32 ------------>
//                     +-----------------+      +--------+--------+--------+--------+-------
//   16 * kMmaCountM   |                 |      | warp 0 | warp 1 | warp 0 | warp 1 | ...
//                     +-----------------+      +--------+--------+--------+--------+-------
//                     |                 |      | warp 2 | warp 3 | warp 2 | warp 3 | ...
//                     +-----------------+      +--------+--------+--------+--------+-------
//
//   Shared memory: | ColumnParams | row scales | codes | ring of warp 0 | ring of warp 1 | ... |
//
// warp_mma.cuh has the layout within a warp tile.
#include "quantizing_epilogue.cuh"
#include "resident_rows.cuh"

namespace camoquant {
namespace {

constexpr int kStageCount = 5, kMaxWarpCount = 10, kMaxTilesN = 40;
using Ring = WeightRing<kStageCount>;

struct KernelParams {
  TokenInput tokens;
  QuantizerParams quantizer;
  MatmulParams matmul;
  ThreadLayout layout;
  int block_m;                     // Rows per block.
  int warp_count_n, tile_count_n;  // Warps and 32-column tiles per block along n.
  int block_count_n, padded_k;
  RadiusMeter radius_meter;

  constexpr int get_codes_offset() const {
    return tile_count_n * kWarpTileN * ColumnParams::kBytesPerColumn + block_m * sizeof(float);
  }
  constexpr int get_ring_offset(int warp) const {
    return get_codes_offset() + block_m * get_code_pitch(padded_k) + warp * Ring::get_byte_count(matmul.bits);
  }
};

// The part of the output that one warp computes.
template <int kMmaCountM>
struct WarpCoordinates {
  RowRange block_rows;
  int block_tile_n, warp, tile_n_start, tile_n_end, m_offset;

  __device__ __forceinline__ WarpCoordinates(const KernelParams& params, unsigned block_index)
      : block_rows(params.radius_meter.get_rows(block_index / params.block_count_n, params.block_m)),
        block_tile_n(block_index % params.block_count_n * params.tile_count_n),
        warp(gpu::make_warp_uniform(get_warp_index())),
        tile_n_start(block_tile_n + warp % params.warp_count_n),
        tile_n_end(min(block_tile_n + params.tile_count_n, ceil_div(params.matmul.n, kWarpTileN))),
        m_offset(warp / params.warp_count_n * kMmaCountM * kMmaM) {}
};

// On the general path and with order statistics, quantization dominates the time, so larger tiles bring no speedup.
constexpr int kMaxSlowQuantizerMmaCountM = 2;

// The bound of 512 threads only limits register usage, so that two blocks fit on one SM.
template <int kMmaCountM, QuantScheme kScheme, bool kIsFastPath>
__global__ void __launch_bounds__(kMmaCountM > 4 || kScheme == QuantScheme::kStatic || !kIsFastPath ||
                                          (kScheme == QuantScheme::kTokenGroups &&
                                           kMmaCountM <= kMaxSlowQuantizerMmaCountM)
                                      ? kMaxWarpCount * kWarpSize
                                      : 512,
                                  1) compute_quantize_gemm(const __grid_constant__ KernelParams params) {
  const MatmulParams& matmul = params.matmul;
  WarpCoordinates<kMmaCountM> tile(params, blockIdx.x);
  const ColumnParams columns(matmul, gpu::get_shared_memory(), params.tile_count_n * kWarpTileN);
  int8_t* codes = gpu::get_shared_memory() + params.get_codes_offset();
  float* row_scale = reinterpret_cast<float*>(codes) - params.block_m;
  const ResidentRows input_rows = {codes, row_scale, params.block_m, params.padded_k};
  Ring ring(matmul, params.padded_k, gpu::get_shared_memory() + params.get_ring_offset(tile.warp),
            {tile.tile_n_start, tile.tile_n_end, params.warp_count_n});
  prefetch_weights(matmul, params.padded_k), prefetch_norm_table(params.tokens),
      prefetch_quantizer_tables(params.quantizer), prefetch_row_map(params.tokens);
  gpu::wait_for_inputs();

  const RowRange rows = tile.block_rows;
  columns.load_columns_async(tile.block_tile_n * kWarpTileN);
  prefetch_residual(matmul, rows.start, min(params.block_m, rows.end - rows.start), tile.block_tile_n * kWarpTileN,
                    params.tile_count_n * kWarpTileN);
  ring.load_first_stages_async();
  const QuantizerParams quantizer =
      kMmaCountM > kMaxSlowQuantizerMmaCountM ? omit_order_statistics(params.quantizer) : params.quantizer;
  input_rows.quantize_tokens<kScheme, kIsFastPath>(params.tokens, quantizer, params.layout, rows.start, rows.end - 1);
  // Each shuffle below makes nvcc recompute values that would spill if they stayed in registers.
  tile = {params, static_cast<unsigned>(gpu::make_warp_uniform(blockIdx.x))};
  const int m_start = tile.block_rows.start + tile.m_offset, m_end = tile.block_rows.end;
  gpu::wait_for_copies<kStageCount - 2>();
  __syncthreads();

#pragma unroll 1
  for (int tile_n = tile.tile_n_start; tile_n < tile.tile_n_end; tile_n += params.warp_count_n) {
    WarpMma<kMmaCountM> warp_mma(columns, (tile_n - tile.block_tile_n) * kWarpTileN);
    ring.accumulate_next_tile(warp_mma, input_rows.get_row(tile.m_offset));
    warp_mma.template run_epilogue<kScheme == QuantScheme::kStatic>(
        matmul, row_scale + tile.m_offset, m_start, gpu::make_warp_uniform(m_end), tile.block_tile_n * kWarpTileN);
  }
  if (!params.radius_meter.is_enabled()) return;
  tile = {params, static_cast<unsigned>(gpu::make_warp_uniform(blockIdx.x))};
  const RowRange warp_rows = {tile.block_rows.start + tile.m_offset, tile.block_rows.end};
  float max_radius = 0.f;
#pragma unroll 1
  for (int tile_n = tile.tile_n_start; tile_n < tile.tile_n_end; tile_n += params.warp_count_n)
    max_radius =
        fmaxf(max_radius, params.radius_meter.measure_tile<kMmaCountM>(matmul, warp_rows, tile_n * kWarpTileN));
  params.radius_meter.store_partial_radius(max_radius, blockDim.x / kWarpSize);
}

struct Tactic {
  int mma_count_m, warp_count, tiles_per_warp;  // tiles_per_warp counts 32-column tiles.
};

Tactic decode_tactic(int tactic_index) {
  constexpr int kMmaCountsM[] = {1, 2, 4, 5}, kWarpCounts[] = {4, 5, 8, kMaxWarpCount},
                kTilesPerWarp[] = {1, 2, kMaxTilesN};
  return {kMmaCountsM[tactic_index / 12], kWarpCounts[tactic_index / 3 % 4], kTilesPerWarp[tactic_index % 3]};
}

// The thresholds come from timings of PVT's layers on an H100. A small m uses small tiles, to occupy all SMs.
Tactic select_default_tactic(int64_t m, int tile_count_n, int sm_count) {
  if (m >= 256 * sm_count) return {4, 4, kMaxTilesN};
  if (m >= 48 * sm_count) return tile_count_n >= 8 ? Tactic{5, kMaxWarpCount, kMaxTilesN} : Tactic{4, 4, kMaxTilesN};
  const int64_t tile_count = ceil_div(m, kMmaM) * tile_count_n;
  if (tile_count <= 4 * sm_count) return {1, 4, 1};
  return {tile_count <= 32 * sm_count ? 2 : 4, 8, tile_count <= 32 * sm_count ? 1 : 2};
}

template <int kMmaCountM>
auto select_kernel(const KernelParams& params) {
  return dispatch_scheme(
      params.quantizer.scheme, params.layout.fast_path_vector_count, [](auto scheme, auto is_fast_path) {
        return compute_quantize_gemm < is_fast_path() ? kMmaCountM : std::min(kMmaCountM, kMaxSlowQuantizerMmaCountM),
               scheme(), is_fast_path() > ;
      });
}

}  // namespace

cudaError_t launch_quantize_gemm(const TokenInput& tokens, const QuantizerParams& quantizer, const MatmulParams& matmul,
                                 const LaunchContext& context, RadiusMeasurement* measurement) {
  const int m = tokens.shape.get_token_count(), tile_count_n = ceil_div(matmul.n, kWarpTileN),
            padded_k = round_up(tokens.channels, kWeightTileK);
  Tactic tactic =
      context.tactic ? decode_tactic(context.tactic - 1) : select_default_tactic(m, tile_count_n, context.sm_count);
  // Shrinks the tactic until it fits in shared memory and has a kernel.
  for (;;) {
    const int warp_count_n = std::min(tactic.warp_count, tile_count_n), warp_count_m = tactic.warp_count / warp_count_n,
              thread_count = warp_count_n * warp_count_m * kWarpSize;
    const int block_m = warp_count_m * tactic.mma_count_m * kMmaM;
    const int block_tile_count_n = std::min({warp_count_n * tactic.tiles_per_warp, kMaxTilesN, tile_count_n}),
              block_count_n = ceil_div(tile_count_n, block_tile_count_n);
    const ThreadLayout layout = select_resident_layout(tokens, quantizer, block_m, thread_count);
    const RadiusMeter radius_meter(measurement, m, block_m);
    const KernelParams params = {tokens,       quantizer,          matmul,        layout,   block_m,
                                 warp_count_n, block_tile_count_n, block_count_n, padded_k, radius_meter};
    const LaunchDims grid = {radius_meter.get_row_tile_count() * block_count_n, thread_count,
                             params.get_ring_offset(thread_count / kWarpSize)};
    const bool has_slow_quantizer = !layout.fast_path_vector_count || has_order_statistics(quantizer.groups);
    if (grid.shared_bytes <= kMaxSharedBytes &&
        (!has_slow_quantizer || tactic.mma_count_m <= kMaxSlowQuantizerMmaCountM)) {
      const auto kernel = tactic.mma_count_m == 5   ? select_kernel<5>(params)
                          : tactic.mma_count_m == 4 ? select_kernel<4>(params)
                          : tactic.mma_count_m == 2 ? select_kernel<2>(params)
                                                    : select_kernel<1>(params);
      if (measurement)
        measurement->partials_per_image =
            radius_meter.get_row_tiles_per_image() * block_count_n * warp_count_n * warp_count_m;
      return gpu::launch_kernel(kernel, grid, context, params);
    }
    tactic.mma_count_m > 1 ? tactic.mma_count_m /= 2 : tactic.warp_count /= 2;
  }
}

}  // namespace camoquant
