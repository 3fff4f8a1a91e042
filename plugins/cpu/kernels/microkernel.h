// The int32 GEMM microkernel. The dot product instructions need one unsigned operand, so it multiplies the unsigned
// levels, and the caller subtracts the zero points afterwards:
//
//   sum(code * (level_stride * level - zero_point)) = level_stride * sum(code * level) - zero_point * sum(code)
//
//                             4 levels (k) per lane; one column (n) per lane
//                             +-----+-----+-----+-----+
//   row 0: broadcast 4 codes  | acc | acc | acc | acc |     kTileM (6) x kPanelVectors registers:
//   ...                       | ... | ... | ... | ... |     6 x 64 outputs with AVX-512,
//   row 5: broadcast 4 codes  | acc | acc | acc | acc |     6 x 16 with 256-bit registers
//                             +-----+-----+-----+-----+
//
// Without VNNI the registers hold 16-bit sums. After each interval of k iterations (widening.h), they are multiplied by
// the row's factor (code_factors.h) and added to the int32 accumulators in memory.
#pragma once

#include "cross_lane.h"
#include "weight_panels.h"

namespace camoquant::cpu {
namespace {

constexpr int kTileM = 6, kPanelVectors = kRegisterCount / 8, kPanelN = kPanelVectors * kLaneCount;
constexpr uint32_t kLowNibbleMask = 0x0f0f0f0f;
constexpr int kGroupInterval = kGroupK / kDotProductK;  // The longest widening interval that permits factors.
constexpr int kLongInterval = 4 * kGroupInterval;

template <int kVectorCount>
using RegisterTile = WordRegister[kTileM][kVectorCount];

// The operands of one register tile, for a range of k.
struct TileOperands {
  const int8_t* codes;  // [kTileM][pitch]
  int64_t pitch;
  const uint32_t* factors;  // [groups][kTileM], each as two 16-bit copies. Unused with VNNI.
  int factor_stride;        // kTileM, or 0 if all groups share their factors.
  const WordRegister* levels;
  int k;  // Without VNNI, the kernel continues to the end of its interval or group, so zeros must follow.
};

// Prefetches the following weights incrementally while the current ones are multiplied.
struct PrefetchCursor {
  const char* address;
  int bytes_per_k_iteration;
};

// Returns `k` values of a panel from `k_start` on, with one byte per level. Unpacking is amortized over a row block,
// and storing nibbles halves the memory traffic.
template <int kVectorCount>
const WordRegister* unpack_panel(const WeightPanels& panels, int panel_index, int k_start, int k) {
  const WordRegister* packed = reinterpret_cast<const WordRegister*>(panels.get_panel_data(panel_index)) +
                               k_start / (kDotProductK * panels.levels_per_byte) * kVectorCount;
  if (panels.levels_per_byte == 1) return packed;
  const int64_t pair_count = round_up(k, kGroupK) / (2 * kDotProductK);
  WordRegister* levels = get_scratch<WordRegister>(ScratchSlot::kUnpackedLevels, 2 * pair_count * kVectorCount);
  for (int64_t pair_index = 0; pair_index < pair_count; ++pair_index) {
    CAMOQUANT_UNROLL
    for (int i = 0; i < kVectorCount; ++i) {
      const WordRegister nibble_pairs = packed[pair_index * kVectorCount + i];
      levels[2 * pair_index * kVectorCount + i] = nibble_pairs & kLowNibbleMask;
      levels[(2 * pair_index + 1) * kVectorCount + i] = nibble_pairs >> 4 & kLowNibbleMask;
    }
  }
  return levels;
}

// Calls callback(row, vector_index, levels, codes) for each register of the tile in one k iteration. It is fully
// unrolled, so that the accumulators stay in registers.
template <int kVectorCount, class Callback>
CAMOQUANT_INLINE void for_each_product(const int8_t* codes, int64_t pitch, const WordRegister* levels,
                                       Callback callback) {
  WordRegister weights[kVectorCount];
  CAMOQUANT_UNROLL
  for (int i = 0; i < kVectorCount; ++i) weights[i] = levels[i];
  CAMOQUANT_UNROLL
  for (int row = 0; row < kTileM; ++row) {
    const WordRegister broadcast_codes = broadcast_word(*reinterpret_cast<const uint32_t*>(codes + row * pitch));
    CAMOQUANT_UNROLL
    for (int i = 0; i < kVectorCount; ++i) callback(row, i, weights[i], broadcast_codes);
  }
}

template <int kVectorCount, class Callback>
CAMOQUANT_INLINE void for_each_accumulator(Callback callback) {
  CAMOQUANT_UNROLL
  for (int i = 0; i < kTileM * kVectorCount; ++i) callback(i / kVectorCount, i % kVectorCount);
}

constexpr RegisterTile<kPanelVectors> kZeroTile = {};

// Writes the products of `operands` to `totals`, or adds them if `is_accumulating`.
template <int kVectorCount, int kWideningInterval>
__attribute__((noinline, flatten)) void accumulate_tile(const TileOperands& operands, PrefetchCursor& prefetch,
                                                        bool is_accumulating, RegisterTile<kVectorCount>& totals) {
  const WordRegister* addends = is_accumulating ? totals[0] : kZeroTile[0];
  auto [codes, pitch, factors, factor_stride, levels, k] = operands;
  const int8_t* const end = codes + k;
  const char* address = prefetch.address;
  const int64_t prefetch_stride = prefetch.bytes_per_k_iteration;
  RegisterTile<kVectorCount> accumulators;
  const auto accumulate_products = [&](int row, int i, WordRegister weights, WordRegister broadcast_codes) {
    accumulate_dot_products(accumulators[row][i], weights, broadcast_codes);
  };
  const auto start_interval = [&] {
    for_each_product<kVectorCount>(codes, pitch, levels,
                                   [&](int row, int i, WordRegister weights, WordRegister broadcast_codes) {
                                     accumulators[row][i] = compute_dot_products(weights, broadcast_codes);
                                   });
  };
  const auto accumulate_until = [&](const int8_t* interval_end) {
    do {
      __builtin_prefetch(address, 0, 2);
      for_each_product<kVectorCount>(codes, pitch, levels, accumulate_products);
      codes += kDotProductK, levels += kVectorCount, address += prefetch_stride;
    } while (codes < interval_end);
  };
  const auto widen_accumulators = [&] {
    CAMOQUANT_UNROLL
    for (int row = 0; row < kTileM; ++row) {
      const WordRegister row_factors = broadcast_word(factors[row]);
      CAMOQUANT_UNROLL
      for (int i = 0; i < kVectorCount; ++i)
        totals[row][i] = addends[row * kVectorCount + i] + widen_dot_products(accumulators[row][i], row_factors);
    }
    addends = totals[0];
  };
  if constexpr (!kHas16BitAccumulators) {
    for_each_accumulator<kVectorCount>([&](int row, int i) { accumulators[row][i] = addends[row * kVectorCount + i]; });
    accumulate_until(end);
    for_each_accumulator<kVectorCount>([&](int row, int i) { totals[row][i] = accumulators[row][i]; });
  } else if constexpr (kWideningInterval == kLongInterval) {
    do {
      const int8_t* const interval_end = std::min(codes + kLongInterval * kDotProductK, end);
      start_interval();
      codes += kDotProductK, levels += kVectorCount, address += prefetch_stride;
      accumulate_until(interval_end);
      widen_accumulators();
    } while (codes < end);
  } else {
    do {
      CAMOQUANT_UNROLL
      for (int i = 0; i < kVectorCount; i += 2) __builtin_prefetch(address + i / 2 * kCacheLineBytes, 0, 2);
      address += kGroupInterval * prefetch_stride;
#pragma GCC unroll 1
      for (int step = 0; step < kGroupInterval && codes < end; step += kWideningInterval) {
        start_interval();
        CAMOQUANT_UNROLL
        for (int i = 1; i < kWideningInterval; ++i)
          for_each_product<kVectorCount>(codes + i * kDotProductK, pitch, levels + i * kVectorCount,
                                         accumulate_products);
        codes += kWideningInterval * kDotProductK, levels += kWideningInterval * kVectorCount;
        widen_accumulators();
      }
      factors += factor_stride;
    } while (codes < end);
  }
  prefetch.address = address;
}

// Returns callback(interval), for the longest of the microkernel's intervals that is at most `max_interval`.
template <int kInterval = kLongInterval, class Callback>
auto dispatch_widening_interval(int max_interval, Callback callback) {
  if constexpr (kHas16BitAccumulators && kInterval > 1) {
    if (max_interval < kInterval)
      return dispatch_widening_interval<min(kInterval / 2, kGroupInterval)>(max_interval, callback);
  }
  return callback(Constant<kInterval>());
}

template <int kVectorCount>
auto select_microkernel(int max_interval) {
  return dispatch_widening_interval(max_interval,
                                    [](auto interval) { return accumulate_tile<kVectorCount, interval>; });
}

}  // namespace
}  // namespace camoquant::cpu
