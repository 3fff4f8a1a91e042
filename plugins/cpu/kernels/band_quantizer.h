// The arithmetic of DctBandQuantize on one tile, for any kernel that has the tile's tokens in memory:
//
//   codes[tile, band, :] = quantize_band(DCT((x[tile] - mean) * smoothing_scale)[band, :])
//
//              | slice: 2 registers | slice | ...      A slice of the whole tile stays in the L1 cache:
//   token 0    |                    |       |
//   token 1    |                    |       |          tokens --smooth--> values --DCT--> bands --quantize--> codes
#pragma once

#include "band_arguments.h"
#include "dct.h"
#include "memory.h"

namespace camoquant::cpu {
namespace {

// The tokens of one tile. The pitches count elements.
template <class T>
struct TileView {
  const T* data;
  int64_t token_pitch, line_pitch;
};

constexpr int kSliceVectors = 2;
using SliceVector = FloatVector<kSliceVectors>;

// Quantizes `channel_count` channels from `channel_start` of the tile `tile_index`. `tile` starts at that channel,
// which is a multiple of kCodeAlignment. The range with the last channel also writes the padding and the row scales.
template <class T>
__attribute__((noinline)) void quantize_tile(const TileView<T> tile, const BandQuantizerParams quantizer,
                                             int64_t tile_index, int channel_start, int channel_count) {
  const TileDct<DctDirection::kForward> dct(quantizer.bands);
  const int height = quantizer.bands.tile_shape[0], width = quantizer.bands.tile_shape[1],
            band_count = quantizer.bands.band_count;
  const int64_t pitch = pad_channel_count(quantizer.channels);
  int8_t* const tile_codes = quantizer.codes.codes + tile_index * band_count * pitch;
  const auto load_band_quantizer = [&](int band_index, auto type_tag) __attribute__((always_inline)) {
    return load_static_quantizer(
        [&](int row) { return decltype(type_tag)(quantizer.quant_table[row * band_count + band_index]); });
  };
  SliceVector values[kMaxDctSize * kMaxDctSize];
  for_each_vector<kSliceVectors>(channel_count, [&](int offset, auto element_count) __attribute__((always_inline)) {
    const float* smoothing_table = quantizer.smoothing_table + channel_start + offset;
    const SliceVector mean = load_floats<kSliceVectors>(smoothing_table, element_count),
                      smoothing_scale = load_floats<kSliceVectors>(smoothing_table + quantizer.channels, element_count);
    for (int y = 0; y < height; ++y) {
      const T* token = tile.data + y * tile.line_pitch + offset;
      for (int x = 0; x < width; ++x, token += tile.token_pitch) {
        // The hardware prefetcher does not follow this many streams.
        __builtin_prefetch(token + 2 * kCacheLineBytes / sizeof(T), 0, 2);
        values[y * width + x] = (load_floats<kSliceVectors>(token, element_count) - mean) * smoothing_scale;
      }
    }
    dct.apply_dct(values);
    int8_t* codes = tile_codes + channel_start + offset;
    for (int band_index = 0; band_index < band_count; ++band_index, codes += pitch) {
      __builtin_prefetch(codes + kCacheLineBytes, 1);
      const SliceVector biased_codes =
          load_band_quantizer(band_index, SliceVector()).compute_biased_code(values[dct.get_band_index(band_index)]);
      CAMOQUANT_UNROLL
      for (int i = 0; i < kSliceVectors; ++i)
        if (i * kLaneCount < element_count) store_codes(codes + i * kLaneCount, biased_codes[i]);
    }
  });
  for (int band_index = 0; band_index < band_count && channel_start + channel_count == quantizer.channels;
       ++band_index) {
    std::fill(tile_codes + band_index * pitch + quantizer.channels, tile_codes + (band_index + 1) * pitch, 0);
    quantizer.codes.row_scale[tile_index * band_count + band_index] =
        load_band_quantizer(band_index, 0.f).get_code_scale();
  }
}

}  // namespace
}  // namespace camoquant::cpu
