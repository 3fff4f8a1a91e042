// The 2-D DCT, or its inverse, of one tile in shared memory. For each channel, Y = V * X * H^T, where V and H are the
// vertical and horizontal 1-D transform matrices.
//
//   Shared memory: values[y][get_row_pitch(width)][channel_count + 4] floats
//
//   Square tiles of 7, 8 or 12, FP32 butterflies (butterfly.h). A thread transforms 2 channels of one line.
//     pass 0:  x -> -> ->  (each row)     barrier     pass 1:  y | | |  (each column)
//
//   Other tiles, padded to 16 x 16, TF32 mma.m16n8k8. A warp transforms 4 channels, in 2 halves of 8 columns.
//     intermediate[16 x 8] = V[16 x 16] * X[16 x 8]             2 iterations along k
//     Y^T[16 x 16] += H[16 x 8] * intermediate^T[8 x 16]        2 tiles along n
//
// The accumulator fragment of the first multiplication is the B fragment of the second, so no shuffle is needed.
#pragma once

#include <algorithm>

#include "butterfly.h"
#include "vector.cuh"

namespace camoquant {

constexpr int kMaxTileTokens = kMaxDctSize * kMaxDctSize;

// Floats as sums of two TF32 values. Three TF32 multiplications then approach FP32 accuracy, so that rounding errors do
// not change the codes.
template <int kElementCount>
struct SplitTf32 {
  uint32_t high[kElementCount], low[kElementCount];

  __device__ __forceinline__ void set_value(int index, float value) {
    high[index] = bit_cast<uint32_t>(value) & 0xffffe000u;
    low[index] = bit_cast<uint32_t>(value - bit_cast<float>(high[index]));
  }
};

__device__ __forceinline__ void run_mma_3xtf32(float (&accumulators)[4], const SplitTf32<4>& fragment_a, float b_value0,
                                               float b_value1) {
  SplitTf32<2> fragment_b;
  fragment_b.set_value(0, b_value0), fragment_b.set_value(1, b_value1);
  gpu::run_mma_tf32(accumulators, fragment_a.low, fragment_b.high);
  gpu::run_mma_tf32(accumulators, fragment_a.high, fragment_b.low);
  gpu::run_mma_tf32(accumulators, fragment_a.high, fragment_b.high);
}

// A view of the two transform matrices and of `channel_count` values per token. The pitches avoid bank conflicts.
template <DctDirection kDirection>
class SharedDctTile {
  static constexpr int kMatrixSize = kMaxDctSize * kMaxDctSize;

 public:
  static constexpr int get_row_pitch(int width) { return round_up(width + 2, 4) - 2; }
  static constexpr int get_value_bytes(const BandParams& bands, int channel_count) {
    return bands.tile_shape[0] * get_row_pitch(bands.tile_shape[1]) * (channel_count + 4) * sizeof(float);
  }
  static constexpr int kMatrixBytes = 2 * kMatrixSize * sizeof(float);

  // Writes the matrices. A barrier must precede their first use.
  __device__ __forceinline__ SharedDctTile(const BandParams& bands, void* matrices, void* values, int channel_count)
      : bands_(bands),
        matrices_(static_cast<float*>(matrices)),
        values_(static_cast<float*>(values)),
        channel_count_(channel_count),
        width_reciprocal_(65536 * gpu::approximate_reciprocal(bands.tile_shape[1]) + 1.5f) {
    for (int entry_index = threadIdx.x; entry_index < 2 * kMatrixSize && !has_butterfly(); entry_index += blockDim.x) {
      const int extent = entry_index < kMatrixSize ? bands.tile_shape[0] : bands.tile_shape[1],
                output_index = entry_index / kMaxDctSize % kMaxDctSize, input_index = entry_index % kMaxDctSize;
      const int band_index = kDirection == DctDirection::kForward ? output_index : input_index,
                sample_index = output_index + input_index - band_index;
      // Reduces the angle to [-pi, pi], where __cosf is accurate enough.
      const float phase = band_index * (2 * sample_index + 1), period = 4 * extent,
                  inverse_period = gpu::approximate_reciprocal(period);
      const float angle =
          (phase - rintf(phase * inverse_period) * period) * inverse_period * static_cast<float>(2 * M_PI);
      matrices_[entry_index] =
          max(output_index, input_index) < extent ? rsqrtf(band_index ? period / 8 : period / 4) * __cosf(angle) : 0.f;
    }
  }

  __device__ __forceinline__ int get_token_count() const { return bands_.tile_shape[0] * bands_.tile_shape[1]; }

  // Returns the channels of the token or band with row-major `index` in the tile.
  __device__ __forceinline__ float* get_values(int index) const { return get_values(get_y(index), get_x(index)); }

  // Clamps `index`, so that a corrupt band table cannot address memory outside the tile.
  __device__ __forceinline__ float* get_band_values(int index) const {
    return get_values(min(max(index, 0), get_token_count() - 1));
  }

  // Returns the index in the batch of the tile's top left token.
  __device__ __forceinline__ int get_token_start(unsigned tile_index) const {
    const unsigned tiles_per_row = bands_.shape.width / bands_.tile_shape[1];
    return tile_index / tiles_per_row * bands_.tile_shape[0] * bands_.shape.width +
           tile_index % tiles_per_row * bands_.tile_shape[1];
  }
  __device__ __forceinline__ int get_token_offset(int index) const {
    return get_y(index) * bands_.shape.width + get_x(index);
  }

  __device__ __forceinline__ void clear_values() const {
    for (int i = threadIdx.x * 4; i < get_value_bytes(bands_, channel_count_) / 4; i += blockDim.x * 4)
      store_floats(values_ + i, AlignedArray<float, 4>{});
  }

  // Transforms the tile in place, with a barrier before and after. All threads of the block must call it.
  __device__ __forceinline__ void apply_dct() const {
    __syncthreads();
    if (!has_butterfly())
      apply_dct_with_mma();
    else if (bands_.tile_shape[0] == 7)
      apply_dct_with_butterflies<7>();
    else if (bands_.tile_shape[0] == 8)
      apply_dct_with_butterflies<8>();
    else
      apply_dct_with_butterflies<12>();
    __syncthreads();
  }

 private:
  // These are the tiles of 224, 256 and 384-pixel images, which tensor cores would pad the most.
  __device__ __forceinline__ bool has_butterfly() const {
    const int extent = bands_.tile_shape[0];
    return extent == bands_.tile_shape[1] && (extent == 7 || extent == 8 || extent == 12);
  }

  template <int kExtent>
  __device__ __forceinline__ void apply_dct_with_butterflies() const {
    const int pair_count = channel_count_ / 2, log2_pair_count = __ffs(pair_count) - 1,
              x_stride = get_values(0, 1) - values_, y_stride = get_values(1, 0) - values_;
#pragma unroll 1
    for (int pass_index = 0; pass_index < 2; ++pass_index) {
      if (pass_index) __syncthreads();
      const int stride = pass_index ? y_stride : x_stride;
#pragma unroll 1
      for (int work_item = threadIdx.x; work_item < kExtent * pair_count; work_item += blockDim.x) {
        float* line_start = values_ + (work_item >> log2_pair_count) * (pass_index ? x_stride : y_stride) +
                            (work_item & (pair_count - 1)) * 2;
        float lines[2][kExtent];
#pragma unroll
        for (int i = 0; i < kExtent; ++i) {
          const AlignedArray<float, 2> pair = load_floats<2>(line_start + i * stride);
          lines[0][i] = pair[0], lines[1][i] = pair[1];
        }
        apply_line_dct<kDirection, kExtent>(lines[0]), apply_line_dct<kDirection, kExtent>(lines[1]);
#pragma unroll
        for (int i = 0; i < kExtent; ++i)
          store_floats(line_start + i * stride, AlignedArray<float, 2>{lines[0][i], lines[1][i]});
      }
    }
  }

  __device__ __forceinline__ void apply_dct_with_mma() const {
    const int quad_index = get_lane_index() / 4, lane_in_quad = get_lane_index() % 4;
    // horizontal_dct's k indices are permuted to match the accumulator layout of the first multiplication.
    SplitTf32<4> vertical_dct[2], horizontal_dct[2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* row = matrices_ + (i % 2 * 8 + quad_index) * kMaxDctSize;
      vertical_dct[i / 4].set_value(i % 4, row[i / 2 * 4 + lane_in_quad]);
      horizontal_dct[i / 4].set_value(i % 4, row[kMatrixSize + i / 4 * 8 + 2 * lane_in_quad + i / 2 % 2]);
    }
#pragma unroll 1
    for (int channel_index = get_warp_index() * 4; channel_index < channel_count_;
         channel_index += blockDim.x / kWarpSize * 4) {
      float result[4][2][4] = {};
#pragma unroll
      for (int x_half = 0; x_half < 2; ++x_half) {  // Columns outside the tile are multiplied by zero coefficients.
        AlignedArray<float, 4> inputs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          inputs[i] = load_floats<4>(get_values(min(i * 4 + lane_in_quad, bands_.tile_shape[0] - 1),
                                                min(x_half * 8 + quad_index, bands_.tile_shape[1] - 1)) +
                                     channel_index);
#pragma unroll
        for (int channel_offset = 0; channel_offset < 4; ++channel_offset) {
          float intermediate[4] = {};
#pragma unroll
          for (int k_iteration = 0; k_iteration < 2; ++k_iteration)
            run_mma_3xtf32(intermediate, vertical_dct[k_iteration], inputs[2 * k_iteration][channel_offset],
                           inputs[2 * k_iteration + 1][channel_offset]);
#pragma unroll
          for (int n = 0; n < 2; ++n)
            run_mma_3xtf32(result[channel_offset][n], horizontal_dct[x_half], intermediate[2 * n],
                           intermediate[2 * n + 1]);
        }
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int n = i / 4, register_index = i % 4, y = n * 8 + 2 * lane_in_quad + register_index % 2,
                  x = register_index / 2 * 8 + quad_index;
        if (is_in_tile(y, x))
          store_floats(get_values(y, x) + channel_index,
                       AlignedArray<float, 4>{result[0][n][register_index], result[1][n][register_index],
                                              result[2][n][register_index], result[3][n][register_index]});
      }
    }
  }

  // Divides by the tile width in 16.16 fixed point.
  __device__ __forceinline__ int get_y(int index) const { return index * width_reciprocal_ >> 16; }
  __device__ __forceinline__ int get_x(int index) const { return index - get_y(index) * bands_.tile_shape[1]; }
  __device__ __forceinline__ bool is_in_tile(int y, int x) const {
    return y < bands_.tile_shape[0] && x < bands_.tile_shape[1];
  }
  __device__ __forceinline__ float* get_values(int y, int x) const {
    return values_ + (y * get_row_pitch(bands_.tile_shape[1]) + x) * (channel_count_ + 4);
  }

  const BandParams& bands_;
  float *matrices_, *values_;
  int channel_count_, width_reciprocal_;
};

}  // namespace camoquant
