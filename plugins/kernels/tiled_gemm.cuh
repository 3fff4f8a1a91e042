// The kernel of LowBitGemm and LowBitConv, its tile shapes, and the heuristic that selects one:
//
//   output[m, n] = activation(accumulator[m, n] * row_scale[m] * col_scale[n] + bias[n] + residual[m, n])
//   accumulator[m, n] = sum over k of codes[m, k] * (level[n, k] * level_stride - zero_point[n])
//
//              <- kBlockN ->
//            +-------------+-------------+
//    kBlockM |   block 0   |   block 1   |     A block reduces over all of k.
//            +-------------+-------------+     block_mma.cuh divides it among warps,
//            |   block 2   |   block 3   |     and warp_mma.cuh among lanes.
//            +-------------+-------------+
#pragma once

#include <tuple>

#include "block_mma.cuh"
#include "quantizing_epilogue.cuh"

namespace camoquant {

template <class Addressing>
struct GemmKernelParams {
  QuantizedRows codes;
  Addressing addressing;
  MatmulParams matmul;
  RadiusMeter radius_meter = {nullptr, 1, 1};  // Set by launch_tiled_gemm.
};

// A convolution reads each code for every filter tap, so its codes are never packed.
template <class Addressing>
constexpr bool kSupportsPacking = std::is_same_v<Addressing, DenseAddressing>;

template <class Shape, class Addressing, bool kUsesInt4Mma = false>
__global__ void __launch_bounds__(Shape::kThreadCount, Shape::kMinBlocksPerSm)
    compute_tiled_gemm(const __grid_constant__ GemmKernelParams<Addressing> params) {
  if constexpr (kUsesInt4Mma && !gpu::kCompilesInt4Mma) return;
  // n varies fastest, so that adjacent blocks share their codes, which are the larger operand.
  const unsigned block_count_n = ceil_div(params.matmul.n, Shape::kBlockN);
  const RowRange rows = params.radius_meter.get_rows(blockIdx.x / block_count_n, Shape::kBlockM);
  const int n_start = blockIdx.x % block_count_n * Shape::kBlockN;
  prefetch_residual(params.matmul, rows.start, min(Shape::kBlockM, rows.end - rows.start), n_start, Shape::kBlockN);
  const BlockMma<Shape> block_mma(params.matmul);
  constexpr Mainloop kPackedMainloop = kUsesInt4Mma                   ? Mainloop::kInt4
                                       : kSupportsPacking<Addressing> ? Mainloop::kWidening
                                                                      : Mainloop::kInt8;
  const auto warp_mma =
      kUsesInt4Mma || (kSupportsPacking<Addressing> && params.matmul.has_packed_codes())
          ? block_mma.template run_mainloop<kPackedMainloop>(params.codes, params.addressing, params.matmul, rows.start,
                                                             rows.end - 1, n_start)
          : block_mma.run_mainloop(params.codes, params.addressing, params.matmul, rows.start, rows.end - 1, n_start);
  if (!block_mma.has_result()) return;
  const RowRange warp_rows = {rows.start + block_mma.get_warp_m_offset(), rows.end};
  warp_mma.template run_epilogue<true>(params.matmul, block_mma.get_row_scales() + block_mma.get_warp_m_offset(),
                                       warp_rows.start, warp_rows.end, n_start);
  if (!params.radius_meter.is_enabled()) return;
  const float max_radius = params.radius_meter.template measure_tile<Shape::kMmaCountM>(
      params.matmul, warp_rows, n_start + get_warp_index() % Shape::kWarpsN * kWarpTileN);
  params.radius_meter.store_partial_radius(max_radius, Shape::kWarpsM * Shape::kWarpsN);
}

// The comments give kBlockM x kBlockN.
template <class Addressing>
using TileShapes = std::tuple<TileShape<Addressing::kMaxMmaCountM, 1, 4, 1, 2, 3, 3>,  // 96 or 80 x 128
                              TileShape<4, 2, 2, 1, 2, 3, 3>,                          // 128 x 64
                              TileShape<4, 1, 2, 2, 2, 4, 3>,                          // 64 x 64
                              TileShape<2, 4, 1, 1, 2, 3, 4>,                          // 128 x 32
                              TileShape<2, 1, 2, 4, 4, 4, 2>,                          // 32 x 64
                              TileShape<2, 1, 1, 4, 4, 5, 4>,                          // 32 x 32
                              TileShape<1, 1, 1, 8, 8, 4, 2>>;                         // 16 x 32
static_assert(std::tuple_size_v<TileShapes<DenseAddressing>> == kGemmTacticCount);
using Int4TileShape = TileShape<2, 2, 2, 1, 2, 3, 2>;  // 64 x 64

template <class Shape>
constexpr int64_t compute_block_count(int m, int n) {
  return static_cast<int64_t>(ceil_div(m, Shape::kBlockM)) * ceil_div(n, Shape::kBlockN);
}

// Returns whether Shape launches enough blocks and pads at most an eighth of n. A split-K shape needs fewer blocks to
// occupy an SM.
template <class Shape>
constexpr bool is_efficient_shape(int m, int n, int sm_count) {
  const int padded_n = round_up(n, Shape::kBlockN);
  const bool is_padding_small = Shape::kBlockN == kWarpTileN || (padded_n - n) * 8 <= padded_n;
  return is_padding_small && compute_block_count<Shape>(m, n) * std::min(Shape::kWarpsK, 3) >= 2 * sm_count;
}

template <class Shape, class Addressing>
int get_shared_bytes(const GemmKernelParams<Addressing>& params) {
  return Shape::get_shared_bytes(params.matmul.bits, params.addressing.k, params.matmul.has_packed_codes());
}

template <class Shape, bool kUsesInt4Mma = false, class Addressing>
cudaError_t launch_shape(GemmKernelParams<Addressing> params, const LaunchContext& context,
                         RadiusMeasurement* measurement) {
  params.radius_meter = {measurement, params.addressing.m, Shape::kBlockM};
  const int block_count_n = ceil_div(params.matmul.n, Shape::kBlockN);
  const LaunchDims grid = {params.radius_meter.get_row_tile_count() * block_count_n, Shape::kThreadCount,
                           get_shared_bytes<Shape>(params)};
  if (measurement)
    measurement->partials_per_image =
        params.radius_meter.get_row_tiles_per_image() * block_count_n * Shape::kWarpsM * Shape::kWarpsN;
  return gpu::launch_kernel(compute_tiled_gemm<Shape, Addressing, kUsesInt4Mma>, grid, context, params);
}

// Launches the shape that `context.tactic` selects or, for tactic 0, the first efficient one. A shape that exceeds the
// shared memory limit, as it may with 8-bit weights, falls back to the next.
template <int kIndex = 0, class Addressing>
cudaError_t launch_int8_gemm(const GemmKernelParams<Addressing>& params, const LaunchContext& context,
                             RadiusMeasurement* measurement) {
  using Shape = std::tuple_element_t<kIndex, TileShapes<Addressing>>;
  if constexpr (kIndex + 1 < kGemmTacticCount) {
    const bool is_selected = context.tactic
                                 ? context.tactic <= kIndex + 1
                                 : is_efficient_shape<Shape>(params.addressing.m, params.matmul.n, context.sm_count);
    if (!is_selected || get_shared_bytes<Shape>(params) > kMaxSharedBytes)
      return launch_int8_gemm<kIndex + 1>(params, context, measurement);
  }
  return launch_shape<Shape>(params, context, measurement);
}

// Launches the kernel that `context.tactic` selects. `measurement` may be null. The tactic after the tile shapes is the
// 4-bit mma, which only timing selects. It means tactic 0 for 8-bit weights, and on a GPU that emulates the
// instruction.
template <class Addressing>
cudaError_t launch_tiled_gemm(const GemmKernelParams<Addressing>& params, LaunchContext context,
                              RadiusMeasurement* measurement) {
  if constexpr (kSupportsPacking<Addressing>) {
    if (context.tactic > kGemmTacticCount && params.matmul.has_packed_codes() && params.matmul.bits <= 4 &&
        gpu::has_int4_mma(compute_tiled_gemm<Int4TileShape, Addressing, true>))
      return launch_shape<Int4TileShape, true>(params, context, measurement);
  }
  if (context.tactic > kGemmTacticCount) context.tactic = 0;
  return launch_int8_gemm(params, context, measurement);
}

}  // namespace camoquant
