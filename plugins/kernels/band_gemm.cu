// LowBitBandGemm: a GEMM on quantized DCT bands, fused with the inverse DCT.
//
//   output[tile] = activation(IDCT(dequantize(codes[tile] * weights^T)) + bias + residual[tile])
//
// A block computes all retained bands of one DCT tile for kBlockN output channels, so the inverse DCT needs only shared
// memory:
//
//   registers (block_mma.cuh)         shared memory (dct.cuh)              global memory
//   +----------------------+ scatter  +-------------------------+  IDCT,   +------------------------+
//   | band_count x kBlockN | -------> | tile height x width     | -------> | 8 channels of 3 tokens |
//   | accumulators         |          | x kBlockN, other bands 0| epilogue | per thread, iteration  |
//   +----------------------+          +-------------------------+          +------------------------+
//
// The DCT tile reuses the memory of the mainloop's stages. ScatterRows only changes the rows that the epilogue reads
// and writes. With OutputDctBandQuantize, the epilogue's result replaces the tile, and the block applies the forward
// DCT and writes codes (band_codes.cuh).
#include <optional>

#include "band_codes.cuh"
#include "block_mma.cuh"

namespace camoquant {
namespace {

using DctTile = SharedDctTile<DctDirection::kInverse>;
using OutputDctTile = SharedDctTile<DctDirection::kForward>;

constexpr int kEpilogueRowCount = 3;

struct KernelParams {
  BandGemmParams layer;
  DenseAddressing addressing;
  int tables_offset;
};

struct SharedTables {
  float matrices[DctTile::kMatrixBytes / sizeof(float)];
  int output_rows[kMaxTileTokens];  // Within the image.
  // Only a block with an output quantizer has memory for the following.
  float output_matrices[OutputDctTile::kMatrixBytes / sizeof(float)];
  SharedBandTables output_bands;
};

// Finishes the columns from `n_start` of the tokens in `dct_tile`, and stores them in the image at `image_start`.
template <class Shape>
__device__ __forceinline__ void store_tile(const BandGemmParams& layer, const DctTile& dct_tile,
                                           const SharedTables& tables, const ColumnParams& columns, int image_start,
                                           int n_start) {
  constexpr int kVectorsPerRow = Shape::kBlockN / kVectorSize, kTokenStride = Shape::kThreadCount / kVectorsPerRow;
  const int column = threadIdx.x % kVectorsPerRow * kVectorSize, token_count = dct_tile.get_token_count();
  const FloatVector bias = columns.load_bias(column);
#pragma unroll 1
  for (int tile_token = threadIdx.x / kVectorsPerRow; tile_token < token_count;
       tile_token += kEpilogueRowCount * kTokenStride) {
    FloatVector rows[kEpilogueRowCount];
#pragma unroll
    for (int row_index = 0; row_index < kEpilogueRowCount; ++row_index) {
      rows[row_index] = load_floats<kVectorSize>(
          dct_tile.get_values(min(tile_token + row_index * kTokenStride, token_count - 1)) + column);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) rows[row_index][i] += bias[i];
    }
    finish_output_rows(
        layer.matmul, rows, n_start + column, image_start, layer.get_image_row_count(), [&](int row_index) {
          const int token_index = tile_token + row_index * kTokenStride;
          return token_index < token_count ? tables.output_rows[token_index] : layer.get_image_row_count();
        });
  }
}

// Finishes the columns from `n_start` of the tokens in `dct_tile` in place, and quantizes their bands.
template <class Shape>
__device__ __forceinline__ void quantize_tile(const BandGemmParams& layer, const DctTile& dct_tile,
                                              SharedTables& tables, const ColumnParams& columns, int tile_index,
                                              int n_start) {
  constexpr int kVectorsPerRow = Shape::kBlockN / kVectorSize;
  static_assert(kVectorsPerRow == 4 || kVectorsPerRow == 8);
  const BandQuantizerParams& quantizer = layer.output_quantizer;
  const OutputDctTile output_tile(quantizer.bands, tables.output_matrices, dct_tile.get_values(0), Shape::kBlockN);
  const int column = threadIdx.x % kVectorsPerRow * kVectorSize;
  const FloatVector bias = columns.load_bias(column);
  const ChannelSmoother smoother(quantizer, n_start + column);
#pragma unroll 1
  for (int token_index = threadIdx.x / kVectorsPerRow; token_index < dct_tile.get_token_count();
       token_index += Shape::kThreadCount / kVectorsPerRow) {
    float* values = dct_tile.get_values(token_index) + column;
    FloatVector row[1] = {load_floats<kVectorSize>(values)};
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) row[0][i] += bias[i];
    apply_activation(row, layer.matmul.activation);
#pragma unroll
    for (float& value : row[0].values) value = round_to_data_type(value, layer.matmul.data_type);
    smoother.store_smoothed(values, row[0]);
  }
  output_tile.apply_dct();
  tables.output_bands.store_codes(quantizer, output_tile, tile_index, n_start, kVectorsPerRow == 4 ? 2 : 3);
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreadCount, Shape::kMinBlocksPerSm)
    compute_band_gemm(const __grid_constant__ KernelParams params) {
  const BandGemmParams& layer = params.layer;
  const BandParams& bands = layer.bands;
  const unsigned block_count_n = ceil_div(layer.matmul.n, Shape::kBlockN);
  const int tile_index = blockIdx.x / block_count_n, n_start = blockIdx.x % block_count_n * Shape::kBlockN;
  const int band_count = bands.band_count;
  const BlockMma<Shape> block_mma(layer.matmul);
  SharedTables& tables = *reinterpret_cast<SharedTables*>(gpu::get_shared_memory() + params.tables_offset);
  prefetch_table(bands.indices, band_count * sizeof(int32_t));
  prefetch_table(layer.output_quantizer.smoothing_table, 2 * layer.matmul.n * sizeof(float));
  prefetch_table(layer.output_quantizer.quant_table,
                 layer.output_quantizer.bands.band_count * sizeof(StaticQuantizer<float>));
  prefetch_table(layer.row_destinations, layer.get_image_row_count() * sizeof(int32_t));
  const DctTile dct_tile(bands, tables.matrices, block_mma.get_stage_buffers(), Shape::kBlockN);
  const int token_start = dct_tile.get_token_start(tile_index);
  for (int y = 0; y < bands.tile_shape[0] && layer.matmul.residual && !layer.row_destinations; ++y)
    prefetch_residual(layer.matmul, token_start + y * bands.shape.width, bands.tile_shape[1], n_start, Shape::kBlockN);
  const auto warp_mma = block_mma.run_mainloop(layer.codes, params.addressing, layer.matmul, tile_index * band_count,
                                               tile_index * band_count + band_count - 1, n_start);

  const int image_start = token_start - token_start % layer.get_image_row_count();
  if (layer.has_output_quantizer()) {
    tables.output_bands.load_tables(layer.output_quantizer);
  } else {
    for (int index = threadIdx.x; index < dct_tile.get_token_count(); index += Shape::kThreadCount)
      tables.output_rows[index] = layer.get_output_row(token_start - image_start + dct_tile.get_token_offset(index));
  }
  int band_indices[2 * Shape::kMmaCountM];
#pragma unroll
  for (int row_index = 0; row_index < 2 * Shape::kMmaCountM; ++row_index)
    band_indices[row_index] =
        bands.indices[min(block_mma.get_warp_m_offset() + warp_mma.get_lane_row(row_index), band_count - 1)];
  __syncthreads();
  if (band_count < dct_tile.get_token_count()) {
    dct_tile.clear_values();
    __syncthreads();
  }
  if (block_mma.has_result()) {
    FloatVector rows[2 * Shape::kMmaCountM];
    warp_mma.dequantize_rows(rows, block_mma.get_row_scales() + block_mma.get_warp_m_offset(), {});
#pragma unroll
    for (int row_index = 0; row_index < 2 * Shape::kMmaCountM; ++row_index)
      if (block_mma.get_warp_m_offset() + warp_mma.get_lane_row(row_index) < band_count)
        store_floats(dct_tile.get_band_values(band_indices[row_index]) + warp_mma.get_lane_column(), rows[row_index]);
  }
  dct_tile.apply_dct();
  if (layer.has_output_quantizer())
    quantize_tile<Shape>(layer, dct_tile, tables, block_mma.columns, tile_index, n_start);
  else
    store_tile<Shape>(layer, dct_tile, tables, block_mma.columns, image_start, n_start);
}

// Returns nullopt, and launches nothing, if Shape has fewer rows than bands or exceeds the shared memory limit.
template <class Shape>
std::optional<cudaError_t> try_launch_shape(KernelParams params, const LaunchContext& context) {
  const BandGemmParams& layer = params.layer;
  params.tables_offset = std::max(Shape::get_shared_bytes(layer.matmul.bits, params.addressing.k),
                                  Shape::kHeaderBytes + DctTile::get_value_bytes(layer.bands, Shape::kBlockN));
  const int table_bytes = layer.has_output_quantizer() ? sizeof(SharedTables) : offsetof(SharedTables, output_matrices);
  const LaunchDims grid = {
      static_cast<int64_t>(layer.bands.get_tile_count()) * ceil_div(layer.matmul.n, Shape::kBlockN),
      Shape::kThreadCount, params.tables_offset + table_bytes};
  if (layer.bands.band_count > Shape::kBlockM || grid.shared_bytes > kMaxSharedBytes) return std::nullopt;
  return gpu::launch_kernel(compute_band_gemm<Shape>, grid, context, params);
}

}  // namespace

cudaError_t launch_band_gemm(const BandGemmParams& layer, const LaunchContext& context) {
  const BandParams& bands = layer.bands;
  const MatmulParams& matmul = layer.matmul;
  const KernelParams params = {layer, {bands.get_tile_count() * bands.band_count, pad_channel_count(matmul.channels)}};
  const bool is_large = static_cast<int64_t>(bands.get_tile_count()) * matmul.n > 64 * context.sm_count;
  const int tactic = context.tactic ? context.tactic : bands.band_count <= 64 ? 1 : is_large ? 3 : 2;
  // The comments give kBlockM x kBlockN. A shape that does not support the layer falls back to the next.
  std::optional<cudaError_t> status;
  if (tactic == 1) status = try_launch_shape<TileShape<2, 2, 2, 1, 2, 3, 3>>(params, context);             // 64 x 64
  if (!status && tactic <= 2) status = try_launch_shape<TileShape<3, 3, 1, 2, 2, 4, 2>>(params, context);  // 144 x 32
  if (!status && tactic <= 3) status = try_launch_shape<TileShape<5, 2, 2, 1, 2, 2, 3>>(params, context);  // 160 x 64
  if (!status && tactic <= 4) status = try_launch_shape<TileShape<3, 3, 2, 1, 2, 3, 2>>(params, context);  // 144 x 64
  if (!status) status = try_launch_shape<TileShape<4, 4, 1, 1, 2, 2, 2>>(params, context);                 // 256 x 32
  return status.value_or(cudaErrorInvalidValue);
}

}  // namespace camoquant
