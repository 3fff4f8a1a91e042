// The CPU low-bit GEMM, which convolutions use too. A convolution's row concatenates its filter taps.
//
//   output[m, n] = epilogue(row_scale[m] * col_scale[n] * sum over k of codes[m, k] * weight[n, k])
//
//                       <- kPanelN ->
//                      +-------------+-------------+-----
//   row block:    6    | register    |             |          A task is one row block and a range of panels.
//   up to 144     rows | tile        |             |          row_block.h and microkernel.h have the loops
//   rows               +-------------+   panel 1   | ...      within a panel.
//                      |     ...     |             |
//                      +-------------+-------------+-----
#pragma once

#include <optional>

#include "packed_rows.h"
#include "row_block.h"

namespace camoquant::cpu {
namespace {

constexpr int kBlockM = 144;  // Rows that reuse a panel once it is in the cache.
constexpr int kBlockBytes = 256 << 10;
constexpr int kMacsPerTask = 4 << 20;  // Multiply-accumulates; about ten microseconds.

// Returns the row count of a block, so that its codes stay in the L2 cache unless that leaves too little reuse.
int get_block_row_count(const WeightPanels& panels, const ThreadPool& thread_pool) {
  // A short k and a wide output are bound by the stores, which are faster when they span fewer pages.
  const bool is_store_bound = panels.padded_k <= 256 && panels.padded_n >= 512;
  return std::clamp(is_store_bound ? 0 : kBlockBytes / panels.padded_k, kBlockM / 3, kBlockM) /
         thread_pool.task_size_divisor;
}

std::atomic<int64_t> next_block_id = 0;

// Calls callback(block, block_index, panel_index) for each block of about `row_count` rows and each panel.
// make_block(block_index) creates a block. Consecutive tasks of a thread usually have the same block, so it is cached
// under a process-wide unique id.
template <class MakeBlock, class Callback>
void for_each_panel(int64_t block_count, int row_count, const WeightPanels& panels, ThreadPool& thread_pool,
                    MakeBlock make_block, Callback callback) {
  const Partition partition(panels.get_panel_count(),
                            kMacsPerTask / thread_pool.task_size_divisor / panels.padded_k / (row_count * kPanelN));
  const int64_t block_id_start = next_block_id.fetch_add(block_count);
  thread_pool.parallel_for(block_count * partition.get_range_count(), [&](int64_t task_index) {
    const int64_t block_index = task_index / partition.get_range_count(),
                  panel_range = task_index % partition.get_range_count();
    thread_local int64_t cached_id = -1;
    thread_local std::optional<decltype(make_block(0))> block;
    if (cached_id != block_id_start + block_index)
      cached_id = -1, block.emplace(make_block(block_index)), cached_id = block_id_start + block_index;
    for (int panel_index = partition.get_start(panel_range), end = partition.get_start(panel_range + 1);
         panel_index < end; ++panel_index)
      callback(*block, block_index, panel_index);
  });
}

// make_row_block(m_start, row_count) creates a RowBlock.
template <class MakeRowBlock>
void multiply_rows(int64_t m, const MatmulParams& matmul, const WeightPanels& panels, ThreadPool& thread_pool,
                   MakeRowBlock make_row_block) {
  const Partition blocks(m, get_block_row_count(panels, thread_pool), kTileM);
  for_each_panel(
      blocks.get_range_count(), blocks.get_length(0), panels, thread_pool,
      [&](int64_t block_index) {
        return make_row_block(blocks.get_start(block_index), blocks.get_length(block_index));
      },
      [&](const RowBlock& row_block, int64_t, int panel_index) { row_block.store_panel_product(panel_index); });
}

QuantizedRows offset_rows(QuantizedRows rows, int64_t row_start, int row_bytes) {
  return {rows.codes + row_start * row_bytes, rows.row_scale + row_start};
}

RowBlock make_dense_row_block(QuantizedRows codes, int64_t m_start, int row_count, const MatmulParams& matmul,
                              const WeightPanels& panels) {
  const int64_t pitch = matmul.get_code_row_bytes();
  const PackedRowReader reader(matmul);
  const bool is_packed = matmul.has_packed_codes(), is_factored = is_packed && needs_factors(panels);
  const auto copy_next_row = [=, row = m_start, k = panels.k](int8_t* row_codes, uint32_t* row_factors) mutable {
    const int8_t* source = codes.codes + row * pitch;
    if (is_factored)
      reader.unpack_factored_codes(source, row_codes, row_factors, kTileM);
    else if (is_packed)
      reader.unpack_codes(source, row_codes);
    else
      copy_codes(source, row_codes, k);
    return codes.row_scale[row++];
  };
  RowBlock block(m_start, row_count, matmul, panels,
                 is_factored ? std::optional(reader.get_max_quotient()) : std::nullopt, copy_next_row);
  block.set_next_codes(codes.codes + (m_start + row_count) * pitch, row_count * pitch);
  return block;
}

void run_gemm(QuantizedRows codes, int64_t m, const MatmulParams& matmul, const WeightPanels& panels,
              ThreadPool& thread_pool) {
  multiply_rows(m, matmul, panels, thread_pool, [&](int64_t m_start, int row_count) {
    return make_dense_row_block(codes, m_start, row_count, matmul, panels);
  });
}

}  // namespace
}  // namespace camoquant::cpu
