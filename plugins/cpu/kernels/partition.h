// Partitions work into tasks. Task sizes are independent of the thread count, so results are too.
#pragma once

#include "arguments.h"
#include "thread_pool.h"

namespace camoquant::cpu {
namespace {

constexpr int kElementsPerTask = 16384;  // A few microseconds of elementwise work.

// Returns the index of the top left token of a height x width patch or tile. Tiles and tokens are both numbered in
// row-major order over the batch.
constexpr int64_t get_tile_token_start(int64_t tile_index, int height, int width, int64_t feature_map_width) {
  const int64_t tiles_per_row = feature_map_width / width;
  return tile_index / tiles_per_row * height * feature_map_width + tile_index % tiles_per_row * width;
}

// Splits `item_count` items into nearly equal ranges of at most about `target_length`, which start at multiples of
// `alignment`.
class Partition {
 public:
  Partition(int64_t item_count, int64_t target_length, int alignment = 1)
      : item_count_(item_count), unit_count_(ceil_div(item_count, alignment)), alignment_(alignment) {
    range_count_ = ceil_div(unit_count_, std::clamp<int64_t>(target_length / alignment, 1, INT32_MAX));
  }

  int64_t get_range_count() const { return range_count_; }
  int64_t get_start(int64_t index) const {
    return std::min(index * unit_count_ / range_count_ * alignment_, item_count_);
  }
  int get_length(int64_t index) const { return get_start(index + 1) - get_start(index); }

 private:
  int64_t item_count_, unit_count_, range_count_;
  int alignment_;
};

}  // namespace
}  // namespace camoquant::cpu
