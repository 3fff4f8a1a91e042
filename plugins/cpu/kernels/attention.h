// Attention over tokens, in FP32, with an online softmax:
//
//   output = softmax(scale * rotate(Q) * rotate(K)^T + addends) * V      for each sequence and head
//
// A task is a range of the queries of one head. A thread converts the head's K and V once for all of its consecutive
// tasks (attention_operands.h). It then processes blocks of queries and keys that fit in the cache:
//
//   Q block            K^T block             scores            V block              output block
//   [60 x head_size] * [head_size x 192] ->  [60 x 192]    *   [192 x head_size] -> [60 x head_size], accumulated
//                      lanes: keys           attention_softmax.h    lanes: channels
//
// The register tile of both multiplications (float_gemm.h) is two registers wide and 6 rows high, or 12 with AVX-512.
#pragma once

#include "attention_operands.h"
#include "attention_softmax.h"
#include "float_gemm.h"
#include "memory.h"
#include "partition.h"

namespace camoquant::cpu {
namespace {

constexpr int kQueriesPerTask = 2 * kQueriesPerBlock;
constexpr int kAttentionTileM = kRegisterCount * 3 / 8, kAttentionTailM = kAttentionTileM / 3;

// Calls store(row, column, accumulators) for the product of `lhs`, [m, k], and `n` columns of `panels`. `m` is rounded
// up to kAttentionTailM, and `n` to kLaneCount.
template <int kLhsPitch, class Store>
__attribute__((flatten, noinline)) void multiply_by_panels(const float* lhs, const float* panels, int64_t panel_stride,
                                                           int m, int k, int n, Store store) {
  for (int column = 0; column < n; column += kAttentionPanelWidth, panels += panel_stride) {
    dispatch_count<2>(ceil_div(n - column, kLaneCount), [&](auto vector_count) {
      int row = 0;
      const auto multiply_rows = [&](auto row_count) {
        multiply_tile<row_count, decltype(vector_count)::value>(
            lhs + row * kLhsPitch, kLhsPitch, 1, panels, kAttentionPanelWidth, k,
            [&](int tile_row, const auto& accumulators) { store(int64_t{row} + tile_row, column, accumulators); });
        row += row_count;
      };
      while (row + kAttentionTileM - kAttentionTailM < m) multiply_rows(Constant<kAttentionTileM>());
      while (row < m) multiply_rows(Constant<kAttentionTailM>());
    });
  }
}

// Computes the output of the queries in `block`, whose keys it iterates over.
void attend_query_block(const AttentionParams& attention, const ScoreParams& score_params, const AttentionHead& head,
                        const float* key_panels, const float* value_panels, ScoreBlock block) {
  const int head_size = attention.head_size, row_count = block.row_count;
  const int64_t key_count = attention.key.token_count;
  const int64_t query_pitch = attention.query.pitch, output_pitch = attention.head_count * head_size;
  const Half* next_queries = get_token_data(attention.query, block.sequence_index, block.query_start + row_count,
                                            block.head_index * head_size);
  Half* output = static_cast<Half*>(attention.output) + block.head_index * head_size +
                 (block.sequence_index * attention.query.token_count + block.query_start) * output_pitch;
  alignas(64) float queries[kQueriesPerBlock * kHeadPitch], sums[kQueriesPerBlock * kHeadPitch];
  alignas(64) float factors[kQueriesPerBlock];
  OnlineSoftmax softmax(attention, score_params);
  head.convert_queries(block.query_start, row_count, score_params.scale * kLog2E, queries);

  const Partition key_blocks(key_count, kKeysPerBlock, kAttentionPanelWidth);
  for (int64_t block_index = 0; block_index < key_blocks.get_range_count(); ++block_index) {
    block.key_start = key_blocks.get_start(block_index), block.key_count = key_blocks.get_length(block_index);
    const float* keys = key_panels + block.key_start / kAttentionPanelWidth * head.get_key_panel_size();
    multiply_by_panels<kHeadPitch>(queries, keys, head.get_key_panel_size(), row_count, head_size, block.key_count,
                                   [scores = softmax.scores](int64_t row, int column, const auto& products) {
                                     store_floats(scores + row * kScorePitch + column, products);
                                   });
    softmax.update_numerators(block);
    const bool is_last_block = block_index + 1 == key_blocks.get_range_count();
    if (is_last_block) softmax.compute_output_factors(row_count, factors);
    // The tiles write the output and prefetch the next queries, so that the multiplication hides the memory latency.
    multiply_by_panels<kScorePitch>(
        softmax.scores, value_panels + block.key_start * kAttentionPanelWidth, head.get_value_panel_size(), row_count,
        block.key_count, head_size,
        [=, sums = &sums[0], factors = &factors[0], rescale_factors = &softmax.rescale_factors[0]](
            int64_t row, int column, auto products) {
          constexpr int kVectorCount = sizeof(products) / sizeof(FloatRegister);
          float* row_sums = sums + row * kHeadPitch + column;
          if (block_index) products = fmaf(load_floats<kVectorCount>(row_sums), rescale_factors[row], products);
          if (!is_last_block) return store_floats(row_sums, products);
          if (row >= row_count) return;
          __builtin_prefetch(next_queries + row * query_pitch + column);
          // A register of 8 lanes is never partial.
          store_floats(output + row * output_pitch + column, products * factors[row],
                       kLaneCount == kVectorSize ? kFullCount : head_size - column);
        });
  }
}

void run_attention(const AttentionParams& attention, const ScoreParams& score_params, ThreadPool& thread_pool) {
  const Partition query_ranges(attention.query.token_count, kQueriesPerTask / thread_pool.task_size_divisor,
                               kAttentionTileM);
  const int64_t range_count = query_ranges.get_range_count();
  const int key_panel_count = ceil_div(attention.key.token_count, kAttentionPanelWidth);
  const int value_panel_count = ceil_div(attention.head_size, kAttentionPanelWidth);
  const int64_t total_head_count = static_cast<int64_t>(attention.sequence_count) * attention.head_count;
  // Each head of each call gets a unique identifier, by which a thread recognizes the panels in its scratch memory.
  static std::atomic<int64_t> next_head_id = 0;
  const int64_t head_id_start = next_head_id.fetch_add(total_head_count);
  thread_pool.parallel_for(total_head_count * range_count, [&](int64_t task_index) {
    const int64_t total_head_index = task_index / range_count, range_index = task_index % range_count;
    const int64_t sequence_index = total_head_index / attention.head_count;
    const int64_t head_index = total_head_index % attention.head_count;
    const AttentionHead head(attention, score_params, sequence_index, head_index);
    float* key_panels = get_scratch(ScratchSlot::kValuesPrimary, key_panel_count * head.get_key_panel_size());
    float* value_panels = get_scratch(ScratchSlot::kValuesSecondary, value_panel_count * head.get_value_panel_size());
    thread_local int64_t packed_head_id = -1;
    if (std::exchange(packed_head_id, head_id_start + total_head_index) != head_id_start + total_head_index)
      head.pack_keys(key_panels), head.pack_values(value_panels);
    const Partition query_blocks(query_ranges.get_length(range_index), kQueriesPerBlock, kAttentionTileM);
    for (int64_t index = 0; index < query_blocks.get_range_count(); ++index) {
      const int64_t query_start = query_ranges.get_start(range_index) + query_blocks.get_start(index);
      attend_query_block(attention, score_params, head, key_panels, value_panels,
                         {sequence_index, head_index, query_start, 0, query_blocks.get_length(index), 0});
    }
  });
}

}  // namespace
}  // namespace camoquant::cpu
