// The preprocessing of BalancedQuantize: y = H * ((x - mean) * smoothing_scale), where H is a block-diagonal,
// unnormalized Hadamard matrix with blocks of up to 32 channels.
//
//   channel    0 .. 7 | 8 .. 15 | 16 .. 23 | 24 .. 31
//   lane          0   |    1    |    2     |    3        butterfly distances 1, 2, 4: within a lane's registers
//                                                        distances 8, 16: shuffles with lane ^ 1 and lane ^ 2
#pragma once

#include "register_tile.cuh"

namespace camoquant {

static_assert(kBalancedGroupSize == kFastPathGroupSize);

// Transforms each block of `rotation_size` channels in place. All lanes of the warp must call it.
__device__ __forceinline__ void apply_hadamard(FloatVector& vector, int rotation_size) {
#pragma unroll
  for (int distance = 1; distance < kBalancedGroupSize; distance *= 2) {
    if (distance >= rotation_size) break;
    const float sign = get_lane_index() & distance / kVectorSize ? -1.f : 1.f;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      if (distance >= kVectorSize) {
        vector[i] = fmaf(sign, vector[i], __shfl_xor_sync(kFullWarpMask, vector[i], distance / kVectorSize));
      } else if (!(i & distance)) {
        const float low = vector[i], high = vector[i + distance];
        vector[i] = low + high, vector[i + distance] = low - high;
      }
    }
  }
}

// `channel_start` is the token's offset in its row of codes. Padding stays zero.
template <class Tile>
__device__ __forceinline__ void smooth_and_rotate(Tile& tile, const QuantizerParams& quantizer, int channel_start) {
  tile.for_each_vector([&](int index) {
    if (index % 2) __syncwarp();  // Keeps the compiler from hoisting all table loads, which spills registers.
    const auto load_table_row = [&](int row) {
      const float* table_row = quantizer.smoothing_table + row * quantizer.channels + channel_start;
      return Tile::kIsFastPath ? load_floats<kVectorSize>(table_row + tile.get_channel(index))
                               : load_padded_vector(table_row, tile.get_channel(index), tile.layout.channel_count);
    };
    const FloatVector mean = load_table_row(0), smoothing_scale = load_table_row(1);
    FloatVector& vector = tile.vectors[index];
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) vector[i] = (vector[i] - mean[i]) * smoothing_scale[i];
    apply_hadamard(vector, quantizer.rotation.size);
  });
}

}  // namespace camoquant
