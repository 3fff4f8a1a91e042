// Cosine attention over the 16 channels of each head. With Q, K and V as [tokens, 16], and Q and K masked:
//
//   weights[i, j] = softmax over j of temperature * dot(Q[:, i], K[:, j]) / (|Q[:, i]| * |K[:, j]|)
//   output[token, i] = sum over j of weights[i, j] * V[token, j]
//
// Each kernel has one block of 8 warps per (sequence, split, head). The splits take 256 tokens in rotation:
//
//   tokens   | split 0 | split 1 | ... | split 0 | ...
//            | warp 0: 2 x 16 tokens | warp 1 | ... | warp 7 |      within a split's 256 tokens
//
//   compute_gram_matrices       Q^T * K and the squared norms on FP16 mma; one GramSums per split to the workspace
//   apply_channel_weights       thread 16 * i + j sums the splits and computes weights[i, j]; then V * weights^T on mma
//   compute_channel_attention   both in one launch: a head's splits are a cluster, whose sums stay in shared memory
#include <algorithm>

#include "vector.cuh"

namespace camoquant {
namespace {

constexpr int kHeadSize = kChannelHeadSize;  // One mma tile.
constexpr int kThreadCount = kHeadSize * kHeadSize, kWarpCount = kThreadCount / kWarpSize;
constexpr int kTilesPerWarp = 2;  // Tiles of 16 tokens that a warp loads per iteration.
constexpr int kTokensPerIteration = kWarpCount * kTilesPerWarp * kMmaM;
constexpr int kMaxSplitCount = 36;

struct GramSums {
  float dot_products[kHeadSize * kHeadSize];  // [query channel][key channel]
  float squared_norms[2 * kHeadSize];         // The query channels, then the key channels.
};

struct KernelParams {
  AttentionParams attention;
  const __half* mask;
  const float* temperature;
  GramSums* partial_sums;
  int split_count;
};

// The head varies fastest, so that blocks that read the same cache lines run concurrently. Only the splits of a
// cluster vary faster. `cluster_size` is 1 or the split count.
struct BlockCoordinates {
  int head_index, split_index, token_count;
  int64_t sequence_index;

  __device__ __forceinline__ BlockCoordinates(const KernelParams& params, unsigned block_index, unsigned cluster_size)
      : token_count(params.attention.query.token_count) {
    const unsigned cluster_index = block_index / cluster_size;
    const unsigned sequence_split =
        cluster_index / params.attention.head_count * cluster_size + block_index % cluster_size;
    head_index = cluster_index % params.attention.head_count, split_index = sequence_split % params.split_count,
    sequence_index = sequence_split / params.split_count;
  }

  __device__ __forceinline__ const __half* get_token_data(const HeadView& view, int token_index) const {
    return static_cast<const __half*>(view.data) + (sequence_index * token_count + token_index) * view.pitch +
           head_index * kHeadSize;
  }

  __device__ __forceinline__ GramSums* get_head_sums(const KernelParams& params) const {
    return params.partial_sums + (sequence_index * params.attention.head_count + head_index) * params.split_count;
  }
};

__device__ __forceinline__ void compute_gram_sums(const KernelParams& params, const BlockCoordinates& coordinates,
                                                  GramSums& result) {
  constexpr int kPitch = 2 * kHeadSize + kVectorSize;
  __shared__ AlignedArray<__half, kMmaM * kPitch> tiles[kWarpCount];  // A row holds one token's query and key.
  __shared__ GramSums warp_sums[kWarpCount];
  const int lane = get_lane_index();
  __half* tile = tiles[get_warp_index()].values;
  float dot_products[2][4] = {}, squared_norms[2][2][4] = {};

#pragma unroll 1
  for (int token_start = coordinates.split_index * kTokensPerIteration + get_warp_index() * kTilesPerWarp * kMmaM;
       token_start < coordinates.token_count; token_start += params.split_count * kTokensPerIteration) {
    PackedWords<__half, kVectorSize> words[kTilesPerWarp][2] = {};
    float mask_values[kTilesPerWarp];
#pragma unroll
    for (int tile_index = 0; tile_index < kTilesPerWarp; ++tile_index) {
      const int token_index = token_start + tile_index * kMmaM + lane / 2;
      mask_values[tile_index] =
          params.mask && token_index < coordinates.token_count
              ? static_cast<float>(params.mask[coordinates.sequence_index * coordinates.token_count + token_index])
              : 1.f;
      if (token_index >= coordinates.token_count) continue;
      words[tile_index][0] = load_words<kVectorSize>(coordinates.get_token_data(params.attention.query, token_index) +
                                                     lane % 2 * kVectorSize);
      words[tile_index][1] = load_words<kVectorSize>(coordinates.get_token_data(params.attention.key, token_index) +
                                                     lane % 2 * kVectorSize);
    }
#pragma unroll
    for (int tile_index = 0; tile_index < kTilesPerWarp; ++tile_index) {
      uint32_t fragments[2][4];  // Query and key, transposed to [channels, tokens].
      __syncwarp();
#pragma unroll
      for (int operand_index = 0; operand_index < 2; ++operand_index) {
        FloatVector vector = convert_to_floats<__half>(words[tile_index][operand_index]);
#pragma unroll
        for (float& value : vector.values) value *= mask_values[tile_index];
        store_floats(tile + lane / 2 * kPitch + operand_index * kHeadSize + lane % 2 * kVectorSize, vector);
      }
      __syncwarp();
#pragma unroll
      for (int operand_index = 0; operand_index < 2; ++operand_index)
        gpu::load_matrices_transposed(fragments[operand_index], tile + (lane / 16 * 8 + lane % 8) * kPitch +
                                                                    operand_index * kHeadSize + lane / 8 % 2 * 8);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        gpu::run_mma_f16(dot_products[n], fragments[0], {fragments[1][n], fragments[1][n + 2]});
#pragma unroll
        for (int operand_index = 0; operand_index < 2; ++operand_index)
          gpu::run_mma_f16(squared_norms[operand_index][n], fragments[operand_index],
                           {fragments[operand_index][n], fragments[operand_index][n + 2]});
      }
    }
  }

#pragma unroll
  for (int index = 0; index < 8; ++index) {
    const int n = index / 4, register_index = index % 4, i = register_index / 2 * 8 + lane / 4,
              j = n * 8 + lane % 4 * 2 + register_index % 2;
    warp_sums[get_warp_index()].dot_products[i * kHeadSize + j] = dot_products[n][register_index];
    if (i == j)
      warp_sums[get_warp_index()].squared_norms[i] = squared_norms[0][n][register_index],
      warp_sums[get_warp_index()].squared_norms[kHeadSize + i] = squared_norms[1][n][register_index];
  }
  __syncthreads();
  float dot_product = 0.f, squared_norm = 0.f;
#pragma unroll
  for (const GramSums& sums : warp_sums)
    dot_product += sums.dot_products[threadIdx.x], squared_norm += sums.squared_norms[lane];
  result.dot_products[threadIdx.x] = dot_product;
  if (get_warp_index() == 0) result.squared_norms[lane] = squared_norm;
}

// `get_split_sums(split_index)` returns the GramSums of a split of the block's head.
template <class GetSplitSums>
__device__ __forceinline__ void apply_gram_sums(const KernelParams& params, const BlockCoordinates& coordinates,
                                                GetSplitSums get_split_sums) {
  __shared__ AlignedArray<__half, kHeadSize * kHeadSize> weights;
  const int lane = get_lane_index(), quad_index = lane / 4, lane_in_quad = lane % 4;
  float dot_product = 0.f, squared_norm = 0.f;
  const float temperature = params.temperature[coordinates.head_index];
#pragma unroll 12
  for (int split_index = 0; split_index < params.split_count; ++split_index)
    dot_product += get_split_sums(split_index).dot_products[threadIdx.x],
        squared_norm += get_split_sums(split_index).squared_norms[lane];
  const float norm = gpu::compute_max_with_nan(sqrtf(squared_norm), kMinL2Norm);
  const float query_norm = __shfl_sync(kFullWarpMask, norm, threadIdx.x / kHeadSize),
              key_norm = __shfl_sync(kFullWarpMask, norm, kHeadSize + lane % kHeadSize);
  const float score = dot_product / query_norm / key_norm * temperature,
              weight = expf(score - reduce_max_in_warp(score, kHeadSize));
  weights[threadIdx.x] = weight / reduce_sum_in_warp(weight, kHeadSize);
  __syncthreads();

  // The k and n indices are permuted so that each lane loads and stores four consecutive channels.
  PackedWords<__half, 4> weight_fragments[2];
#pragma unroll
  for (int n = 0; n < 2; ++n)
    weight_fragments[n] =
        load_words<4>(weights.values + (quad_index / 2 * 4 + 2 * n + quad_index % 2) * kHeadSize + 4 * lane_in_quad);
  const HeadView output = {params.attention.output, coordinates.token_count, params.attention.head_count * kHeadSize};
#pragma unroll 1
  for (int token_start = coordinates.split_index * kTokensPerIteration + get_warp_index() * kTilesPerWarp * kMmaM;
       token_start < coordinates.token_count; token_start += params.split_count * kTokensPerIteration) {
    PackedWords<__half, 4> values[2 * kTilesPerWarp];
#pragma unroll
    for (int row_group = 0; row_group < 2 * kTilesPerWarp; ++row_group)
      values[row_group] =
          load_words<4>(coordinates.get_token_data(params.attention.value, min(token_start + row_group * 8 + quad_index,
                                                                               coordinates.token_count - 1)) +
                        4 * lane_in_quad);
#pragma unroll
    for (int row_group = 0; row_group < 2 * kTilesPerWarp; row_group += 2) {
      float accumulators[2][4] = {};
#pragma unroll
      for (int n = 0; n < 2; ++n)
        gpu::run_mma_f16(
            accumulators[n],
            {values[row_group][0], values[row_group + 1][0], values[row_group][1], values[row_group + 1][1]},
            weight_fragments[n].values);
#pragma unroll
      for (int row_half = 0; row_half < 2; ++row_half) {
        const int token_index = token_start + (row_group + row_half) * 8 + quad_index, register_index = 2 * row_half;
        if (token_index < coordinates.token_count)
          store_floats(const_cast<__half*>(coordinates.get_token_data(output, token_index)) + 4 * lane_in_quad,
                       AlignedArray<float, 4>{accumulators[0][register_index], accumulators[0][register_index + 1],
                                              accumulators[1][register_index], accumulators[1][register_index + 1]});
      }
    }
  }
}

__global__ void __launch_bounds__(kThreadCount, 3) compute_gram_matrices(const __grid_constant__ KernelParams params) {
  const BlockCoordinates coordinates(params, blockIdx.x, 1);
  gpu::wait_for_inputs();
  compute_gram_sums(params, coordinates, coordinates.get_head_sums(params)[coordinates.split_index]);
}

__global__ void __launch_bounds__(kThreadCount, 4) apply_channel_weights(const __grid_constant__ KernelParams params) {
  const BlockCoordinates coordinates(params, get_reversed_block_index(), 1);
  const GramSums* head_sums = coordinates.get_head_sums(params);
  prefetch_table(params.temperature, params.attention.head_count * sizeof(float));
  gpu::wait_for_inputs();
  apply_gram_sums(params, coordinates, [&](int split_index) -> const GramSums& { return head_sums[split_index]; });
}

__global__ void __launch_bounds__(kThreadCount, 3)
    compute_channel_attention(const __grid_constant__ KernelParams params) {
  const BlockCoordinates coordinates(params, blockIdx.x, params.split_count);
  GramSums* sums = reinterpret_cast<GramSums*>(gpu::get_shared_memory());
  prefetch_table(params.temperature, params.attention.head_count * sizeof(float));
  gpu::wait_for_inputs();
  compute_gram_sums(params, coordinates, *sums);
  gpu::synchronize_cluster();
  apply_gram_sums(params, coordinates,
                  [&](int split_index) -> const GramSums& { return *gpu::map_to_cluster_rank(sums, split_index); });
  gpu::synchronize_cluster();  // A block must not exit while another reads its shared memory.
}

}  // namespace

size_t get_channel_attention_workspace_size(int64_t sequence_count, int head_count) {
  return sequence_count * head_count * kMaxSplitCount * sizeof(GramSums);
}

cudaError_t launch_channel_attention(const AttentionParams& attention, const void* mask, const float* temperature,
                                     const LaunchContext& context) {
  // Engines store the tactic, so new tactics must be appended.
  constexpr int kSplitCounts[kChannelAttentionTacticCount] = {4, 9, 18, kMaxSplitCount, 4, kMaxClusterSize};
  constexpr int kFirstClusterTacticIndex = 4;  // These tactics use one kernel if the device has clusters.
  const int token_count = attention.query.token_count;
  const int max_cluster_size = gpu::get_max_cluster_size(compute_channel_attention);
  const int64_t total_head_count = static_cast<int64_t>(attention.sequence_count) * attention.head_count;
  const bool prefers_cluster = max_cluster_size > 1 && token_count <= kMaxClusterAttentionTokenCount;
  const int default_tactic_index =
      total_head_count * 2 > context.sm_count ? (prefers_cluster ? 4 : 0) : (prefers_cluster ? 5 : 2);
  const int tactic_index = context.tactic ? context.tactic - 1 : default_tactic_index;
  const KernelParams params = {attention, static_cast<const __half*>(mask), temperature,
                               static_cast<GramSums*>(context.workspace),
                               std::min(kSplitCounts[tactic_index], ceil_div(token_count, kTokensPerIteration))};
  const LaunchDims grid = {total_head_count * params.split_count, kThreadCount};
  if (tactic_index >= kFirstClusterTacticIndex && params.split_count <= max_cluster_size)
    return gpu::launch_kernel(compute_channel_attention,
                              {grid.block_count, kThreadCount, sizeof(GramSums), params.split_count}, context, params);
  const cudaError_t status = gpu::launch_kernel(compute_gram_matrices, grid, context, params);
  return status != cudaSuccess ? status : gpu::launch_kernel(apply_channel_weights, grid, context, params);
}

}  // namespace camoquant
