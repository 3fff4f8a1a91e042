// The parameter structs of the band layers, which the CUDA and CPU kernels share.
#pragma once

#include "arguments.h"

namespace camoquant {

// The tables and the outputs of DctBandQuantize or OutputDctBandQuantize.
struct BandQuantizerParams {
  BandParams bands;
  int32_t channels;
  const float* smoothing_table;  // [2, channels]: means, then smoothing scales.
  const float* quant_table;      // [kQuantTableRows, band_count]: one static quantizer per band.
  QuantizedRows codes;           // One row per tile and band.
};

// A node that ends with DctBandQuantize.
struct BandQuantizeParams {
  TokenInput tokens;
  const float* filter_table;    // Of a Depthwise op that filters `tokens`, or null.
  ActivationParams activation;  // Follows the filter.
  BandQuantizerParams quantizer;
};

// A node that starts with LowBitBandGemm.
struct BandGemmParams {
  QuantizedRows codes;
  BandParams bands;
  MatmulParams matmul;
  const int32_t* row_destinations;       // [height * width]: the table of ScatterRows, or null.
  BandQuantizerParams output_quantizer;  // Replaces matmul.output, unless its tables are null.

  constexpr bool has_output_quantizer() const { return output_quantizer.quant_table; }
  constexpr int get_image_row_count() const { return bands.shape.height * bands.shape.width; }

  // Returns the row of the output and of the residual for a token. Both count from the start of the image. The result
  // is clamped, so that a corrupt table cannot address memory outside the image.
  constexpr int get_output_row(int token_index) const {
    if (!row_destinations) return token_index;
    const uint32_t row = row_destinations[token_index], last_row = get_image_row_count() - 1;
    return row < last_row ? row : last_row;
  }
};

}  // namespace camoquant
