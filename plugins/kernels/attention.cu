// Attention over tokens on FP16 tensor cores, with an online softmax:
//
//   output = softmax(scale * rotate(Q) * rotate(K)^T + addends) * V      for each sequence and head
//
// Heads are read in place from the projections' outputs and written as complete tokens, so no transpose is needed. A
// block processes `queries_per_block` queries of one head:
//
//                         <--- up to 144 keys in shared memory --->
//                        +------------+------------+------------+
//   warp 0: 16 queries   |  48 keys   |  48 keys   |  48 keys   |  ...    one softmax update per iteration
//   warp 1: 16 queries   |            |            |            |
//   ...                  +------------+------------+------------+
//
// A lane holds query rows lane / 4 and lane / 4 + 8, and of every 8 keys the two from 2 * (lane % 4). The score
// accumulators become the A fragments of the multiplication by V without leaving the registers.
//
// In shared memory, a head is padded with zeros to kHeadSize, a multiple of 32, and is rotated in place. Above 64
// channels, shared memory holds 96 keys.
#include <algorithm>

#include "attention_scores.h"
#include "vector.cuh"

namespace camoquant {
namespace {

constexpr int kKeysPerIteration = 48, kHeadAlignment = 32;

struct KernelParams {
  AttentionParams attention;
  ScoreParams scores;
  int blocks_per_head, shared_key_count, queries_per_block;
};

// Addends and large heads need more registers.
constexpr int get_max_warp_count(int head_size, bool has_addends) { return has_addends || head_size > 64 ? 8 : 12; }
constexpr int get_max_shared_key_count(int head_size) { return (head_size > 64 ? 2 : 3) * kKeysPerIteration; }
constexpr int get_lanes_per_token(int head_size) { return (head_size > 64 ? 128 : head_size) / kVectorSize; }
constexpr int get_shared_pitch(int head_size) { return head_size + kVectorSize; }

// Starts copying `token_count` tokens of one head to shared memory. Tokens past the end of the sequence are zero.
template <int kHeadSize>
__device__ __forceinline__ void copy_tokens(__half* destination, const HeadView& source, int sequence_index,
                                            int head_index, int head_size, int token_start, int token_count) {
  constexpr int kLanesPerToken = get_lanes_per_token(kHeadSize);
  const int column = threadIdx.x % kLanesPerToken * kVectorSize;
  if (column >= kHeadSize) return;
  const __half* tokens = static_cast<const __half*>(source.data) +
                         (static_cast<int64_t>(sequence_index) * source.token_count + token_start) * source.pitch +
                         head_index * head_size + column;
  for (int token_index = threadIdx.x / kLanesPerToken; token_index < token_count;
       token_index += blockDim.x / kLanesPerToken)
    gpu::copy_async(destination + token_index * get_shared_pitch(kHeadSize) + column,
                    tokens + token_index * source.pitch,
                    column < head_size && token_start + token_index < source.token_count);
}

// Applies the rotary positions from `token_start` on to `tokens` in shared memory. A token's lanes are in one warp, and
// `token_count` is a multiple of kMmaM, so all lanes of a warp run the same iterations.
template <int kHeadSize>
__device__ __forceinline__ void rotate_tokens(__half* tokens, const KernelParams& params, int token_start,
                                              int token_count) {
  constexpr int kLanesPerToken = get_lanes_per_token(kHeadSize);
  using Words = PackedWords<__half, kVectorSize>;
  const int column = threadIdx.x % kLanesPerToken * kVectorSize, distance = params.scores.pair_distance;
  const int head_size = params.attention.head_size, sequence_length = params.attention.key.token_count;
  const int other_column = distance == 1 ? column : column + (column / distance % 2 ? -distance : distance);
  const __half* cosines = static_cast<const __half*>(params.scores.rotary_table) + column;
  const __half* sines = cosines + static_cast<int64_t>(sequence_length) * head_size;
#pragma unroll 1  // Unrolling would raise the register count above 128 for heads of 64 channels.
  for (int token_index = threadIdx.x / kLanesPerToken; token_index < token_count;
       token_index += blockDim.x / kLanesPerToken) {
    __half* token = tokens + token_index * get_shared_pitch(kHeadSize);
    const bool is_in_bounds = column < head_size && token_start + token_index < sequence_length;
    Words words = {};
    if (is_in_bounds) {
      const int64_t table_offset = static_cast<int64_t>(token_start + token_index) * head_size;
      const Words cosine = load_words<kVectorSize>(cosines + table_offset),
                  sine = load_words<kVectorSize>(sines + table_offset),
                  other = load_words<kVectorSize>(token + other_column);
      words = load_words<kVectorSize>(token + column);
#pragma unroll
      for (int i = 0; i < kVectorSize / 2; ++i) {
        const uint32_t swapped = distance == 1 ? other[i] << 16 | other[i] >> 16 : other[i];
        words[i] = bit_cast<uint32_t>(__hadd2(__hmul2(bit_cast<__half2>(words[i]), bit_cast<__half2>(cosine[i])),
                                              __hmul2(bit_cast<__half2>(swapped), bit_cast<__half2>(sine[i]))));
      }
    }
    __syncwarp();
    if (is_in_bounds) *reinterpret_cast<Words*>(token + column) = words;
  }
}

using ScoreTile = float[kKeysPerIteration / 8][4];

// Replaces each of a lane's dot products with get_logit(product, row_half, key_index). `row_half` (0 or 1) selects one
// of the lane's two rows, and `key_index` is relative to the lane's first key. From `key_count` on, the logit is -inf.
template <class GetLogit>
__device__ __forceinline__ void convert_scores(ScoreTile& scores, int key_count, GetLogit get_logit) {
#pragma unroll
  for (int row_half = 0; row_half < 2; ++row_half) {
#pragma unroll
    for (int i = 0; i < kKeysPerIteration / 4; ++i) {
      const int key_index = i / 2 * 8 + i % 2;
      float& score = scores[i / 2][2 * row_half + i % 2];
      score = key_index < key_count ? get_logit(score, row_half, key_index) : -INFINITY;
    }
  }
}

// Converts the dot products of a warp's queries from `query_start` on and the keys from `key_start` on to logits.
template <bool kHasAddends>
__device__ __forceinline__ void compute_logits(ScoreTile& scores, const KernelParams& params, int sequence_index,
                                               int head_index, int query_start, int key_start) {
  const ScoreParams& tables = params.scores;
  const int query_count = params.attention.query.token_count, key_count = params.attention.key.token_count;
  const int lane_key_start = key_start + get_lane_index() % 4 * 2, remaining_key_count = key_count - lane_key_start;
  const float scale = tables.scale * kLog2E;
  const auto get_query_index = [&](int row_half) {
    return min(query_start + row_half * 8 + get_lane_index() / 4, query_count - 1);
  };
  if constexpr (!kHasAddends) {
    convert_scores(scores, remaining_key_count, [&](float score, int, int) { return score * scale; });
  } else if (tables.bias) {
    const auto get_row = [&](const void* table, int matrix_index, int row_half) {
      return gpu::offset_pointer(static_cast<const __half*>(table) + lane_key_start,
                                 matrix_index * query_count + get_query_index(row_half), key_count * sizeof(__half));
    };
    const int window_index = static_cast<unsigned>(sequence_index) % tables.window_count;
    const __half *bias[] = {get_row(tables.bias, head_index, 0), get_row(tables.bias, head_index, 1)},
                 *mask[] = {get_row(tables.mask, window_index, 0), get_row(tables.mask, window_index, 1)};
    convert_scores(scores, remaining_key_count, [&](float score, int row_half, int key_index) {
      return score * scale +
             (__half2float(bias[row_half][key_index]) + __half2float(mask[row_half][key_index])) * kLog2E;
    });
  } else if (tables.addend) {
    const int64_t matrix_index =
        static_cast<int64_t>(sequence_index) * tables.addend_head_count + min(head_index, tables.addend_head_count - 1);
    const auto get_row = [&](int row_half) {
      const int row = min(get_query_index(row_half), tables.addend_query_count - 1);
      return tables.addend + (matrix_index * tables.addend_query_count + row) * key_count + lane_key_start;
    };
    const float* addends[] = {get_row(0), get_row(1)};
    convert_scores(scores, remaining_key_count, [&](float score, int row_half, int key_index) {
      return add_dynamic_addend(score * scale, addends[row_half][key_index]);
    });
  } else {
    const int64_t row_start =
        (static_cast<int64_t>(sequence_index) * params.attention.head_count + head_index) * query_count;
    const auto get_row = [&](const void* table, int length, int row_half) {
      return static_cast<const __half*>(table) + (row_start + get_query_index(row_half)) * length;
    };
    const int width = tables.key_column_count, start_row = lane_key_start / width,
              start_column = lane_key_start % width;
    const __half *row_bias[] = {get_row(tables.row_bias, tables.key_row_count, 0) + start_row,
                                get_row(tables.row_bias, tables.key_row_count, 1) + start_row},
                 *column_bias[] = {get_row(tables.column_bias, width, 0), get_row(tables.column_bias, width, 1)};
    const float inverse_width = gpu::approximate_reciprocal(width);
    convert_scores(scores, remaining_key_count, [&](float score, int row_half, int key_index) {
      const int offset = start_column + key_index, row = (offset + 0.5f) * inverse_width;  // offset / width
      return add_dynamic_addend(score * scale, __half2float(row_bias[row_half][row]) +
                                                   __half2float(column_bias[row_half][offset - row * width]));
    });
  }
}

// The online softmax state of one warp's 16 queries.
template <int kHeadSize>
class QueryTile {
  static constexpr int kPitch = get_shared_pitch(kHeadSize);

 public:
  __device__ __forceinline__ explicit QueryTile(__half* shared_rows) : shared_rows_(shared_rows) {}

  // Processes kKeysPerIteration keys. `convert_to_logits` takes the ScoreTile of their dot products.
  template <class ConvertToLogits>
  __device__ __forceinline__ void accumulate_keys(const __half* keys, const __half* values,
                                                  ConvertToLogits convert_to_logits) {
    const int lane = get_lane_index();
    ScoreTile scores = {};
#pragma unroll
    for (int k = 0; k < kHeadSize; k += 16) {
      uint32_t query[4], key[4];
      gpu::load_matrices(query, shared_rows_ + lane % 16 * kPitch + k + lane / 16 * 8);
#pragma unroll
      for (int n = 0; n < kKeysPerIteration / 8; n += 2) {
        gpu::load_matrices(key, keys + (n * 8 + lane / 16 * 8 + lane % 8) * kPitch + k + lane / 8 % 2 * 8);
        gpu::run_mma_f16(scores[n], query, {key[0], key[1]});
        gpu::run_mma_f16(scores[n + 1], query, {key[2], key[3]});
      }
    }
    convert_to_logits(scores);
#pragma unroll
    for (int row_half = 0; row_half < 2; ++row_half) {
      float max_score = max_scores_[row_half];
#pragma unroll
      for (int i = 0; i < kKeysPerIteration / 4; ++i) max_score = fmaxf(max_score, scores[i / 2][2 * row_half + i % 2]);
      max_score = reduce_max_in_warp(max_score, 4);
      const float rescale_factor = gpu::approximate_exp2(max_scores_[row_half] - max_score);
      max_scores_[row_half] = max_score, denominators_[row_half] *= rescale_factor;
#pragma unroll
      for (int i = 0; i < kHeadSize / 4; ++i) accumulators_[i / 2][2 * row_half + i % 2] *= rescale_factor;
#pragma unroll
      for (int i = 0; i < kKeysPerIteration / 4; ++i) {
        float& score = scores[i / 2][2 * row_half + i % 2];
        denominators_[row_half] += score = gpu::approximate_exp2(score - max_score);
      }
    }
#pragma unroll
    for (int k = 0; k < kKeysPerIteration / 8; k += 2) {
      uint32_t probabilities[4], value[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        probabilities[i] = pack_half2(scores[k + i / 2][i % 2 * 2], scores[k + i / 2][i % 2 * 2 + 1]);
#pragma unroll
      for (int n = 0; n < kHeadSize / 8; n += 2) {
        gpu::load_matrices_transposed(value, values + (k * 8 + lane % 16) * kPitch + n * 8 + lane / 16 * 8);
        gpu::run_mma_f16(accumulators_[n], probabilities, {value[0], value[1]});
        gpu::run_mma_f16(accumulators_[n + 1], probabilities, {value[2], value[3]});
      }
    }
  }

  // Stages the result in the queries' shared memory, so that each global store has 16 bytes. The
  // denominator is at least `min_denominator`, with which a query without keys outputs zeros.
  __device__ __forceinline__ void store_output(__half* output, int pitch, int row_count, int head_size,
                                               float min_denominator) {
    const int lane = get_lane_index();
    __syncwarp();
#pragma unroll
    for (int row_half = 0; row_half < 2; ++row_half) {
      const float inverse_denominator =
          gpu::approximate_reciprocal(fmaxf(reduce_sum_in_warp(denominators_[row_half], 4), min_denominator));
      auto* row = reinterpret_cast<uint32_t*>(shared_rows_ + (row_half * 8 + lane / 4) * kPitch) + lane % 4;
#pragma unroll
      for (int n = 0; n < kHeadSize / 8; ++n)
        row[n * 4] = pack_half2(accumulators_[n][2 * row_half] * inverse_denominator,
                                accumulators_[n][2 * row_half + 1] * inverse_denominator);
    }
    __syncwarp();
#pragma unroll
    for (int offset = 0; offset < kMmaM * kHeadSize; offset += kWarpSize * kVectorSize) {
      const int row = (offset + lane * kVectorSize) / kHeadSize, column = (offset + lane * kVectorSize) % kHeadSize;
      if (row < row_count && column < head_size)
        *reinterpret_cast<PackedWords<__half, kVectorSize>*>(output + row * pitch + column) =
            load_words<kVectorSize>(shared_rows_ + row * kPitch + column);
    }
  }

 private:
  __half* shared_rows_;
  float accumulators_[kHeadSize / 8][4] = {}, max_scores_[2] = {kInitialMaxLogit, kInitialMaxLogit},
                                  denominators_[2] = {};
};

template <int kHeadSize, bool kHasAddends>
__global__ void __launch_bounds__(get_max_warp_count(kHeadSize, kHasAddends) * kWarpSize, 1)
    compute_token_attention(const __grid_constant__ KernelParams params) {
  constexpr int kPitch = get_shared_pitch(kHeadSize), kMaxSharedKeys = get_max_shared_key_count(kHeadSize);
  const AttentionParams& attention = params.attention;
  const int head_size = attention.head_size, query_count = attention.query.token_count,
            key_count = attention.key.token_count;
  const unsigned head_index = get_reversed_block_index() % attention.head_count,
                 query_block = get_reversed_block_index() / attention.head_count,
                 sequence_index = query_block / params.blocks_per_head;
  const int query_start = query_block % params.blocks_per_head * params.queries_per_block;
  __half* keys = reinterpret_cast<__half*>(gpu::get_shared_memory());
  __half *values = keys + params.shared_key_count * kPitch, *shared_queries = values + params.shared_key_count * kPitch;
  gpu::wait_for_inputs();

  copy_tokens<kHeadSize>(shared_queries, attention.query, sequence_index, head_index, head_size, query_start,
                         params.queries_per_block);
#pragma unroll 1
  for (int row_start = 0; row_start < params.queries_per_block; row_start += blockDim.x / kWarpSize * kMmaM) {
    const int row = row_start + get_warp_index() * kMmaM, warp_query_start = query_start + row;
    QueryTile<kHeadSize> query_tile(shared_queries + row * kPitch);
#pragma unroll 1
    for (int shared_key_start = 0; shared_key_start < key_count; shared_key_start += kMaxSharedKeys) {
      if (row_start == 0) {
        if (shared_key_start > 0) __syncthreads();
        copy_tokens<kHeadSize>(keys, attention.key, sequence_index, head_index, head_size, shared_key_start,
                               params.shared_key_count);
        copy_tokens<kHeadSize>(values, attention.value, sequence_index, head_index, head_size, shared_key_start,
                               params.shared_key_count);
        gpu::commit_copies(), gpu::wait_for_copies<0>();
        __syncthreads();
        if (!kHasAddends && params.scores.rotary_table) {
          if (shared_key_start == 0)
            rotate_tokens<kHeadSize>(shared_queries, params, query_start, params.queries_per_block);
          rotate_tokens<kHeadSize>(keys, params, shared_key_start, params.shared_key_count);
          __syncthreads();
        }
      }
#pragma unroll 1
      for (int key_offset = 0; key_offset < min(kMaxSharedKeys, key_count - shared_key_start);
           key_offset += kKeysPerIteration) {
        query_tile.accumulate_keys(keys + key_offset * kPitch, values + key_offset * kPitch, [&](ScoreTile& scores) {
          compute_logits<kHasAddends>(scores, params, sequence_index, head_index, warp_query_start,
                                      shared_key_start + key_offset);
        });
      }
    }
    const int pitch = attention.head_count * head_size;
    query_tile.store_output(
        static_cast<__half*>(attention.output) +
            (static_cast<int64_t>(sequence_index) * query_count + warp_query_start) * pitch + head_index * head_size,
        pitch, query_count - warp_query_start, head_size, kHasAddends && !params.scores.bias ? 1.f : 0.f);
  }
}

template <int kHeadSize>
auto select_kernel(int padded_head_size, bool has_addends) {
  if constexpr (kHeadSize > kHeadAlignment) {
    if (padded_head_size < kHeadSize) return select_kernel<kHeadSize - kHeadAlignment>(padded_head_size, has_addends);
  }
  return has_addends ? compute_token_attention<kHeadSize, true> : compute_token_attention<kHeadSize, false>;
}

}  // namespace

cudaError_t launch_attention(const AttentionParams& attention, const ScoreParams& scores,
                             const LaunchContext& context) {
  const int64_t total_head_count = static_cast<int64_t>(attention.sequence_count) * attention.head_count;
  const int query_tile_count = ceil_div(attention.query.token_count, kMmaM);
  struct Tactic {
    int warp_count, tiles_per_warp;  // Further tiles reuse the keys, which requires that all fit in shared memory.
  };
  constexpr Tactic kTactics[kAttentionTacticCount] = {{4, 1}, {6, 1}, {8, 1}, {12, 1}, {6, 2}, {8, 2}, {4, 3}};
  const Tactic tactic = kTactics[context.tactic                                                ? context.tactic - 1
                                 : total_head_count * query_tile_count > 12 * context.sm_count ? 4
                                                                                               : 0];
  const bool has_addends = scores.bias || scores.addend || scores.row_bias;
  const int head_size = round_up(attention.head_size, kHeadAlignment),
            token_bytes = get_shared_pitch(head_size) * sizeof(__half);
  const int shared_key_count =
      std::min(get_max_shared_key_count(head_size), round_up(attention.key.token_count, kKeysPerIteration));
  const int warp_count = std::min({tactic.warp_count, query_tile_count, get_max_warp_count(head_size, has_addends)});
  const int max_tile_count = (kMaxSharedBytes / token_bytes - 2 * shared_key_count) / kMmaM;
  const int tiles_per_block =
      warp_count *
      (attention.key.token_count <= shared_key_count
           ? std::min({tactic.tiles_per_warp, ceil_div(query_tile_count, warp_count), max_tile_count / warp_count})
           : 1);
  const KernelParams params = {attention, scores, ceil_div(query_tile_count, tiles_per_block), shared_key_count,
                               tiles_per_block * kMmaM};
  const int shared_bytes = (2 * shared_key_count + params.queries_per_block) * token_bytes;
  const auto kernel = select_kernel<kMaxTokenHeadSize>(head_size, has_addends);
  return gpu::launch_kernel(kernel, {total_head_count * params.blocks_per_head, warp_count * kWarpSize, shared_bytes},
                            context, params);
}

}  // namespace camoquant
