// Per-token quantization, as a building block for any kernel that produces a token in a RegisterTile. For the dynamic
// schemes:
//
//   scale = max over groups of radius / (quant_max * max_multiplier)
//   multiplier = clamp(ceil(radius / (quant_max * scale)), 1, max_multiplier)      for each group
//   code = multiplier * (the grid point nearest to x / (multiplier * scale))
//
//   lane          0   1   2   3 | 4   5   6   7      8 channels per cell, for group_size = 32
//   vectors[0]  [    group      |    group      ]    radius: shuffle reduction within a group's lanes
//   vectors[1]  [    group      |    group      ]    scale: reduction over registers, then over all lanes
#pragma once

#include <algorithm>

#include "group_statistics.cuh"
#include "packed_codes.cuh"
#include "register_tile.cuh"
#include "rotation.cuh"

namespace camoquant {

static_assert(kMinGroupSize == kVectorSize && kMaxGroupSize == kVectorSize * kWarpSize);

// Writes the clip radius of each vector's group to `radii` and returns their maximum. For kBalanced, it first smooths
// and rotates `tile` in place. All lanes of the warp must call it.
template <QuantScheme kScheme, class Tile>
__device__ __forceinline__ float compute_group_radii(Tile& tile, const QuantizerParams& quantizer, int channel_start,
                                                     float (&radii)[Tile::kCapacity]) {
  const GroupParams& groups = quantizer.groups;
  if constexpr (kScheme == QuantScheme::kBalanced) smooth_and_rotate(tile, quantizer, channel_start);
  const int lane_count =
      Tile::kIsFastPath ? kFastPathGroupLanes : min(groups.group_size / kVectorSize, tile.layout.get_lane_count());
#pragma unroll
  for (float& radius : radii) radius = 0.f;
  tile.for_each_vector([&](int index) {
    float radius = fabsf(tile.vectors[index][0]);
#pragma unroll
    for (int i = 1; i < kVectorSize; ++i) radius = gpu::compute_max_with_nan(radius, fabsf(tile.vectors[index][i]));
    // Maps NaN to infinity, which survives fmaxf and so propagates to the scale and the layer's output.
    radii[index] = reduce_max_in_warp(fminf(radius, INFINITY), lane_count);
    if (kScheme == QuantScheme::kBalanced) radii[index] *= quantizer.rotation.clip_ratio;
  });
  if (kScheme == QuantScheme::kTokenGroups && has_order_statistics(groups)) {
#pragma unroll 1
    for (int index = 0; index < Tile::kCapacity; ++index) {
      if constexpr (Tile::kIsFastPath)
        radii[0] = compute_clip_radius(
            radii[0], GroupStatistics(tile.vectors[0], 0, kFastPathGroupSize, kFastPathGroupSize, lane_count), groups);
      else if (index < tile.layout.vectors_per_lane)
        radii[0] = compute_clip_radius(radii[0],
                                       GroupStatistics(tile.vectors[0], tile.get_channel(index),
                                                       tile.layout.channel_count, groups.group_size, lane_count),
                                       groups);
      rotate_array(tile.vectors), rotate_array(radii);
    }
  }
  float max_radius = 0.f;
#pragma unroll
  for (const float radius : radii) max_radius = fmaxf(max_radius, radius);
  return max_radius;
}

template <QuantScheme kScheme, bool kMayBePacked = true, class Tile, class StoreCodes>
__device__ __forceinline__ void store_group_codes(Tile& tile, const float (&radii)[Tile::kCapacity], float scale,
                                                  const QuantizerParams& quantizer, StoreCodes store_codes) {
  const GroupStepSizes<kScheme, float> step_sizes(quantizer, scale);
  // The fast path does not clamp its levels. A separate loop clips the values, so that other layers skip it at once.
  if (kScheme == QuantScheme::kTokenGroups && Tile::kIsFastPath && has_order_statistics(quantizer.groups)) {
    tile.for_each_vector([&](int index) {
      const float limit = step_sizes.compute_multiplier(radii[index]) * scale * get_max_level(quantizer.groups);
#pragma unroll
      for (float& value : tile.vectors[index].values) value = fminf(fmaxf(value, -limit), limit);
    });
  }
  tile.for_each_vector([&](int index) {
    const float multiplier = step_sizes.compute_multiplier(radii[index]),
                inverse_step_size = step_sizes.compute_inverse_step_size(multiplier);
    const LevelMapper<kScheme> level_mapper(quantizer);
    FloatVector& levels = tile.vectors[index];
#pragma unroll
    for (float& value : levels.values)
      value = level_mapper.template compute_level<!Tile::kIsFastPath>(value, inverse_step_size);
    GroupCodes codes = make_group_codes<kScheme>(levels, quantizer, multiplier, kMayBePacked && quantizer.is_packed());
    if constexpr (kScheme == QuantScheme::kBalanced && !Tile::kIsFastPath)
      codes = {zero_padding_codes(codes, tile.get_channel(index), tile.layout.channel_count), codes.multiplier};
    store_codes(index, codes);
  });
}

// The table reads as zero for padding channels, which gives code 0.
template <bool kIsFastPath>
__device__ __forceinline__ CodeVector make_static_codes(FloatVector vector, const QuantizerParams& quantizer,
                                                        int channel_index) {
  FloatVector table[kQuantTableRows];
#pragma unroll
  for (int row = 0; row < kQuantTableRows; ++row) {
    table[row] =
        kIsFastPath
            ? load_floats<kVectorSize>(quantizer.quant_table + row * quantizer.channels + channel_index)
            : load_padded_vector(quantizer.quant_table + row * quantizer.channels, channel_index, quantizer.channels);
  }
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i)
    vector[i] = load_static_quantizer([&](int row) { return table[row][i]; }).compute_biased_code(vector[i]);
  return pack_low_bytes(vector);
}

// Quantizes one token and returns its scale.
// @tparam kMayBePacked False omits the code for packing, for codes that stay in shared memory.
// @param codes Receives the token's codes if `is_active`. Inactive threads still take part in the shuffles. For a
//   node's output, it must come from get_token_codes.
// @param channel_start The token's offset in its row, for indexing the quantizer's tables.
// @param load_tile Fills the RegisterTile of one pass.
// @param reduce_radius Reduces this thread's maximum radius over all threads that share the scale.
template <QuantScheme kScheme, class Tile, bool kMayBePacked = true, class LoadTile, class ReduceRadius>
__device__ __forceinline__ float quantize_token(int8_t* codes, bool is_active, const QuantizerParams& quantizer,
                                                const ThreadLayout& layout, int channel_start, LoadTile load_tile,
                                                ReduceRadius reduce_radius) {
  const GroupParams& groups = quantizer.groups;
  constexpr bool kIsStatic = kScheme == QuantScheme::kStatic, kCanPack = kMayBePacked && !kIsStatic;
  const int pass_count = Tile::kIsFastPath ? 1 : layout.pass_count;
  const bool needs_radius_pass = !kIsStatic && pass_count > 1 && groups.scope == ScaleScope::kToken;
  float max_radius = 0.f, scale = 1.f;
#pragma unroll 1
  for (int pass_index = needs_radius_pass ? -pass_count : 0; pass_index < pass_count; ++pass_index) {
    Tile tile(layout, pass_index < 0 ? ~pass_index : pass_index);
    const auto store_codes = [&](int index, const GroupCodes& code_vector) {
      store_code_vector<kCanPack>(codes, quantizer, channel_start, tile.get_channel(index), code_vector,
                                  is_active && tile.is_in_range(index, layout.padded_channel_count));
    };
    load_tile(tile);
    if constexpr (kIsStatic) {
      tile.for_each_vector([&](int index) {
        if (index % 2) __syncwarp();  // Keeps the compiler from hoisting all table loads, which spills registers.
        store_codes(index, {make_static_codes<Tile::kIsFastPath>(tile.vectors[index], quantizer,
                                                                 channel_start + tile.get_channel(index)),
                            1});
      });
    } else {
      float radii[Tile::kCapacity];
      max_radius = fmaxf(max_radius, compute_group_radii<kScheme>(tile, quantizer, channel_start, radii));
      if (pass_index < 0) continue;
      if (pass_index == 0) {
        const bool is_fixed = !Tile::kIsFastPath && groups.scope == ScaleScope::kFixed;
        scale = compute_shared_scale<kScheme>(quantizer, is_fixed, [&] { return reduce_radius(max_radius); });
      }
      store_group_codes<kScheme, kCanPack>(tile, radii, scale, quantizer, store_codes);
    }
  }
  if (kCanPack && is_active && channel_start == 0)
    clear_row_padding(codes, quantizer, layout.get_lane_in_token(), layout.get_lane_count());
  return scale;
}

// Overload for a token that has a per-token scale and is held by one warp.
template <QuantScheme kScheme, class Tile, bool kMayBePacked = true, class LoadTile>
__device__ __forceinline__ float quantize_token(int8_t* codes, bool is_active, const QuantizerParams& quantizer,
                                                const ThreadLayout& layout, LoadTile load_tile) {
  return quantize_token<kScheme, Tile, kMayBePacked>(
      codes, is_active, quantizer, layout, 0, load_tile,
      [&](float max_radius) { return reduce_max_in_warp(max_radius, layout.get_lane_count()); });
}

// Returns `quantizer`, which must have no order statistics, with constant ranks. That removes their code from a kernel
// in which it would spill registers.
__device__ __forceinline__ QuantizerParams omit_order_statistics(QuantizerParams quantizer) {
  quantizer.groups.radius_rank = quantizer.groups.zero_bin_rank = 0;
  return quantizer;
}

__device__ __forceinline__ void prefetch_quantizer_tables(const QuantizerParams& quantizer) {
  prefetch_table(quantizer.quant_table, quantizer.channels * sizeof(StaticQuantizer<float>));
  prefetch_table(quantizer.smoothing_table, 2 * quantizer.channels * sizeof(float));
}

// Returns the lane count that one group needs, or fewer if the token is shorter than a group.
constexpr int get_min_lane_count(const QuantizerParams& quantizer) {
  int lane_count = quantizer.quant_table ? 1 : quantizer.groups.group_size / kVectorSize;
  while (lane_count > 1 && lane_count / 2 * kVectorSize >= quantizer.channels) lane_count /= 2;
  return lane_count;
}

constexpr bool is_fast_path_eligible(const QuantizerParams& quantizer, DataType data_type) {
  const GroupParams& groups = quantizer.groups;
  const bool has_fast_path_groups = groups.group_size == kFastPathGroupSize &&
                                    quantizer.channels % groups.group_size == 0 && groups.scope != ScaleScope::kFixed;
  return data_type == DataType::kFloat16 && (quantizer.quant_table || has_fast_path_groups);
}

constexpr bool is_fast_path_eligible(const QuantizerParams& quantizer, const TokenInput& tokens) {
  return is_fast_path_eligible(quantizer, tokens.data_type) && has_vector_segments(tokens);
}

// Calls `callback` with `scheme` and `is_fast_path` as compile-time constants, to select a kernel.
template <class Callback>
auto dispatch_scheme(QuantScheme scheme, bool is_fast_path, Callback callback) {
  const auto dispatch_fast_path = [&](auto scheme_constant) {
    return is_fast_path ? callback(scheme_constant, std::true_type()) : callback(scheme_constant, std::false_type());
  };
  if (scheme == QuantScheme::kStatic)
    return dispatch_fast_path(std::integral_constant<QuantScheme, QuantScheme::kStatic>());
  if (scheme == QuantScheme::kBalanced)
    return dispatch_fast_path(std::integral_constant<QuantScheme, QuantScheme::kBalanced>());
  return dispatch_fast_path(std::integral_constant<QuantScheme, QuantScheme::kTokenGroups>());
}

}  // namespace camoquant
