// A block of GEMM rows, copied to scratch memory as the microkernel's left operand, and its product with one panel.
//
//              <---- chunk 0 ----><---- chunk 1 ---->            A chunk of the panel is unpacked once, and stays in
//   tile 0    | tap 0 | tap 1 | tap 2 | ...  | zeros |           the L1 cache for all tiles. The accumulators of all
//   tile 1    |       |       |       |      |       |           rows stay in memory between chunks.
#pragma once

#include <optional>

#include "code_factors.h"
#include "packing.h"
#include "panel_accumulators.h"
#include "partition.h"

namespace camoquant::cpu {
namespace {

constexpr int kMinExtendedColumnCount = 64;
constexpr int kChunkBytes = 24 << 10;  // Unpacked levels.

// Returns a pitch of at least `byte_count`. An odd number of cache lines spreads the rows over the cache sets.
constexpr int64_t get_spread_pitch(int64_t byte_count) {
  return (ceil_div(byte_count, kCacheLineBytes) | 1) * kCacheLineBytes;
}

class RowBlock {
 public:
  // gather_row(codes, factors) writes the next row's `panels.k` codes, and returns its scale. It may overwrite one
  // further register. If `max_quotient` is set, the codes are already factored, and it also writes their factors with a
  // stride of kTileM.
  template <class GatherRow>
  RowBlock(int64_t m_start, int row_count, const MatmulParams& matmul, const WeightPanels& panels,
           std::optional<int> max_quotient, GatherRow gather_row)
      : matmul_(matmul),
        panels_(panels),
        row_count_(row_count),
        has_factors_(needs_factors(panels)),
        pitch_(get_spread_pitch(panels.padded_k << has_factors_)),
        codes_(get_scratch<int8_t>(ScratchSlot::kRowCodes, round_up(row_count, kTileM) * pitch_)),
        rows_(get_scratch<RowInfo>(ScratchSlot::kRowInfos, row_count)),
        factors_(get_scratch<uint32_t>(ScratchSlot::kRowFactors, get_factor_offset(row_count + kTileM))) {
    std::fill_n(factors_, has_factors_ ? get_factor_offset(round_up(row_count, kTileM)) : kTileM, kShortBroadcast);
    // The codes' stores may alias the members, so the loop works on local copies.
    const int64_t pitch = pitch_, k = panels.k, tile_factor_count = get_factor_offset(kTileM);
    int8_t* codes = codes_;
    RowInfo* rows = rows_;
    uint32_t* factors = factors_;
    for (int row = 0, row_in_tile = 0; row < row_count; ++row, codes += pitch) {
      rows[row] = {m_start + row, gather_row(codes, factors + row_in_tile), 0};
      store_vector(codes + k, WordRegister{});
      if (++row_in_tile == kTileM) row_in_tile = 0, factors += tile_factor_count;
    }
    max_quotient ? compute_code_sums<true>() : compute_code_sums<false>();
    if (has_factors_)
      select_widening_interval(max_quotient ? *max_quotient : is_factoring_faster(panels) ? factor_rows() : -INT8_MIN);
    if (kHas16BitAccumulators) find_extended_tiles();
  }

  // Returns the accumulators of all rows, which are valid until this thread's next multiplication.
  PanelAccumulators multiply_by_panel(int panel_index) const {
    return {dispatch_panel_width(panel_index, false), rows_, row_count_, matmul_.level_stride};
  }

  // Multiplies by a panel, and applies the epilogue to a few tiles at a time, while they are in the L1 cache.
  void store_panel_product(int panel_index) const { dispatch_panel_width(panel_index, true); }

  // Lets the multiplications prefetch the source of the next block.
  void set_next_codes(const int8_t* codes, int64_t byte_count) {
    next_codes_ = codes, next_codes_end_ = codes + byte_count;
  }

 private:
  const WordRegister* dispatch_panel_width(int panel_index, bool is_stored) const {
    const WordRegister* accumulators;
    dispatch_count<kPanelVectors>(panels_.get_panel_width(panel_index) / kLaneCount, [&](auto vector_count) {
      accumulators = accumulate_panel<vector_count>(panel_index, is_stored);
    });
    return accumulators;
  }

  template <int kVectorCount>
  void prefetch_epilogue_rows(int panel_index, int row_start) const {
    const int64_t element_bytes = matmul_.data_type == DataType::kFloat16 ? 2 : 4, pitch = matmul_.n * element_bytes,
                  byte_count = kVectorCount * kLaneCount * element_bytes,
                  offset = rows_[row_start].output_row * pitch + panel_index * kPanelN * element_bytes;
    for (const void* tensor : {static_cast<const void*>(matmul_.output), matmul_.residual}) {
      if (!tensor) continue;
      for (int start = 0; start < byte_count; start += kCacheLineBytes) {
        CAMOQUANT_UNROLL
        for (int row = 0; row < kTileM; ++row)
          __builtin_prefetch(static_cast<const char*>(tensor) + offset + row * pitch + start);
      }
    }
  }

  int64_t get_factor_offset(int row) const {
    return static_cast<int64_t>(row / kTileM) * kTileM * (panels_.padded_k / kGroupK) + row % kTileM;
  }

  template <bool kIsFactored>
  __attribute__((flatten)) void compute_code_sums() {
    const auto sum_row = [this, codes = codes_, pitch = pitch_, k = panels_.k](int64_t row) {
      const uint32_t* factors = kIsFactored ? factors_ + get_factor_offset(row) : nullptr;
      WordRegister row_sums = {};
      for (const int8_t *start = codes + row * pitch, *end = start + k; start < end; start += sizeof(WordRegister)) {
        WordRegister group_factors = broadcast_word(kShortBroadcast);
        if constexpr (kIsFactored) {  // A register has one or two groups.
          group_factors = kLaneIndices < kGroupInterval ? broadcast_word(factors[0]) : broadcast_word(factors[kTileM]);
          factors += sizeof(WordRegister) / kGroupK * kTileM;
        }
        row_sums += widen_dot_products(
            compute_dot_products(broadcast_word(kByteBroadcast), load_vector<WordRegister>(start)), group_factors);
      }
      return FloatVector<>(FloatRegister(row_sums));
    };
    uint32_t* code_sums = get_scratch<uint32_t>(ScratchSlot::kAccumulators, row_count_);
    reduce_rows(
        row_count_, sum_row,
        [](FloatVector<> lhs, FloatVector<> rhs) {
          return FloatVector<>(FloatRegister(WordRegister(lhs[0]) + WordRegister(rhs[0])));
        },
        code_sums);
    for (int row = 0; row < row_count_; ++row) rows_[row].code_sum = code_sums[row];
  }

  // Returns the maximum quotient. Stops at the first row that needs nibble passes anyway.
  int factor_rows() {
    constexpr int kMaxQuotient = compute_widening_interval(UINT8_MAX, 1);
    int max_quotient = 0;
    for (int row = 0; row < row_count_ && max_quotient <= kMaxQuotient; ++row)
      max_quotient = max(max_quotient, factor_groups(codes_ + row * pitch_, panels_.padded_k,
                                                     factors_ + get_factor_offset(row), kTileM));
    return max_quotient;
  }

  void select_widening_interval(int max_quotient) {
    widening_interval_ = compute_widening_interval(UINT8_MAX, max_quotient);
    has_nibble_passes_ = widening_interval_ == 0;
    widening_interval_ = has_nibble_passes_ ? kGroupInterval : min(widening_interval_, kGroupInterval);
    for (int row = 0; has_nibble_passes_ && row < row_count_; ++row)
      split_nibbles(codes_ + row * pitch_, panels_.padded_k);
  }

  int get_extended_interval() const { return has_factors_ ? 2 * widening_interval_ : kLongInterval; }

  // With few columns, the check would cost more than it saves.
  void find_extended_tiles() {
    if (panels_.padded_n < kMinExtendedColumnCount || panels_.k <= kDotProductK * widening_interval_) return;
    if (has_factors_ && widening_interval_ == kGroupInterval) return;
    dispatch_widening_interval(get_extended_interval(), [&](auto interval) {
      if constexpr (interval > 1) {
        for (int row = 0; row < row_count_; row += kTileM)
          rows_[row].has_extended_interval = is_interval_exact<interval>(
              codes_ + row * pitch_, pitch_, min(row_count_ - row, kTileM), panels_.padded_k, (1 << matmul_.bits) - 1);
      }
    });
  }

  // Most taps of a convolution with a large dilation are in the padding. Other tiles return at their first register.
  bool is_zero_tile(const int8_t* codes, int length) const {
    for (int row = 0; row < kTileM; ++row, codes += pitch_) {
      for (int start = 0; start < length; start += kGroupK) {
        const __m256i group = load_vector<__m256i>(codes + start);
        if (!_mm256_testz_si256(group, group)) return false;
      }
    }
    return true;
  }

  // Returns sum over k of code * level, as [rows][kVectorCount]. A partial last tile multiplies stale scratch memory
  // for its missing rows, whose results are ignored.
  template <int kVectorCount>
  __attribute__((noinline)) const WordRegister* accumulate_panel(int panel_index, bool is_stored) const {
    constexpr int kTilesPerStore = 4 / kVectorCount;
    const int tile_count = ceil_div(row_count_, kTileM), k = round_up(panels_.k, kDotProductK),
              bytes_per_k_iteration = kVectorCount * sizeof(WordRegister) / panels_.levels_per_byte;
    const int chunk_k =
        round_up(ceil_div(k, ceil_div(k, kChunkBytes / (kVectorCount * kLaneCount))), kLongInterval * kDotProductK);
    // A short k that ends within half a group takes half the instructions with a shorter interval.
    const bool has_short_tail = k < 4 * kGroupK && panels_.padded_k - k >= kGroupK / 2;
    const int interval_limit = has_short_tail ? kGroupInterval / 2 : kGroupInterval;
    const auto default_kernel = select_microkernel<kVectorCount>(min(widening_interval_, interval_limit)),
               extended_kernel = select_microkernel<kVectorCount>(
                   has_factors_ ? min(get_extended_interval(), interval_limit) : kLongInterval);
    const int next_line_count = ceil_div(kTileM * chunk_k, kCacheLineBytes * panels_.get_panel_count());
    auto* totals = get_scratch<RegisterTile<kVectorCount>>(ScratchSlot::kAccumulators, tile_count);
    for (int pass = 0; pass <= has_nibble_passes_; ++pass) {
      for (int k_start = 0; k_start < k; k_start += chunk_k) {
        const int length = min(chunk_k, k - k_start);
        const WordRegister* levels = unpack_panel<kVectorCount>(panels_, panel_index, k_start, length);
        PrefetchCursor prefetch = {panels_.get_panel_data(panel_index) +
                                       static_cast<int64_t>(k_start + length) / kDotProductK * bytes_per_k_iteration,
                                   ceil_div(bytes_per_k_iteration, max(tile_count, 4))};
        const bool is_accumulating = pass || k_start > 0,
                   is_last = is_stored && pass == has_nibble_passes_ && k_start + length == k;
        for (int tile_index = 0; tile_index < tile_count; ++tile_index) {
          const int row_start = tile_index * kTileM, index_in_store = tile_index % kTilesPerStore;
          auto* tile = totals + (is_last && !is_accumulating ? index_in_store : tile_index);
          if (pass && k_start == 0) for_each_accumulator<kVectorCount>([&](int row, int i) { (*tile)[row][i] <<= 4; });
          if (is_last) prefetch_epilogue_rows<kVectorCount>(panel_index, row_start);
          for (int i = 0; i < next_line_count && next_codes_ < next_codes_end_; ++i, next_codes_ += kCacheLineBytes)
            __builtin_prefetch(next_codes_, 0, 2);
          const int8_t* tile_codes = codes_ + row_start * pitch_ + pass * panels_.padded_k + k_start;
          if (!is_accumulating || !is_zero_tile(tile_codes, length))
            (rows_[row_start].has_extended_interval ? extended_kernel : default_kernel)(
                {tile_codes, pitch_,
                 factors_ + (has_factors_ ? get_factor_offset(row_start) + k_start / kGroupK * kTileM : 0),
                 has_factors_ ? kTileM : 0, levels, length},
                prefetch, is_accumulating, *tile);
          if (is_last && (index_in_store + 1 == kTilesPerStore || tile_index + 1 == tile_count)) {
            const int store_start = row_start - index_in_store * kTileM;
            store_panel({tile[-index_in_store][0], rows_ + store_start,
                         min(row_start + kTileM, row_count_) - store_start, matmul_.level_stride},
                        matmul_, panel_index);
          }
        }
      }
    }
    return totals[0][0];
  }

  const MatmulParams& matmul_;
  const WeightPanels& panels_;
  int row_count_;
  bool has_factors_, has_nibble_passes_ = false;
  int widening_interval_ = kGroupInterval;
  int64_t pitch_;
  int8_t* codes_;
  RowInfo* rows_;
  uint32_t* factors_;
  mutable const int8_t *next_codes_ = nullptr, *next_codes_end_ = nullptr;
};

static_assert(compute_widening_interval(15, 128) == kGroupInterval, "4-bit weights need no factors.");
static_assert(compute_widening_interval(UINT8_MAX, 8) == kGroupInterval, "The bound of split_nibbles.");

// Copies `length` codes. Reads and writes up to the next multiple of kCodeAlignment.
CAMOQUANT_INLINE void copy_codes(const int8_t* source, int8_t* destination, int64_t length) {
  int64_t start = 0;
  for (; start + static_cast<int>(sizeof(WordRegister)) <= length; start += sizeof(WordRegister))
    store_vector(destination + start, load_vector<WordRegister>(source + start));
  for (; start < length; start += kCodeAlignment) std::memcpy(destination + start, source + start, kCodeAlignment);
}

}  // namespace
}  // namespace camoquant::cpu
