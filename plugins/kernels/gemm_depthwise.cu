// A quantizer, its GEMM, a 3 x 3 depthwise convolution and the next layer's optional quantizer in one kernel:
//
//   hidden = fp16(activation(dequantize(quantize(LayerNorm(x)) * weights^T) + bias))
//   output = quantize(activation(depthwise(hidden)))
//
// A thread block cluster computes a 6 x 6 or 2 x 6 tile of pixels (o), and `hidden` also for its halo (h). Each warp
// has 32 output channels. The halo is 8 pixels wide, so a lane's rows of a warp tile (warp_mma.cuh) are one pixel
// column:
//
//   lane / 4    0 1 2 3 4 5 6 7
//   row 0       h h h h h h h h      1. Each block quantizes some of the pixels, and copies the other blocks' codes.
//   row 1       h o o o o o o h      2. Each warp multiplies them by its weights; twice for kGeluGate's two halves.
//   ...         h o o o o o o h      3. A lane filters its column in registers, and gets its neighbors by shuffles.
//   row 7       h h h h h h h h      4. The cluster reduces the clip radii (cluster_scales.cuh), and writes codes.
//
//   Shared memory: | ColumnParams of each half | input scales | cluster scales | codes | gates | ring of warp 0 | ... |
//
// If the kernel does not suit a layer, launch_quantize_gemm and launch_depthwise run, with `hidden` in the workspace.
#include "cluster_scales.cuh"
#include "gemm_depthwise.h"
#include "quantizing_epilogue.cuh"
#include "resident_rows.cuh"

namespace camoquant {
namespace {

constexpr int kStageCount = 3, kMaxWarpCount = kMaxGemmDepthwiseChannelCount / (kMaxClusterSize * kWarpTileN);
constexpr int kHaloWidth = kDepthwiseTileSize + 2;
constexpr int kFlatTileHeight = 2;
using Ring = WeightRing<kStageCount>;
using HalfVector = PackedWords<__half, kVectorSize>;
static_assert(kHaloWidth * kFastPathGroupLanes == kWarpSize);

struct KernelParams {
  GemmDepthwiseParams layer;
  GroupQuantizer output_quantizer;
  ThreadLayout layout;  // Of the input quantizer.
  int padded_k, tile_height, tile_count_y, tile_count_x, tile_count_n, branch_count, warp_count, cluster_size;
  int rows_per_block;  // The input rows that one block quantizes.

  constexpr int get_block_m() const { return (tile_height + 2) * kHaloWidth; }
  constexpr int get_columns_offset(int branch_index) const {
    return branch_index * warp_count * kWarpTileN * ColumnParams::kBytesPerColumn;
  }
  constexpr int get_input_scales_offset() const { return get_columns_offset(branch_count); }
  constexpr int get_output_scales_offset() const { return get_input_scales_offset() + get_block_m() * sizeof(float); }
  constexpr int get_codes_offset() const {
    return get_output_scales_offset() + (2 + warp_count) * tile_height * kHaloWidth * sizeof(float);
  }
  constexpr int get_gates_offset() const { return get_codes_offset() + get_block_m() * get_code_pitch(padded_k); }
  constexpr int get_ring_offset(int warp) const {
    return get_gates_offset() + (branch_count - 1) * tile_height * warp_count * kWarpSize * sizeof(FloatVector) +
           warp * Ring::get_byte_count(layer.matmul.bits);
  }
};

// The position of a cluster's tile. Coordinates are relative to the top left pixel of its halo.
class PixelTile {
 public:
  __device__ __forceinline__ explicit PixelTile(const KernelParams& params) : shape_(params.layer.tokens.shape) {
    const unsigned tile_index = blockIdx.x / params.cluster_size, tile_row = tile_index / params.tile_count_x;
    image_index_ = tile_row / params.tile_count_y;
    top_ = static_cast<int>(tile_row - image_index_ * params.tile_count_y) * params.tile_height - 1;
    left_ = static_cast<int>(tile_index - tile_row * params.tile_count_x) * kDepthwiseTileSize - 1;
  }

  __device__ __forceinline__ bool is_in_bounds(int y, int x) const {
    return top_ + y >= 0 && top_ + y < shape_.height && left_ + x >= 0 && left_ + x < shape_.width;
  }

  // Returns the index of the nearest pixel of the feature map.
  __device__ __forceinline__ int get_token_index(int y, int x) const {
    return (image_index_ * shape_.height + min(max(top_ + y, 0), shape_.height - 1)) * shape_.width +
           min(max(left_ + x, 0), shape_.width - 1);
  }

 private:
  const FeatureMapShape& shape_;
  int image_index_, top_, left_;
};

// Copies the other blocks' slices of the shared array `data`, of which each block has written `slice_bytes`.
__device__ __forceinline__ void gather_cluster_slices(void* data, int byte_count, int slice_bytes, int own_rank) {
  using Chunk = AlignedArray<uint32_t, kCopyBytes / 4>;
#pragma unroll 1
  for (int offset = threadIdx.x * kCopyBytes; offset < slice_bytes; offset += blockDim.x * kCopyBytes) {
    const auto for_each_remote_chunk = [&](auto callback) {
#pragma unroll
      for (int rank = 0; rank < kMaxClusterSize; ++rank)
        if (rank != own_rank && rank * slice_bytes + offset < byte_count)
          callback(rank, reinterpret_cast<Chunk*>(static_cast<int8_t*>(data) + rank * slice_bytes + offset));
    };
    // All loads precede the stores, to overlap their latencies.
    Chunk chunks[kMaxClusterSize] = {};
    for_each_remote_chunk([&](int rank, Chunk* chunk) { chunks[rank] = *gpu::map_to_cluster_rank(chunk, rank); });
    for_each_remote_chunk([&](int rank, Chunk* chunk) { *chunk = chunks[rank]; });
  }
}

// Fills `rows` with the quantized pixels of the tile and its halo. All threads of the cluster must call it.
template <QuantScheme kScheme>
__device__ __forceinline__ void quantize_pixels(const KernelParams& params, const ResidentRows& rows, int rank) {
  const PixelTile tile(params);
  const int row_start = min(rank * params.rows_per_block, rows.row_count), pitch = get_code_pitch(rows.padded_k);
  const ResidentRows own_rows = {rows.get_row(row_start), rows.row_scale + row_start,
                                 min(params.rows_per_block, rows.row_count - row_start), rows.padded_k};
  own_rows.quantize_rows<kScheme, true>(params.layer.input_quantizer, params.layout, [&](auto& token, unsigned row) {
    token.load_normalized_token(params.layer.tokens,
                                tile.get_token_index((row_start + row) / kHaloWidth, row % kHaloWidth));
  });
  gpu::synchronize_cluster();
  gather_cluster_slices(rows.codes, rows.row_count * pitch, params.rows_per_block * pitch, rank);
  gather_cluster_slices(rows.row_scale, rows.row_count * sizeof(float), params.rows_per_block * sizeof(float), rank);
}

// Filters this lane's pixel column of `hidden`, for the 8 channels from `channel_index`. The results in the halo's two
// columns are meaningless. All lanes of the warp must call it.
template <int kTileHeight>
__device__ __forceinline__ void filter_column(const DepthwiseParams& layer, int channel_index,
                                              const HalfVector (&hidden)[kTileHeight + 2],
                                              FloatVector (&results)[kTileHeight]) {
#pragma unroll
  for (int word_index = 0; word_index < kVectorSize / 2; ++word_index) {
    AlignedArray<float, 2> taps[kFilterTableRows];
#pragma unroll
    for (int row = 0; row < kFilterTableRows; ++row)
      taps[row] = load_floats<2>(layer.filter_table + row * layer.input.channels + channel_index + 2 * word_index);
#pragma unroll
    for (int index = 0; index < 2 * kTileHeight; ++index)
      results[index / 2][2 * word_index + index % 2] = taps[kFilterTableRows - 1][index % 2];
#pragma unroll
    for (int index = 0; index < 3 * (kTileHeight + 2); ++index) {
      const int y = index / 3, tap_x = index % 3;
      const int source_lane = (get_lane_index() + kWarpSize + (tap_x - 1) * kFastPathGroupLanes) % kWarpSize;
      float word = bit_cast<float>(hidden[y][word_index]);
      if (tap_x != 1) word = __shfl_sync(kFullWarpMask, word, source_lane);
      const auto values = convert_to_floats<__half>(bit_cast<PackedWords<__half, 2>>(word));
#pragma unroll
      for (int tap_y = 0; tap_y < 3; ++tap_y) {
        if (y < tap_y || y - tap_y >= kTileHeight) continue;
#pragma unroll
        for (int i = 0; i < 2; ++i) results[y - tap_y][2 * word_index + i] += values[i] * taps[3 * tap_y + tap_x][i];
      }
    }
  }
}

// Computes the GEMM, the filter and its activation for the warp's 32 output channels from `n_start`.
template <int kTileHeight>
__device__ __forceinline__ void compute_warp_tile(const KernelParams& params, const ResidentRows& rows, Ring& ring,
                                                  int n_start, FloatVector (&results)[kTileHeight]) {
  const GemmDepthwiseParams& layer = params.layer;
  int8_t* shared_memory = gpu::get_shared_memory();
  FloatVector* gates = reinterpret_cast<FloatVector*>(shared_memory + params.get_gates_offset()) + threadIdx.x;
#pragma unroll 1
  for (int branch_index = 0;; ++branch_index) {
    const ColumnParams columns(layer.matmul, shared_memory + params.get_columns_offset(branch_index),
                               params.warp_count * kWarpTileN);
    WarpMma<kTileHeight / 2 + 1> warp_mma(columns, get_warp_index() * kWarpTileN);
    ring.accumulate_next_tile(warp_mma, rows.codes);
    FloatVector values[kTileHeight + 2];
    warp_mma.dequantize_rows(values, rows.row_scale, columns.load_bias(warp_mma.get_lane_column()));
    apply_activation(values, layer.matmul.activation);
    const PixelTile tile(params);
    HalfVector hidden[kTileHeight + 2] = {};
#pragma unroll
    for (int y = 0; y < kTileHeight + 2; ++y)
      if (tile.is_in_bounds(y, get_lane_index() / kFastPathGroupLanes))
        store_floats(reinterpret_cast<__half*>(&hidden[y]), values[y]);
    const int channel_index = branch_index * params.tile_count_n * kWarpTileN + n_start +
                              get_lane_index() % kFastPathGroupLanes * kVectorSize;
    filter_column(layer.depthwise, channel_index, hidden, results);
    if (branch_index == 1) break;
    apply_activation(results, layer.depthwise.activation);
    if (params.branch_count == 1) return;
#pragma unroll
    for (int y = 0; y < kTileHeight; ++y) gates[y * blockDim.x] = results[y];
  }
#pragma unroll
  for (int y = 0; y < kTileHeight; ++y) {
    const FloatVector gate = gates[y * blockDim.x];
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) results[y][i] *= gate[i];
  }
}

// Stores or quantizes the `results` of compute_warp_tile. All threads of the cluster must call it.
template <QuantScheme kScheme, int kTileHeight>
__device__ __forceinline__ void store_results(const KernelParams& params, int n_start, bool has_tile,
                                              FloatVector (&results)[kTileHeight]) {
  constexpr int kRowCount = kTileHeight * kHaloWidth;
  const GemmDepthwiseParams& layer = params.layer;
  const int x = get_lane_index() / kFastPathGroupLanes, lane_in_group = get_lane_index() % kFastPathGroupLanes;
  const int channel_index = n_start + lane_in_group * kVectorSize, channel_count = params.tile_count_n * kWarpTileN;
  const PixelTile tile(params);
  const auto is_output = [&](int y) {
    return has_tile && x >= 1 && x <= kDepthwiseTileSize && tile.is_in_bounds(y + 1, x);
  };
  if (layer.output) {
#pragma unroll
    for (int y = 0; y < kTileHeight; ++y)
      if (is_output(y))
        store_floats(gpu::offset_pointer(static_cast<__half*>(layer.output) + channel_index,
                                         tile.get_token_index(y + 1, x), channel_count * sizeof(__half)),
                     results[y]);
    return gpu::synchronize_cluster();  // A block must not exit while another reads its shared memory.
  }
  float* row_scale = reinterpret_cast<float*>(gpu::get_shared_memory() + params.get_output_scales_offset());
  float radii[kTileHeight] = {};
#pragma unroll
  for (int y = 0; y < kTileHeight; ++y) {
    if (has_tile) radii[y] = params.output_quantizer.transform_group<kScheme>(results[y], n_start);
    if (lane_in_group == 0) row_scale[(2 + get_warp_index()) * kRowCount + y * kHaloWidth + x] = radii[y];
  }
  compute_cluster_scales<kScheme>(layer.output_quantizer, row_scale, kRowCount, params.warp_count, params.cluster_size);
  if (!has_tile) return;
#pragma unroll
  for (int y = 0; y < kTileHeight; ++y) {
    const float scale = row_scale[y * kHaloWidth + x];
    const GroupCodes codes = params.output_quantizer.compute_codes<kScheme>(results[y], radii[y], scale);
    const int row = tile.get_token_index(y + 1, x);
    params.output_quantizer.store_codes(layer.codes, row, n_start, codes, is_output(y));
    if (is_output(y) && channel_index == 0) layer.codes.row_scale[row] = scale;
  }
}

// With DCRP's code, two blocks per SM would spill registers.
template <int kTileHeight, QuantScheme kScheme>
__global__ void __launch_bounds__(kMaxWarpCount* kWarpSize, kScheme == QuantScheme::kBalanced ? 2 : 1)
    compute_gemm_depthwise(const __grid_constant__ KernelParams params) {
  const GemmDepthwiseParams& layer = params.layer;
  const MatmulParams& matmul = layer.matmul;
  const int rank = blockIdx.x % params.cluster_size, warp = gpu::make_warp_uniform(get_warp_index());
  const int tile_n = rank * params.warp_count + warp;
  const bool has_tile = tile_n < params.tile_count_n;
  int8_t* shared_memory = gpu::get_shared_memory();
  const ResidentRows rows = {shared_memory + params.get_codes_offset(),
                             reinterpret_cast<float*>(shared_memory + params.get_input_scales_offset()),
                             (kTileHeight + 2) * kHaloWidth, params.padded_k};
  Ring ring(matmul, params.padded_k, shared_memory + params.get_ring_offset(warp),
            {tile_n, has_tile ? params.branch_count * params.tile_count_n : 0, params.tile_count_n});
  prefetch_weights(matmul, params.padded_k), prefetch_norm_table(layer.tokens);
  prefetch_table(layer.depthwise.filter_table, kFilterTableRows * matmul.n * sizeof(float));
  prefetch_quantizer_tables(layer.input_quantizer), prefetch_quantizer_tables(layer.output_quantizer);
  gpu::wait_for_inputs();

#pragma unroll 1
  for (int branch_index = 0; branch_index < params.branch_count; ++branch_index)
    ColumnParams(matmul, shared_memory + params.get_columns_offset(branch_index), params.warp_count * kWarpTileN)
        .load_columns_async((branch_index * params.tile_count_n + rank * params.warp_count) * kWarpTileN);
  ring.load_first_stages_async();
  quantize_pixels<kScheme>(params, rows, rank);
  gpu::wait_for_copies<kStageCount - 2>();
  __syncthreads();

  FloatVector results[kTileHeight] = {};
  if (has_tile) compute_warp_tile(params, rows, ring, tile_n * kWarpTileN, results);
  store_results<kScheme>(params, tile_n * kWarpTileN, has_tile, results);
}

auto select_kernel(int tile_height, QuantScheme scheme) {
  const auto select_tile = [&](auto scheme_constant) {
    return tile_height == kFlatTileHeight ? compute_gemm_depthwise<kFlatTileHeight, scheme_constant()>
                                          : compute_gemm_depthwise<kDepthwiseTileSize, scheme_constant()>;
  };
  return scheme == QuantScheme::kBalanced
             ? select_tile(std::integral_constant<QuantScheme, QuantScheme::kBalanced>())
             : select_tile(std::integral_constant<QuantScheme, QuantScheme::kTokenGroups>());
}

struct Tactic {
  int tile_height, target_warp_count;
};

Tactic decode_tactic(int tactic_index) {
  return {tactic_index / 2 ? kDepthwiseTileSize : kFlatTileHeight,
          tactic_index % 2 ? kMaxWarpCount : kMaxWarpCount / 2};
}

// A square tile multiplies 1.8 rows per output pixel and a flat one 2.7, so flat tiles are only for grids that would
// leave some of an SM's four schedulers without a warp. Returns nullopt if two kernels are faster: in a grid that
// saturates the GPU, pixels outside the feature map cost as much as the others.
std::optional<Tactic> select_default_tactic(const FeatureMapShape& shape, int tile_count_n, int sm_count) {
  const int64_t tile_count = static_cast<int64_t>(shape.batch_size) * ceil_div(shape.height, kDepthwiseTileSize) *
                             ceil_div(shape.width, kDepthwiseTileSize);
  const int64_t warp_count = tile_count * tile_count_n;
  if (warp_count <= kSaturatingWarpsPerSm * sm_count)
    return Tactic{warp_count < 4 * sm_count ? kFlatTileHeight : kDepthwiseTileSize, kMaxWarpCount / 2};
  if (100 * tile_count * kDepthwiseTileSize * kDepthwiseTileSize >
      (100 + kMaxTilePaddingPercent) * shape.get_token_count())
    return std::nullopt;
  return Tactic{kDepthwiseTileSize, kMaxWarpCount};
}

// Returns nullopt, and launches nothing, if the kernel does not support `layer` or would be slow for it.
std::optional<cudaError_t> try_launch_single_kernel(const GemmDepthwiseParams& layer, const LaunchContext& context) {
  const FeatureMapShape& shape = layer.tokens.shape;
  const QuantScheme scheme = layer.input_quantizer.scheme;
  const int channel_count = layer.depthwise.get_output_channel_count(), tile_count_n = channel_count / kWarpTileN;
  const int max_cluster_size = gpu::get_max_cluster_size(select_kernel(kFlatTileHeight, scheme));
  const int min_warp_count = ceil_div(tile_count_n, max_cluster_size);
  if (channel_count % kWarpTileN || min_warp_count > kMaxWarpCount || context.tactic > kPixelTileTacticCount ||
      (!layer.output && !is_fast_path_eligible(layer.output_quantizer, DataType::kFloat16)))
    return std::nullopt;
  const std::optional<Tactic> tactic =
      context.tactic ? decode_tactic(context.tactic - 1) : select_default_tactic(shape, tile_count_n, context.sm_count);
  if (!tactic) return std::nullopt;
  const int cluster_size = ceil_div(tile_count_n, std::max(tactic->target_warp_count, min_warp_count));
  // compute_cluster_scales needs one thread per row.
  const int warp_count =
      std::max(ceil_div(tile_count_n, cluster_size), ceil_div(kDepthwiseTileSize * kHaloWidth, kWarpSize));
  // A flat tile needs less shared memory.
  for (const int tile_height : {tactic->tile_height, kFlatTileHeight}) {
    const int rows_per_block = ceil_div(tile_height + 2, cluster_size) * kHaloWidth;
    const ThreadLayout layout =
        select_resident_layout(layer.tokens, layer.input_quantizer, rows_per_block, warp_count * kWarpSize);
    if (!layout.fast_path_vector_count) continue;
    const KernelParams params = {layer,
                                 {layer.output_quantizer},
                                 layout,
                                 round_up(layer.matmul.channels, kWeightTileK),
                                 tile_height,
                                 ceil_div(shape.height, tile_height),
                                 ceil_div(shape.width, kDepthwiseTileSize),
                                 tile_count_n,
                                 layer.matmul.n / channel_count,
                                 warp_count,
                                 cluster_size,
                                 rows_per_block};
    const LaunchDims grid = {
        static_cast<int64_t>(shape.batch_size) * params.tile_count_y * params.tile_count_x * cluster_size,
        warp_count * kWarpSize, params.get_ring_offset(warp_count), cluster_size};
    if (grid.is_valid()) return gpu::launch_kernel(select_kernel(tile_height, scheme), grid, context, params);
  }
  return std::nullopt;
}

}  // namespace

cudaError_t launch_gemm_depthwise(const GemmDepthwiseParams& layer, const LaunchContext& context) {
  if (const auto status = try_launch_single_kernel(layer, context)) return *status;
  MatmulParams matmul = layer.matmul;
  DepthwiseParams depthwise = layer.depthwise;
  depthwise.input.data = matmul.output = context.workspace;
  const int tactic = std::max(context.tactic - kPixelTileTacticCount, 0);
  LaunchContext kernel_context = context;
  kernel_context.tactic = tactic <= kQuantizeGemmTacticCount ? tactic : 0;
  if (const cudaError_t status = launch_quantize_gemm(layer.tokens, layer.input_quantizer, matmul, kernel_context))
    return status;
  kernel_context.tactic = std::max(tactic - kQuantizeGemmTacticCount, 0);
  kernel_context.allow_overlap = should_overlap(depthwise.input.shape.get_token_count() * matmul.n, context.sm_count);
  return launch_depthwise(depthwise, layer.output ? nullptr : &layer.output_quantizer, layer.codes, layer.output,
                          kernel_context);
}

}  // namespace camoquant
