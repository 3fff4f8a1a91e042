// The 2-D DCT, or its inverse, of one tile: Y = V * X * H^T for each channel, where V and H are the vertical and
// horizontal 1-D transform matrices.
//
//   values[y][x]: a few registers per token, with one channel per lane
//
//   pass 1   x -> -> ->   each row       One register of each token of a line is transformed at a time,
//   pass 2   y |  |  |    each column    with the butterflies of butterfly.h.
#pragma once

#include "butterfly.h"
#include "load_store.h"
#include "partition.h"

namespace camoquant::cpu {
namespace {

// Transforms the lines that start at each of the first `line_count` registers of each of `block_count` blocks. A block
// has kExtent * line_count registers, so the elements of a line are `line_count` apart.
template <DctDirection kDirection, int kExtent>
__attribute__((noinline)) void transform_lines(FloatVector<>* values, int block_count, int64_t line_count) {
  for (int block_index = 0; block_index < block_count; ++block_index, values += (kExtent - 1) * line_count) {
    for (const FloatVector<>* end = values + line_count; values < end; ++values) {
      FloatVector<> line[kExtent];
      CAMOQUANT_UNROLL
      for (int i = 0; i < kExtent; ++i) line[i] = values[i * line_count];
      apply_line_dct<kDirection, kExtent>(line);
      CAMOQUANT_UNROLL
      for (int i = 0; i < kExtent; ++i) values[i * line_count] = line[i];
    }
  }
}

template <DctDirection kDirection>
class TileDct {
 public:
  explicit TileDct(const BandParams& bands)
      : band_indices_(bands.indices), height_(bands.tile_shape[0]), width_(bands.tile_shape[1]) {}

  // Clamps the index, so that a corrupt band table cannot address memory outside the tile.
  CAMOQUANT_INLINE int get_band_index(int retained_index) const {
    return min<uint32_t>(band_indices_[retained_index], height_ * width_ - 1);
  }

  // Transforms `values` in place. Tokens or bands are in row-major order.
  template <int kVectorCount>
  CAMOQUANT_INLINE void apply_dct(FloatVector<kVectorCount>* values) const {
    transform_axis(width_, reinterpret_cast<FloatVector<>*>(values), height_, kVectorCount);
    transform_axis(height_, reinterpret_cast<FloatVector<>*>(values), 1, width_ * kVectorCount);
  }

 private:
  __attribute__((noinline)) static void transform_axis(int runtime_extent, FloatVector<>* values, int block_count,
                                                       int line_count) {
    dispatch_count<kMaxDctSize>(
        runtime_extent, [&](auto extent) { transform_lines<kDirection, extent>(values, block_count, line_count); });
  }

  const int32_t* band_indices_;
  int height_, width_;
};

}  // namespace
}  // namespace camoquant::cpu
