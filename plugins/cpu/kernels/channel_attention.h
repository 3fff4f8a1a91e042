// Cosine attention over the 16 channels of each head. With Q, K and V as [tokens, 16], and Q and K masked:
//
//   weights[i, j] = softmax over j of temperature * dot(Q[:, i], K[:, j]) / (|Q[:, i]| * |K[:, j]|)
//   output[token, i] = sum over j of weights[i, j] * V[token, j]
//
//   tokens    | split 0: up to 96 | split 1 | ... |       vector lanes: the channels i of one head
//   phase 1   | K^T * Q, norms    |   ...   | ... |       one task per (sequence, split)
//   phase 2   |    sum of the splits, softmax     |       one task per (sequence, head)
//   phase 3   | V * weights^T     |   ...   | ... |       one task per (sequence, split)
#pragma once

#include "attention.h"

namespace camoquant::cpu {
namespace {

constexpr int kTokensPerSplit = 96, kHeadSize = kChannelHeadSize, kHeadVectors = kHeadSize / kLaneCount;
using HeadVector = FloatVector<kHeadVectors>;

struct GramSums {
  HeadVector dot_products[round_up(kHeadSize, kFloatTileM)];  // [key channel][query channel]
  HeadVector squared_norms[2];                                // Query, then key.
};

// Writes `weights` as [value channel][output channel].
void compute_channel_weights(const GramSums* partial_sums, int64_t split_count, float temperature,
                             HeadVector* weights) {
  GramSums total_sums = partial_sums[0];
  for (const GramSums* partial = partial_sums + 1; partial < partial_sums + split_count; ++partial) {
    for (int i = 0; i < kHeadSize; ++i) total_sums.dot_products[i] += partial->dot_products[i];
    for (int i = 0; i < 2; ++i) total_sums.squared_norms[i] += partial->squared_norms[i];
  }
  float norms[2][kHeadSize];
  for (int i = 0; i < 2; ++i) {
    store_floats(norms[i], total_sums.squared_norms[i]);
    for (float& norm : norms[i]) norm = max(sqrtf(norm), kMinL2Norm);
  }
  const HeadVector factor = temperature * static_cast<float>(M_LOG2E) / load_floats<kHeadVectors>(norms[0]);
  HeadVector max_score = -INFINITY, denominator = 0.f;
  for (int i = 0; i < kHeadSize; ++i)
    max_score = fmaxf(weights[i] = total_sums.dot_products[i] / norms[1][i] * factor, max_score);
  for (int i = 0; i < kHeadSize; ++i) denominator += weights[i] = approximate_exp2(weights[i] - max_score);
  for (int i = 0; i < kHeadSize; ++i) weights[i] = weights[i] / denominator;
}

void run_channel_attention(const AttentionParams& attention, const Half* mask, const float* temperature,
                           ThreadPool& thread_pool) {
  const int64_t token_count = attention.query.token_count,
                total_head_count = static_cast<int64_t>(attention.sequence_count) * attention.head_count;
  const Partition partition(token_count, kTokensPerSplit / thread_pool.task_size_divisor, kFloatTileM);
  GramSums* partial_sums =
      get_scratch<GramSums>(ScratchSlot::kSharedPrimary, total_head_count * partition.get_range_count());
  HeadVector* weights = get_scratch<HeadVector>(ScratchSlot::kSharedSecondary, total_head_count * kHeadSize);
  const auto make_view = [](HeadVector* rows) { return MatrixView{reinterpret_cast<float*>(rows), kHeadSize}; };
  const auto for_each_split = [&](auto callback) {
    thread_pool.parallel_for(attention.sequence_count * partition.get_range_count(), [&](int64_t task_index) {
      const int64_t sequence_index = task_index / partition.get_range_count(),
                    split_index = task_index % partition.get_range_count();
      for (int head_index = 0; head_index < attention.head_count; ++head_index)
        callback(sequence_index, head_index, split_index, partition.get_start(split_index),
                 partition.get_length(split_index));
    });
  };

  for_each_split([&](int64_t sequence_index, int head_index, int64_t split_index, int64_t token_start,
                     int split_length) {
    HeadVector query_key[2][kTokensPerSplit + 1], squared_norms[2] = {0.f, 0.f};
    for (int i = 0; i < split_length; ++i) {
      const HeadVector mask_value = mask ? _cvtsh_ss(mask[sequence_index * token_count + token_start + i]) : 1.f;
      const HeadVector query = load_floats<kHeadVectors>(get_token_data(attention.query, sequence_index,
                                                                        token_start + i, head_index * kHeadSize)) *
                               mask_value;
      const HeadVector key = load_floats<kHeadVectors>(get_token_data(attention.key, sequence_index, token_start + i,
                                                                      head_index * kHeadSize)) *
                             mask_value;
      query_key[0][i] = query, query_key[1][i] = key, squared_norms[0] += query * query, squared_norms[1] += key * key;
    }
    query_key[1][split_length] =
        0.f;  // The rows that pad kHeadSize to a multiple of kFloatTileM read into this element.
    GramSums& split_sums =
        partial_sums[(sequence_index * attention.head_count + head_index) * partition.get_range_count() + split_index];
    multiply_matrices({make_view(query_key[1]).values, 1, kHeadSize}, make_view(query_key[0]),
                      make_view(split_sums.dot_products), kHeadSize, split_length, kHeadSize);
    std::copy_n(squared_norms, 2, split_sums.squared_norms);
  });
  thread_pool.parallel_for(total_head_count, [&](int64_t head_index) {
    compute_channel_weights(partial_sums + head_index * partition.get_range_count(), partition.get_range_count(),
                            temperature[head_index % attention.head_count], weights + head_index * kHeadSize);
  });
  for_each_split([&](int64_t sequence_index, int head_index, int64_t, int64_t token_start, int split_length) {
    HeadVector values[kTokensPerSplit], outputs[kTokensPerSplit];
    for (int i = 0; i < round_up(split_length, kFloatTileM); ++i)
      values[i] = load_floats<kHeadVectors>(get_token_data(
          attention.value, sequence_index, token_start + min(i, split_length - 1), head_index * kHeadSize));
    multiply_matrices(make_view(values),
                      make_view(weights + (sequence_index * attention.head_count + head_index) * kHeadSize),
                      make_view(outputs), split_length, kHeadSize, kHeadSize);
    for (int i = 0; i < split_length; ++i)
      store_floats(
          static_cast<Half*>(attention.output) +
              ((sequence_index * token_count + token_start + i) * attention.head_count + head_index) * kHeadSize,
          outputs[i]);
  });
}

}  // namespace
}  // namespace camoquant::cpu
