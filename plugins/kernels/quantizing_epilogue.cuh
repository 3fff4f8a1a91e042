// The building blocks of an epilogue that quantizes its result. A row of a warp tile (warp_mma.cuh) is exactly one
// quantization group, and has the lane layout of token_quantizer.cuh's fast path:
//
//   column    0 .. 7   8 .. 15   16 .. 23   24 .. 31
//   lane       4 i     4 i + 1   4 i + 2    4 i + 3       one group: one Hadamard transform, and one clip radius
#pragma once

#include "matmul_quantize.h"
#include "token_quantizer.cuh"
#include "warp_mma.cuh"

namespace camoquant {

static_assert(kWarpTileN == kFastPathGroupSize);

// A dynamic quantizer that satisfies is_fast_path_eligible, applied to one group at a time. All lanes of the warp must
// call each function.
struct GroupQuantizer {
  QuantizerParams params;
  ThreadLayout layout = {kFastPathGroupSize, kFastPathGroupSize, kFastPathGroupLanes, kFastPathGroupLanes, 1, true};

  // Smooths and rotates `vector`, a part of the group that starts at channel `group_start`. Returns the clip radius.
  template <QuantScheme kScheme>
  __device__ __forceinline__ float transform_group(FloatVector& vector, int group_start) const {
    RegisterTile<1> tile(layout, 0);
    tile.vectors[0] = vector;
    float radii[1];
    compute_group_radii<kScheme>(tile, params, group_start, radii);
    vector = tile.vectors[0];
    return radii[0];
  }

  // Returns the codes of `vector`, for store_codes. It and `radius` are the results of transform_group.
  template <QuantScheme kScheme>
  __device__ __forceinline__ GroupCodes compute_codes(const FloatVector& vector, float radius, float scale) const {
    RegisterTile<1> tile(layout, 0);
    tile.vectors[0] = vector;
    const float radii[1] = {radius};
    GroupCodes result;
    store_group_codes<kScheme>(tile, radii, scale, params, [&](int, const GroupCodes& codes) { result = codes; });
    return result;
  }

  // Stores `codes` in row `row` of `rows`, as this lane's part of the group that starts at channel `group_start`.
  __device__ __forceinline__ void store_codes(QuantizedRows rows, int row, int group_start, const GroupCodes& codes,
                                              bool is_active) const {
    const int lane = layout.get_lane_in_token();
    int8_t* row_codes = get_token_codes(rows, params, row);
    store_code_vector(row_codes, params, 0, group_start + lane * kVectorSize, codes, is_active);
    if (is_active && group_start == 0) clear_row_padding(row_codes, params, lane, kFastPathGroupLanes);
  }
};

struct RowRange {
  int start, end;
};

// A matmul kernel's part of a RadiusMeasurement. It also partitions the rows, so that no block spans two images.
// Without a measurement, the whole batch counts as one image.
class RadiusMeter {
 public:
  // `measurement` may be null. The output has `m` rows, and a block has `block_m`.
  RadiusMeter(const RadiusMeasurement* measurement, int m, int block_m)
      : quantizer_{measurement ? measurement->quantizer : QuantizerParams{}},
        partial_radii_(measurement ? measurement->partial_radii : nullptr),
        image_count_(measurement ? measurement->image_count : 1),
        rows_per_image_(m / image_count_),
        row_tiles_per_image_(ceil_div(rows_per_image_, block_m)) {}

  int64_t get_row_tile_count() const { return static_cast<int64_t>(image_count_) * row_tiles_per_image_; }
  int get_row_tiles_per_image() const { return row_tiles_per_image_; }
  __device__ __forceinline__ bool is_enabled() const { return partial_radii_; }

  // Returns the first row of a row tile, and the end of its image.
  __device__ __forceinline__ RowRange get_rows(unsigned row_tile_index, int block_m) const {
    const int image_index = is_enabled() ? row_tile_index / row_tiles_per_image_ : 0;
    const int image_start = image_index * rows_per_image_;
    return {image_start + static_cast<int>(row_tile_index - image_index * row_tiles_per_image_) * block_m,
            image_start + rows_per_image_};
  }

  // Returns this lane's maximum clip radius in the warp tile at (rows.start, n_start), which the warp has stored.
  // Reading the tile back from the cache includes its rounding to FP16, and adds no register to the epilogue.
  template <int kMmaCountM>
  __device__ __forceinline__ float measure_tile(const MatmulParams& matmul, RowRange rows, int n_start) const {
    using WarpTile = WarpMma<kMmaCountM>;
    if (n_start >= matmul.n) return 0.f;
    __syncwarp();
    const __half* columns =
        static_cast<const __half*>(matmul.output) + n_start + get_lane_index() % kFastPathGroupLanes * kVectorSize;
    PackedWords<__half, kVectorSize> words[WarpTile::kRowsPerLane] = {};
#pragma unroll
    for (int row_index = 0; row_index < WarpTile::kRowsPerLane; ++row_index)
      if (const int row = rows.start + WarpTile::get_lane_row(row_index); row < rows.end)
        words[row_index] = load_words<kVectorSize>(gpu::offset_pointer(columns, row, matmul.n * sizeof(__half)));
    float max_radius = 0.f;
#pragma unroll 1
    for (int row_index = 0; row_index < WarpTile::kRowsPerLane; ++row_index, rotate_array(words)) {
      FloatVector vector = convert_to_floats<__half>(words[0]);
      const float radius = quantizer_.params.scheme == QuantScheme::kBalanced
                               ? quantizer_.transform_group<QuantScheme::kBalanced>(vector, n_start)
                               : quantizer_.transform_group<QuantScheme::kTokenGroups>(vector, n_start);
      if (rows.start + WarpTile::get_lane_row(row_index) < rows.end) max_radius = fmaxf(max_radius, radius);
    }
    return max_radius;
  }

  // Stores the maximum of the lanes' `max_radius`. The first `warp_count` warps of each block must call it.
  __device__ __forceinline__ void store_partial_radius(float max_radius, int warp_count) const {
    max_radius = reduce_max_in_warp(max_radius, kWarpSize);
    if (get_lane_index() == 0) partial_radii_[blockIdx.x * warp_count + get_warp_index()] = max_radius;
  }

 private:
  GroupQuantizer quantizer_;
  float* partial_radii_;
  int image_count_, rows_per_image_, row_tiles_per_image_;
};

}  // namespace camoquant
