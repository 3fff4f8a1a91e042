// Producers of FP32 rows for a quantizer or for an FP16 output. TokenRowSource computes
//
//   row = concatenate((x - mean) * rsqrt(variance + epsilon) * gamma + beta for each token x of the patch)
//
//   all rows    | task: about 16,384 elements              | task ...
//   task        | block: about 4,096 elements | block ...  |      a block is consumed while it is in the L1 cache
//   row         | channels, one per lane | zeros to pitch |
#pragma once

#include "cross_lane.h"
#include "memory.h"
#include "partition.h"

namespace camoquant::cpu {
namespace {

constexpr int kElementsPerBlock = 4096;

class RowSource {
 public:
  const int64_t row_count;
  const int channel_count, min_fill_row_count;

  // Writes `range_row_count` rows from `row_start` to `values`. Elements from `channel_count` to `pitch` are undefined.
  virtual void fill_rows(int64_t row_start, int range_row_count, float* values, int pitch) const = 0;

  // Calls callback(row_start, row_count, values) for each block of the range. Rows are zero from `channel_count` to
  // `pitch`.
  template <class Callback>
  void for_each_block(int64_t row_start, int range_row_count, int pitch, Callback callback) const {
    const int block_row_count = max(kElementsPerBlock / pitch, 1);
    const Partition fill_ranges(range_row_count, max(block_row_count, min_fill_row_count));
    for (int64_t range_index = 0; range_index < fill_ranges.get_range_count(); ++range_index) {
      const int64_t fill_start = row_start + fill_ranges.get_start(range_index);
      const int length = fill_ranges.get_length(range_index);
      float* values = get_scratch(ScratchSlot::kValuesPrimary, static_cast<size_t>(length) * pitch);
      fill_rows(fill_start, length, values, pitch);
      for (int row = 0; row < length && channel_count < pitch; ++row)
        for_each_vector(pitch - channel_count, [&](int offset, auto element_count) {
          store_floats(values + row * pitch + channel_count + offset, FloatVector<>(0.f), element_count);
        });
      for (int row = 0; row < length; row += block_row_count)
        callback(fill_start + row, min(block_row_count, length - row), values + row * pitch);
    }
  }

  Partition partition_rows(int64_t range_row_count, const ThreadPool& thread_pool) const {
    return {range_row_count, max(kElementsPerTask / round_up(channel_count, kLaneCount), min_fill_row_count) /
                                 thread_pool.task_size_divisor};
  }

 protected:
  RowSource(int64_t row_count, int channel_count, int min_fill_row_count = 1)
      : row_count(row_count), channel_count(channel_count), min_fill_row_count(min_fill_row_count) {}
};

// The LayerNorm statistics of consecutive tokens, in scratch memory.
struct Moments {
  float *means, *inverse_stddevs;

  Moments(ScratchSlot slot, int64_t token_count)
      : means(get_scratch(slot, 2 * token_count)), inverse_stddevs(means + token_count) {}

  // `input` points to token `token_start`.
  template <class T>
  __attribute__((flatten)) void compute_moments(const T* input, int64_t token_start, int token_count, int channel_count,
                                                float epsilon) const {
    const auto reduce_tokens = [&](float* results, auto compute_term, auto finalize_mean) {
      const auto sum_token = [&](int64_t token_index) {
        FloatVector<> partial_sum = 0.f, alternate_partial_sum = 0.f;
        for_each_vector(channel_count, [&](int offset, auto element_count) {
          partial_sum += mask_tail(
              compute_term(token_index, load_floats(input + token_index * channel_count + offset, element_count)),
              element_count, 0.f);
          std::swap(partial_sum, alternate_partial_sum);
        });
        return partial_sum + alternate_partial_sum;
      };
      reduce_rows(token_count, sum_token, kAddOp, results);
      for (int token_index = 0; token_index < token_count; ++token_index)
        results[token_index] = finalize_mean(results[token_index] * (1.f / channel_count));
    };
    const auto compute_squared_deviation = [token_means = means + token_start](int64_t token_index,
                                                                               FloatVector<> values) {
      return (values - token_means[token_index]) * (values - token_means[token_index]);
    };
    reduce_tokens(
        means + token_start, [](int64_t, FloatVector<> values) { return values; }, [](float mean) { return mean; });
    reduce_tokens(inverse_stddevs + token_start, compute_squared_deviation,
                  [=](float variance) { return 1.f / sqrtf(variance + epsilon); });
  }

  CAMOQUANT_INLINE auto make_normalizer(int64_t token_index) const {
    return [mean = means[token_index], inverse_stddev = inverse_stddevs[token_index]](
               FloatVector<> values, FloatVector<> gamma, FloatVector<> beta) {
      return (values - mean) * inverse_stddev * gamma + beta;
    };
  }
};

// Applies the LayerNorm of `tokens` to `token_count` consecutive tokens at `input`. Results are `pitch` apart.
template <class T>
void normalize_tokens(const TokenInput& tokens, const T* input, int token_count, float* values, int pitch) {
  const int token_channel_count = tokens.channels;
  const float* norm_table = tokens.norm_table;
  const Moments moments(ScratchSlot::kTablesPrimary, token_count);
  moments.compute_moments(input, 0, token_count, token_channel_count, tokens.epsilon);
  for (int token_index = 0; token_index < token_count; ++token_index, input += token_channel_count, values += pitch) {
    const auto normalize_values = moments.make_normalizer(token_index);
    for_each_vector(token_channel_count, [&](int offset, auto element_count) {
      store_floats(
          values + offset,
          normalize_values(load_floats(input + offset, element_count), load_floats(norm_table + offset, element_count),
                           load_floats(norm_table + token_channel_count + offset, element_count)),
          element_count);
    });
  }
}

// Each row is a patch of tokens, after their optional LayerNorm.
class TokenRowSource final : public RowSource {
 public:
  TokenRowSource(const TokenInput& tokens, const int32_t (&patch)[2])
      : RowSource(tokens.shape.get_token_count() / (patch[0] * patch[1]), tokens.channels * patch[0] * patch[1]),
        tokens_(tokens),
        patch_height_(patch[0]),
        patch_width_(patch[1]) {}

  void fill_rows(int64_t row_start, int row_count, float* values, int pitch) const override {
    dispatch_data_type(tokens_.data_type, [&](auto* type_tag) {
      const auto* input = static_cast<const std::remove_pointer_t<decltype(type_tag)>*>(tokens_.data);
      const int64_t token_channel_count = tokens_.channels, feature_map_width = tokens_.shape.width;
      if (patch_height_ * patch_width_ == 1)
        return load_tokens(input + row_start * token_channel_count, row_count, values, pitch);
      for (int64_t row = row_start; row < row_start + row_count; ++row, values += pitch) {
        const int64_t token_start = get_tile_token_start(row, patch_height_, patch_width_, feature_map_width);
        for (int y = 0; y < patch_height_; ++y)
          load_tokens(input + (token_start + y * feature_map_width) * token_channel_count, patch_width_,
                      values + y * patch_width_ * token_channel_count, token_channel_count);
      }
    });
  }

 private:
  template <class T>
  void load_tokens(const T* input, int token_count, float* values, int pitch) const {
    if (tokens_.norm_table) return normalize_tokens(tokens_, input, token_count, values, pitch);
    const int token_channel_count = tokens_.channels;
    if (pitch == token_channel_count) return copy_row(input, values, token_count * pitch);
    for (int token_index = 0; token_index < token_count; ++token_index)
      copy_row(input + token_index * token_channel_count, values + token_index * pitch, token_channel_count);
  }

  TokenInput tokens_;
  int patch_height_, patch_width_;
};

void write_rows(const RowSource& source, Half* output, ThreadPool& thread_pool) {
  const Partition tasks = source.partition_rows(source.row_count, thread_pool);
  thread_pool.parallel_for(tasks.get_range_count(), [&](int64_t task_index) {
    source.for_each_block(tasks.get_start(task_index), tasks.get_length(task_index), source.channel_count,
                          [&](int64_t row_start, int row_count, float* values) {
                            copy_row(values, output + row_start * source.channel_count,
                                     row_count * source.channel_count);
                          });
  });
}

}  // namespace
}  // namespace camoquant::cpu
