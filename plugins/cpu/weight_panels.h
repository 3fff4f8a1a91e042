// A layer's weights in the CPU layout: unsigned levels, repacked once on the layer's first run.
#pragma once

#include "arguments.h"
#include "memory.h"
#include "thread_pool.h"

namespace camoquant::cpu {

constexpr int kDotProductK = 4;  // The byte products that one instruction sums in each lane.
constexpr int kGroupK = 32;      // k is padded to a multiple of this. It matches the quantizers' default group size.

constexpr int get_levels_per_byte(int bit_width) { return bit_width <= 4 ? 2 : 1; }

// A panel has `panel_n` output channels, as [padded_k / kDotProductK][panel width][kDotProductK]. k runs over the
// filter taps and their channels, without padding between taps. The last panel may be narrower. With up to 4 bits, each
// odd k iteration is stored in the high nibbles of the preceding one.
struct WeightPanels {
  int k, padded_k, padded_n, panel_n, levels_per_byte;
  Buffer levels;
  int64_t max_level_deviation = 0;  // For 3 x 3 filters, bounds each column's sum of |level - 2^(bits - 1)|.

  WeightPanels(const MatmulParams& matmul, int tap_count, int lane_count, int panel_n, ThreadPool& thread_pool);

  int get_panel_count() const { return ceil_div(padded_n, panel_n); }
  int get_panel_width(int panel_index) const { return std::min(padded_n - panel_index * panel_n, panel_n); }
  int64_t get_column_bytes() const { return padded_k / levels_per_byte; }
  char* get_panel_data(int panel_index) const { return levels.get() + get_column_bytes() * panel_index * panel_n; }
};

}  // namespace camoquant::cpu
