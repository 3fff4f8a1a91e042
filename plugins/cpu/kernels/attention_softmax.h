// The online softmax of a block of queries, which processes the keys in blocks:
//
//   logit = scaled score + addends * log2(e)      numerator = exp2(logit - maximum so far)
//
// When a block of keys raises a query's maximum, its earlier sums are multiplied by exp2(old maximum - new maximum).
#pragma once

#include <utility>

#include "attention_scores.h"
#include "cross_lane.h"

namespace camoquant::cpu {
namespace {

constexpr int kQueriesPerBlock = 64, kKeysPerBlock = 192;
constexpr int kScorePitch = kKeysPerBlock + 16;  // Not a power of two, so that the rows use all cache sets.

// Returns exp2(exponent) for exponent <= 0, with a relative error below 8e-5, a sixth of an FP16 rounding. The exponent
// is clamped to avoid denormals, which are slow.
template <int kVectorCount>
CAMOQUANT_INLINE FloatVector<kVectorCount> compute_numerators(FloatVector<kVectorCount> exponent) {
  constexpr float kExponentRoundingBias = kRoundingBias + 127;
  const auto clamped = compute_max_with_nan(exponent, -50.f), rounded = clamped + kExponentRoundingBias,
             remainder = clamped - (rounded - kExponentRoundingBias);
  auto result = ((0.0551716691f * remainder + 0.242611122f) * remainder + 0.693260985f) * remainder + 0.999928074f;
  CAMOQUANT_UNROLL
  for (int i = 0; i < kVectorCount; ++i) result[i] *= FloatRegister(WordRegister(rounded[i]) << 23);
  return result;
}

// The position of a block of scores.
struct ScoreBlock {
  int64_t sequence_index, head_index, query_start, key_start;
  int row_count, key_count;
};

// A row-major table of addends.
template <class T>
struct AddendTable {
  const T* values;
  int64_t row_count, column_count;

  CAMOQUANT_INLINE const T* get_row(int64_t row) const { return values + row * column_count; }

  // Loads at least `element_count` elements. A partial load is slow without AVX-512, so it occurs only at the end.
  CAMOQUANT_INLINE FloatVector<> load_addends(const T* source, int element_count) const {
    const bool is_full = element_count == kFullCount || get_row(row_count) - source >= kLaneCount;
    return is_full ? load_floats(source) : load_floats(source, element_count);
  }
};

class OnlineSoftmax {
 public:
  alignas(64) float scores[kQueriesPerBlock * kScorePitch];
  alignas(64) float rescale_factors[kQueriesPerBlock];  // For the sums of the blocks before the last update.

  OnlineSoftmax(const AttentionParams& attention, const ScoreParams& params) : attention_(attention), params_(params) {}

  // Replaces the scaled `scores` of `block` with numerators. A block at key 0 starts a new softmax.
  __attribute__((flatten, noinline)) void update_numerators(const ScoreBlock& block) {
    const int row_count = block.row_count, padded_key_count = round_up(block.key_count, kLaneCount);
    FloatVector<> lane_maxima[kQueriesPerBlock];
    compute_logits(block, lane_maxima);
    for (int start = 0; start < row_count; start += kLaneCount) {
      const auto get_lane_maxima = [&](int i) { return lane_maxima[min(start + i, row_count - 1)]; };
      const FloatVector<> old_maxima = block.key_start ? load_floats(max_logits_ + start) : kInitialMaxLogit;
      const FloatVector<> maxima = fmaxf(reduce_inputs_to_lanes(get_lane_maxima, kMaxOp), old_maxima);
      store_floats(max_logits_ + start, maxima);
      store_floats(rescale_factors + start, approximate_exp2(fmaxf(old_maxima - maxima, -50.f)));
    }
    for (int row = 0; row < row_count; ++row) {
      float* logits = scores + row * kScorePitch;
      const float max_logit = max_logits_[row];
      FloatVector<> sums = block.key_start ? lane_sums_[row] * rescale_factors[row] : 0.f;
      const auto exponentiate_span = [&](int start, auto vector_count) {
        const auto numerators = compute_numerators(load_floats<vector_count>(logits + start) - max_logit);
        store_floats(logits + start, numerators);
        CAMOQUANT_UNROLL
        for (int i = 0; i < decltype(vector_count)::value; ++i) sums += numerators[i];
      };
      int start = 0;
      for (; start + 4 * kLaneCount <= padded_key_count; start += 4 * kLaneCount)
        exponentiate_span(start, Constant<4>());
      if (start < padded_key_count)
        dispatch_count<3>((padded_key_count - start) / kLaneCount,
                          [&](auto vector_count) { exponentiate_span(start, vector_count); });
      lane_sums_[row] = sums;
    }
  }

  // Writes the reciprocal of each of `row_count` denominators, rounded up to kLaneCount, to `factors`. A row whose
  // logits are all -inf gets 0 if a mask can cause that, and otherwise NaN, because its query has overflowed.
  void compute_output_factors(int row_count, float* factors) const {
    const FloatVector<> empty_row_factor = params_.addend || params_.row_bias ? 0.f : NAN;
    for (int start = 0; start < row_count; start += kLaneCount) {
      const FloatVector<> sums =
          reduce_inputs_to_lanes([&](int i) { return lane_sums_[min(start + i, row_count - 1)]; }, kAddOp);
      store_vector(factors + start, sums[0] < 0.5f ? empty_row_factor[0] : 1.f / sums[0]);
    }
  }

 private:
  const AttentionParams& attention_;
  const ScoreParams& params_;
  alignas(64) float max_logits_[kQueriesPerBlock];
  FloatVector<> lane_sums_[kQueriesPerBlock];
  bool has_mask_ = false;  // Whether the constant mask of these queries has a nonzero element.

  // Replaces each vector of a row with get_logits(scores, start, element_count), and returns each lane's maximum. The
  // padding becomes -inf.
  template <bool kChangesScores = true, class GetLogits>
  CAMOQUANT_INLINE FloatVector<> convert_row(int row, int key_count, GetLogits get_logits) {
    float* row_scores = scores + row * kScorePitch;
    FloatVector<> maxima = -INFINITY, other_maxima = -INFINITY;  // Alternating halves the dependency chain.
    for_each_vector(key_count, [&](int start, auto element_count) {
      const FloatVector<> logits =
          mask_tail(get_logits(load_floats(row_scores + start), start, element_count), element_count, -INFINITY);
      if (kChangesScores || element_count != kFullCount) store_floats(row_scores + start, logits);
      maxima = std::exchange(other_maxima, fmaxf(logits, maxima));
    });
    return fmaxf(maxima, other_maxima);
  }

  CAMOQUANT_INLINE void compute_logits(const ScoreBlock block, FloatVector<>* lane_maxima) {
    if (params_.bias) return add_constant_tables(block, lane_maxima);
    if (params_.addend) return add_dynamic_table(block, lane_maxima);
    if (params_.row_bias) return add_grid_bias(block, lane_maxima);
    for (int row = 0; row < block.row_count; ++row)
      lane_maxima[row] =
          convert_row<false>(row, block.key_count, [](FloatVector<> values, int, int) { return values; });
  }

  CAMOQUANT_INLINE void add_constant_tables(const ScoreBlock block, FloatVector<>* lane_maxima) {
    const int64_t query_count = attention_.query.token_count, key_count = attention_.key.token_count;
    const auto make_table = [&](const void* values, int matrix_count) {
      return AddendTable<Half>{static_cast<const Half*>(values), matrix_count * query_count, key_count};
    };
    const auto bias = make_table(params_.bias, attention_.head_count);
    const auto mask = make_table(params_.mask, params_.window_count);
    const int64_t window_index = block.sequence_index % params_.window_count;
    const Half* bias_row = bias.get_row(block.head_index * query_count + block.query_start) + block.key_start;
    const Half* mask_row = mask.get_row(window_index * query_count + block.query_start) + block.key_start;
    if (block.key_start == 0)  // Most windows have a mask of zeros, in which each element equals the next.
      has_mask_ = *mask_row || std::memcmp(mask_row, mask_row + 1, (block.row_count * key_count - 1) * sizeof(Half));
    const bool has_mask = has_mask_;
    for (int row = 0; row < block.row_count; ++row, bias_row += key_count, mask_row += key_count) {
      lane_maxima[row] = convert_row(row, block.key_count, [&](FloatVector<> values, int start, auto element_count) {
        FloatVector<> addends = bias.load_addends(bias_row + start, element_count);
        if (has_mask) addends += mask.load_addends(mask_row + start, element_count);
        return fmaf(addends, kLog2E, values);
      });
    }
  }

  CAMOQUANT_INLINE void add_dynamic_table(const ScoreBlock block, FloatVector<>* lane_maxima) {
    const int64_t head_count = params_.addend_head_count, query_count = params_.addend_query_count;
    const AddendTable<float> table = {params_.addend, attention_.sequence_count * head_count * query_count,
                                      attention_.key.token_count};
    const int64_t row_start = (block.sequence_index * head_count + min(block.head_index, head_count - 1)) * query_count;
    for (int row = 0; row < block.row_count; ++row) {
      const float* addends = table.get_row(row_start + min(block.query_start + row, query_count - 1)) + block.key_start;
      lane_maxima[row] = convert_row(row, block.key_count, [&](FloatVector<> values, int start, auto element_count) {
        return add_dynamic_addend(values, table.load_addends(addends + start, element_count));
      });
    }
  }

  CAMOQUANT_INLINE void add_grid_bias(const ScoreBlock block, FloatVector<>* lane_maxima) {
    const int64_t query_count = attention_.query.token_count, head_count = attention_.head_count;
    const int64_t row_count = attention_.sequence_count * head_count * query_count;
    const int64_t row_start = (block.sequence_index * head_count + block.head_index) * query_count + block.query_start;
    const int width = params_.key_column_count, start_row = block.key_start / width,
              start_column = block.key_start % width;
    const AddendTable<Half> row_bias = {static_cast<const Half*>(params_.row_bias), row_count, params_.key_row_count},
                            column_bias = {static_cast<const Half*>(params_.column_bias), row_count, width};
    for (int row = 0; row < block.row_count; ++row) {
      float addends[kKeysPerBlock + kLaneCount];
      const Half *row_term = row_bias.get_row(row_start + row) + start_row,
                 *column_terms = column_bias.get_row(row_start + row);
      for (int start = 0, column = start_column; start < block.key_count; start += width - column, column = 0) {
        const float term = _cvtsh_ss(*row_term++);
        for_each_vector(min(width - column, block.key_count - start), [&](int offset, auto element_count) {
          store_floats(addends + start + offset,
                       column_bias.load_addends(column_terms + column + offset, element_count) + term);
        });
      }
      lane_maxima[row] = convert_row(row, block.key_count, [&](FloatVector<> values, int start, auto) {
        return add_dynamic_addend(values, load_floats(addends + start));
      });
    }
  }
};

}  // namespace
}  // namespace camoquant::cpu
