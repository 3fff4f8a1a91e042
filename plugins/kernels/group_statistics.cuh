// Order statistics and standard deviation of a quantization group, for percentile clipping and DCRP.
#pragma once

#include "vector.cuh"

namespace camoquant {

// Each of a group's `lane_count` lanes holds one vector of it. All lanes of the warp must call each function.
class GroupStatistics {
 public:
  __device__ __forceinline__ GroupStatistics(const FloatVector& vector, int channel_start, int channel_count,
                                             int group_size, int lane_count)
      : vector_(vector),
        group_size_(group_size),
        lane_count_(lane_count),
        remaining_channel_count_(channel_count - channel_start),
        valid_count_(min(max(channel_count - (channel_start & -group_size), 0), group_size)) {}

  // Returns the rank-th smallest magnitude. `rank` is scaled by valid_count_ / group_size_ for a partial group. This is
  // quickselect without moving the values, because sorting them would spill registers in the fused kernels.
  __device__ __forceinline__ float get_ranked_magnitude(int rank) const {
    float lower_bound = -1.f, upper_bound = INFINITY;  // The result is in (lower_bound, upper_bound].
    while (true) {
      const float pivot = select_pivot(lower_bound, upper_bound);
      if (!__any_sync(kFullWarpMask, pivot >= 0.f)) return valid_count_ ? upper_bound : 0.f;
      float count = 0.f;
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) count += i < remaining_channel_count_ && fabsf(vector_[i]) <= pivot;
      const bool covers_rank = reduce_sum_in_warp(count, lane_count_) * group_size_ >= rank * valid_count_;
      upper_bound = covers_rank && pivot >= 0.f ? pivot : upper_bound;
      lower_bound = covers_rank ? lower_bound : fmaxf(pivot, lower_bound);
    }
  }

  __device__ __forceinline__ float compute_stddev() const {
    const float divisor = max(valid_count_, 1);
    float sum = 0.f, sum_of_squares = 0.f;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) sum += vector_[i];
    const float mean = reduce_sum_in_warp(sum, lane_count_) / divisor;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      const float centered = i < remaining_channel_count_ ? vector_[i] - mean : 0.f;
      sum_of_squares += centered * centered;
    }
    return sqrtf(reduce_sum_in_warp(sum_of_squares, lane_count_) / divisor);
  }

 private:
  // Returns the group's last magnitude that is strictly between the bounds, or -1 if there is none.
  __device__ __forceinline__ float select_pivot(float lower_bound, float upper_bound) const {
    float pivot = -1.f;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      const float magnitude = fabsf(vector_[i]);
      if (i < remaining_channel_count_ && magnitude > lower_bound && magnitude < upper_bound) pivot = magnitude;
    }
#pragma unroll 1
    for (int distance = 1; distance < lane_count_; distance *= 2) {
      const float other_pivot = __shfl_xor_sync(kFullWarpMask, pivot, distance);
      if (pivot < 0.f || (other_pivot >= 0.f && !(get_lane_index() & distance))) pivot = other_pivot;
    }
    return pivot;
  }

  const FloatVector& vector_;
  int group_size_, lane_count_, remaining_channel_count_, valid_count_;
};

}  // namespace camoquant
