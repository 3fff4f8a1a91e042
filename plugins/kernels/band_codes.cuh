// The last step of a band quantizer, for any kernel that holds a transformed tile in shared memory (dct.cuh):
//
//   codes[tile, band, c] = quantize_band(values[band][c])
//
//                 <- the tile's channels ->
//   band 0        |  t0  |  t1  |  t2  |  t3  |      A thread quantizes and stores 8 channels of one band at a time.
//   band 1        |  t4  |  t5  |  t6  |  t7  |
#pragma once

#include "band_kernels.h"
#include "code_packing.cuh"
#include "dct.cuh"

namespace camoquant {

// The smoothing of 8 channels, which precedes the DCT. It gives zeros for the channels past the end.
struct ChannelSmoother {
  FloatVector mean, scale;

  __device__ __forceinline__ ChannelSmoother(const BandQuantizerParams& quantizer, int channel_index)
      : mean(load_padded_vector(quantizer.smoothing_table, channel_index, quantizer.channels)),
        scale(load_padded_vector(quantizer.smoothing_table + quantizer.channels, channel_index, quantizer.channels)) {}

  __device__ __forceinline__ void store_smoothed(float* destination, FloatVector vector) const {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) vector[i] = (vector[i] - mean[i]) * scale[i];
    store_floats(destination, vector);
  }
};

// The per-band tables of a quantizer, in shared memory.
struct SharedBandTables {
  StaticQuantizer<float> quantizers[kMaxTileTokens];
  int band_indices[kMaxTileTokens];

  // A barrier must precede store_codes.
  __device__ __forceinline__ void load_tables(const BandQuantizerParams& quantizer) {
    const int band_count = quantizer.bands.band_count;
    for (int band_index = threadIdx.x; band_index < band_count; band_index += blockDim.x) {
      quantizers[band_index] =
          load_static_quantizer([&](int row) { return quantizer.quant_table[row * band_count + band_index]; });
      band_indices[band_index] = quantizer.bands.indices[band_index];
    }
  }

  // Writes the codes of `dct_tile`, which holds 8 << log2_vector_count channels from `channel_start` of the tile
  // `tile_index`. The block with channel 0 also writes the row scales.
  __device__ __forceinline__ void store_codes(const BandQuantizerParams& quantizer,
                                              const SharedDctTile<DctDirection::kForward>& dct_tile, int tile_index,
                                              int channel_start, int log2_vector_count) const {
    const int band_count = quantizer.bands.band_count, row_start = tile_index * band_count,
              padded_channel_count = pad_channel_count(quantizer.channels);
    const int offset = (threadIdx.x & ((1 << log2_vector_count) - 1)) * kVectorSize,
              channel_index = channel_start + offset;
    for (int band_index = threadIdx.x >> log2_vector_count;
         band_index < band_count && channel_index < padded_channel_count;
         band_index += blockDim.x >> log2_vector_count) {
      const StaticQuantizer<float> band_quantizer = quantizers[band_index];
      FloatVector vector = load_floats<kVectorSize>(dct_tile.get_band_values(band_indices[band_index]) + offset);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) vector[i] = band_quantizer.compute_biased_code(vector[i]);
      *reinterpret_cast<CodeVector*>(
          gpu::offset_pointer(quantizer.codes.codes + channel_index, row_start + band_index, padded_channel_count)) =
          zero_padding_codes(pack_low_bytes(vector), channel_index, quantizer.channels);
    }
    for (int band_index = threadIdx.x; band_index < band_count && channel_start == 0; band_index += blockDim.x)
      quantizer.codes.row_scale[row_start + band_index] = quantizers[band_index].get_code_scale();
  }
};

}  // namespace camoquant
