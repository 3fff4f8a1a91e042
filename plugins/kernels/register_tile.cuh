// One token in the registers of adjacent threads, and its LayerNorm: y = (x - mean) * rsqrt(variance + epsilon) * gamma
// + beta.
//
// Each cell is the index of an 8-channel vector in the token. For 8 lanes with 2 vectors each:
//
//                 general path                  fast path, kInterleaveLanes = 4
//   lane          0  1  2  3  4  5  6  7        0  1  2  3  4  5  6  7
//   vectors[0]    0  1  2  3  4  5  6  7        0  1  2  3  8  9 10 11
//   vectors[1]    8  9 10 11 12 13 14 15        4  5  6  7 12 13 14 15
#pragma once

#include "vector.cuh"

namespace camoquant {

constexpr int kTargetVectorsPerLane[kQuantizeTacticCount] = {1, 2, kMaxVectorsPerLane};
constexpr int kFastPathGroupSize = kFastPathGroupLanes * kVectorSize;
static_assert(kMaxWarpChannelCount == kWarpSize * kMaxVectorsPerLane * kVectorSize);

// Maps a token's 8-channel vectors to get_lane_count() threads, each with up to `vectors_per_lane` vectors at a time. A
// longer token takes `pass_count` passes. `fast_path_vector_count` is vectors_per_lane on the fast path, else 0.
struct ThreadLayout {
  int channel_count, padded_channel_count, log2_lane_count, vectors_per_lane, pass_count, fast_path_vector_count;

  // Selects the minimum lane count within the bounds that covers `padded_channel_count` with `target_vector_count`
  // vectors per lane.
  ThreadLayout(int channel_count, int padded_channel_count, int min_lane_count, int max_lane_count,
               int target_vector_count, bool is_fast_path_eligible, int interleave_lane_count = kFastPathGroupLanes)
      : channel_count(channel_count), padded_channel_count(padded_channel_count), log2_lane_count(0) {
    while (get_lane_count() < min_lane_count ||
           (get_lane_count() < max_lane_count &&
            get_lane_count() * target_vector_count * kVectorSize < padded_channel_count))
      ++log2_lane_count;
    const int required_vector_count = ceil_div(padded_channel_count, get_lane_count() * kVectorSize);
    vectors_per_lane = required_vector_count < kMaxVectorsPerLane ? required_vector_count : kMaxVectorsPerLane;
    pass_count = ceil_div(required_vector_count, kMaxVectorsPerLane);
    fast_path_vector_count = is_fast_path_eligible && get_lane_count() >= interleave_lane_count &&
                                     channel_count == padded_channel_count &&
                                     padded_channel_count == get_lane_count() * vectors_per_lane * kVectorSize
                                 ? vectors_per_lane
                                 : 0;
  }

  constexpr int get_lane_count() const { return 1 << log2_lane_count; }
  __device__ __forceinline__ int get_token_in_block() const { return threadIdx.x >> log2_lane_count; }
  __device__ __forceinline__ int get_lane_in_token() const { return threadIdx.x & (get_lane_count() - 1); }
};

// Returns whether the row map of `tokens`, if there is one, keeps each vector contiguous and aligned.
constexpr bool has_vector_segments(const TokenInput& tokens) {
  return !tokens.map.table || tokens.map.segment_size.value % kVectorSize == 0;
}

struct Moments {
  float mean, inverse_stddev;

  __device__ __forceinline__ void normalize_vector(FloatVector& vector, const float* norm_table,
                                                   int channel_count) const {
    const FloatVector gamma = load_floats<kVectorSize>(norm_table),
                      beta = load_floats<kVectorSize>(norm_table + channel_count);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) vector[i] = (vector[i] - mean) * inverse_stddev * gamma[i] + beta[i];
  }
};

// One thread's vectors of one pass over a token. Channels past the end are zero.
//
// On the fast path, the token is FP16 and each lane has exactly kFastPathVectors vectors. All offsets are then
// compile-time constants, which halves the instruction count. kFastPathVectors = 0 selects the general path.
template <int kFastPathVectors, int kInterleaveLanes = kFastPathGroupLanes>
class RegisterTile {
 public:
  static constexpr bool kIsFastPath = kFastPathVectors > 0;
  static constexpr int kCapacity = kIsFastPath ? kFastPathVectors : kMaxVectorsPerLane;
  const ThreadLayout& layout;
  FloatVector vectors[kCapacity];

  __device__ __forceinline__ RegisterTile(const ThreadLayout& layout, int pass_index)
      : layout(layout),
        channel_start_(
            kIsFastPath ? (layout.get_lane_in_token() / kInterleaveLanes * kFastPathVectors * kInterleaveLanes +
                           layout.get_lane_in_token() % kInterleaveLanes) *
                              kVectorSize
                        : ((pass_index * kMaxVectorsPerLane << layout.log2_lane_count) + layout.get_lane_in_token()) *
                              kVectorSize) {}

  __device__ __forceinline__ int get_channel(int index) const {
    return channel_start_ +
           index * (kIsFastPath ? kInterleaveLanes * kVectorSize : kVectorSize << layout.log2_lane_count);
  }
  __device__ __forceinline__ bool is_in_range(int index, int channel_end) const {
    return kIsFastPath || get_channel(index) < channel_end;
  }

  template <class Callback>
  __device__ __forceinline__ void for_each_vector(Callback callback) const {
#pragma unroll
    for (int index = 0; index < kCapacity; ++index) {
      if (!kIsFastPath && index >= layout.vectors_per_lane) break;
      callback(index);
    }
  }

  // Requires a multiple of 8 channels. All loads are issued before the first conversion, to overlap their latencies.
  template <class T>
  __device__ __forceinline__ void load_aligned_token(const T* token_data) {
    PackedWords<T, kVectorSize> words[kCapacity] = {};
#pragma unroll
    for (int index = 0; index < kCapacity; ++index)
      if (is_in_range(index, layout.channel_count))
        words[index] = load_words<kVectorSize>(token_data + get_channel(index));
    for_each_vector([&](int index) { vectors[index] = convert_to_floats<T>(words[index]); });
  }

  __device__ __forceinline__ void load_token(const TokenInput& tokens, int token_index) {
    dispatch_data_type(tokens.data, kIsFastPath ? DataType::kFloat16 : tokens.data_type, [&](const auto* data) {
      data = gpu::offset_pointer(data, token_index, layout.channel_count * sizeof(*data));
      if (kIsFastPath || layout.channel_count % kVectorSize == 0) return load_aligned_token(data);
      for_each_vector(
          [&](int index) { vectors[index] = load_padded_vector(data, get_channel(index), layout.channel_count); });
    });
  }

  // Requires segments of whole vectors. All table loads precede the data loads, to overlap their latencies.
  template <class T>
  __device__ __forceinline__ void gather_vectors(const GatheredRow& row) {
    SourceElement sources[kCapacity];
#pragma unroll
    for (int index = 0; index < kCapacity; ++index)
      sources[index] = row.find_channel(is_in_range(index, layout.channel_count) ? get_channel(index) : 0);
    PackedWords<T, kVectorSize> words[kCapacity] = {};
#pragma unroll
    for (int index = 0; index < kCapacity; ++index)
      if (is_in_range(index, layout.channel_count) && !sources[index].is_zero)
        words[index] = load_words<kVectorSize>(sources[index].template get_address<T>());
    for_each_vector([&](int index) { vectors[index] = convert_to_floats<T>(words[index]); });
  }

  template <class T>
  __device__ __forceinline__ void gather_elements(const GatheredRow& row) {
#pragma unroll 1
    for (int index = 0; index < kCapacity; ++index) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        const bool is_padding = get_channel(index) + i >= layout.channel_count;
        const SourceElement source = row.find_channel(is_padding ? 0 : get_channel(index) + i);
        vectors[0][i] = is_padding || source.is_zero ? 0.f : static_cast<float>(*source.get_address<T>());
      }
      rotate_array(vectors);
    }
  }

  // Loads `row` of the map of `tokens`. The fast path requires segments of whole vectors.
  __device__ __forceinline__ void gather_token(const TokenInput& tokens, const GatheredRow& row) {
    dispatch_data_type(tokens.data, kIsFastPath ? DataType::kFloat16 : tokens.data_type, [&](const auto* data) {
      using T = std::decay_t<decltype(*data)>;
      kIsFastPath || has_vector_segments(tokens) ? gather_vectors<T>(row) : gather_elements<T>(row);
    });
  }

  // Centers the vectors in place and returns the token's moments. The token must have a multiple of 8 channels, and fit
  // in one pass of one warp.
  __device__ __forceinline__ Moments subtract_mean(float epsilon) {
    const float inverse_channel_count = gpu::approximate_reciprocal(layout.channel_count);
    const auto compute_mean = [&](auto accumulate_value) {
      float partial_sums[2] = {};
      for_each_vector([&](int index) {
        if (!is_in_range(index, layout.channel_count)) return;
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) accumulate_value(partial_sums[i % 2], vectors[index][i]);
      });
      return reduce_sum_in_warp(partial_sums[0] + partial_sums[1], layout.get_lane_count()) * inverse_channel_count;
    };
    const float mean = compute_mean([](float& sum, float value) { sum += value; });
    const float variance = compute_mean([&](float& sum, float& value) { value -= mean, sum += value * value; });
    return {mean, rsqrtf(variance + epsilon)};
  }

  __device__ __forceinline__ void load_normalized_token(const TokenInput& tokens, int token_index) {
    bool is_zero_padding = false;
    if (tokens.map.table) {
      const GatheredRow row(tokens.map, token_index);
      is_zero_padding = tokens.map.is_after_norm & row.find_segment(0).is_zero;
      gather_token(tokens, row);
    } else {
      load_token(tokens, token_index);
    }
    normalize_token(tokens, is_zero_padding);
  }

  // Applies the LayerNorm of `tokens` to the vectors, if it has one. Vectors that are `is_zero_padding` stay zero.
  __device__ __forceinline__ void normalize_token(const TokenInput& tokens, bool is_zero_padding = false) {
    if (!tokens.norm_table) return;
    const Moments centered_moments = {0.f, subtract_mean(tokens.epsilon).inverse_stddev};
    if (is_zero_padding) return;
    for_each_vector([&](int index) {
      if (is_in_range(index, layout.channel_count))
        centered_moments.normalize_vector(vectors[index], tokens.norm_table + get_channel(index), layout.channel_count);
    });
  }

 private:
  int channel_start_;
};

// Calls `callback` with kFastPathVectors as a compile-time constant. The fast path has separate kernels, because it
// needs fewer registers.
template <bool kIsFastPath, int kVectorCount = kMaxVectorsPerLane, class Callback>
__device__ __forceinline__ void dispatch_layout(const ThreadLayout& layout, Callback callback) {
  if constexpr (kIsFastPath && kVectorCount > 1) {
    if (layout.fast_path_vector_count != kVectorCount) return dispatch_layout<true, kVectorCount - 1>(layout, callback);
  }
  callback(std::integral_constant<int, kIsFastPath ? kVectorCount : 0>());
}

template <class Callback>
__device__ __forceinline__ void dispatch_any_layout(const ThreadLayout& layout, Callback callback) {
  layout.fast_path_vector_count ? dispatch_layout<true>(layout, callback) : dispatch_layout<false>(layout, callback);
}

__device__ __forceinline__ void prefetch_norm_table(const TokenInput& tokens) {
  prefetch_table(tokens.norm_table, 2 * tokens.channels * sizeof(float));
}

__device__ __forceinline__ void prefetch_row_map(const TokenInput& tokens) {
  const RowMap& map = tokens.map;
  if (map.table) prefetch_table(map.table, map.period_row_count.value * map.segments_per_row * sizeof(int32_t));
}

}  // namespace camoquant
