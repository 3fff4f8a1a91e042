// DctBandQuantize and LowBitBandGemm, with the ops that are fused with them:
//
//   codes[tile, band, :] = quantize_band(DCT((x[tile] - mean) * smoothing_scale)[band, :])
//   output[tile] = activation(IDCT(dequantize(codes[tile] * weights^T)) + bias + residual[tile])
//
//                         task                                vector lanes
//   run_band_quantize     tile x range of channels            input channels
//   run_band_gemm         range of tiles x range of panels    output channels
//
//   tokens --[RowSource, a range of tiles at a time]--> band_quantizer.h
//   codes --GEMM--> retained bands --scatter--> values --IDCT--> epilogue --> output, or band_quantizer.h
#pragma once

#include "band_quantizer.h"
#include "gemm.h"
#include "row_source.h"

namespace camoquant::cpu {
namespace {

constexpr int kStagedTileBytes = 512 << 10;  // The FP32 tiles that stay in the L2 cache until they are quantized.

// Quantizes `tile_count` tiles from `tile_start`. get_tile(tile_index, channel_start) returns a TileView.
template <class GetTile>
void quantize_tiles(const BandQuantizerParams& quantizer, int64_t tile_start, int64_t tile_count,
                    ThreadPool& thread_pool, GetTile get_tile) {
  const int token_count = quantizer.bands.tile_shape[0] * quantizer.bands.tile_shape[1];
  const Partition slices(quantizer.channels, kElementsPerTask / thread_pool.task_size_divisor / token_count,
                         kCacheLineBytes);
  thread_pool.parallel_for(tile_count * slices.get_range_count(), [&](int64_t task_index) {
    const int64_t tile_index = tile_start + task_index / slices.get_range_count(),
                  slice_index = task_index % slices.get_range_count();
    quantize_tile(get_tile(tile_index, slices.get_start(slice_index)), quantizer, tile_index,
                  slices.get_start(slice_index), slices.get_length(slice_index));
  });
}

// Quantizes the rows of `source` through a buffer that holds a range of tiles.
void quantize_staged_tiles(const RowSource& source, const BandQuantizerParams& quantizer, ThreadPool& thread_pool) {
  const int height = quantizer.bands.tile_shape[0], width = quantizer.bands.tile_shape[1];
  const int64_t feature_map_width = quantizer.bands.shape.width, pitch = round_up(quantizer.channels, kLaneCount),
                line_pitch = width * pitch;
  const Partition ranges(quantizer.bands.get_tile_count(), kStagedTileBytes / (height * line_pitch * sizeof(float)));
  for (int64_t range_index = 0; range_index < ranges.get_range_count(); ++range_index) {
    const int64_t tile_start = ranges.get_start(range_index), tile_count = ranges.get_length(range_index);
    float* values = get_scratch(ScratchSlot::kSharedResult, tile_count * height * line_pitch);
    const Partition lines(tile_count * height, kElementsPerTask / thread_pool.task_size_divisor / line_pitch);
    thread_pool.parallel_for(lines.get_range_count(), [&](int64_t task_index) {
      for (int64_t line = lines.get_start(task_index); line < lines.get_start(task_index + 1); ++line) {
        const int64_t token_start = get_tile_token_start(tile_start + line / height, height, width, feature_map_width);
        source.fill_rows(token_start + line % height * feature_map_width, width, values + line * line_pitch, pitch);
      }
    });
    quantize_tiles(quantizer, tile_start, tile_count, thread_pool, [&](int64_t tile_index, int channel_start) {
      return TileView<float>{values + (tile_index - tile_start) * height * line_pitch + channel_start, pitch,
                             line_pitch};
    });
  }
}

// `source` computes the ops of `layer` before the quantizer. If there are none, the tokens are read in place.
void run_band_quantize(const RowSource& source, const BandQuantizeParams& layer, ThreadPool& thread_pool) {
  const TokenInput& tokens = layer.tokens;
  const BandParams& bands = layer.quantizer.bands;
  if (tokens.norm_table || tokens.map.table || layer.filter_table)
    return quantize_staged_tiles(source, layer.quantizer, thread_pool);
  dispatch_data_type(tokens.data_type, [&](auto* type_tag) {
    using T = std::remove_pointer_t<decltype(type_tag)>;
    const int64_t pitch = tokens.channels, width = bands.shape.width;
    quantize_tiles(layer.quantizer, 0, bands.get_tile_count(), thread_pool, [&](int64_t tile_index, int channel_start) {
      const int64_t token_start = get_tile_token_start(tile_index, bands.tile_shape[0], bands.tile_shape[1], width);
      return TileView<T>{static_cast<const T*>(tokens.data) + token_start * pitch + channel_start, pitch,
                         width * pitch};
    });
  });
}

// Applies the inverse DCT and the epilogue to one panel of one tile. `accumulators` starts at the tile's first band.
__attribute__((noinline)) void finish_band_panel(const PanelAccumulators& accumulators, const BandGemmParams& layer,
                                                 int64_t tile_index, int panel_index) {
  static_assert(kPanelN % kCodeAlignment == 0);
  const BandParams& bands = layer.bands;
  const TileDct<DctDirection::kInverse> dct(bands);
  const int height = bands.tile_shape[0], width = bands.tile_shape[1], n_start = panel_index * kPanelN;
  const int64_t token_start = get_tile_token_start(tile_index, height, width, bands.shape.width),
                image_start = token_start - token_start % layer.get_image_row_count();
  // An output quantizer reads the panel from scratch memory, where it is the whole result of a narrow matmul.
  MatmulParams matmul = layer.matmul;
  if (layer.has_output_quantizer()) {
    matmul.n = min(matmul.n - n_start, kPanelN);
    matmul.output = get_scratch(ScratchSlot::kValuesSecondary, height * width * kPanelN);
    dispatch_data_type(matmul.data_type, [&](auto* type_tag) {
      matmul.bias = static_cast<const std::remove_pointer_t<decltype(type_tag)>*>(matmul.bias) + n_start;
    });
  }
  int64_t output_rows[kMaxDctSize * kMaxDctSize];
  for (int y = 0, index = 0; y < height; ++y)
    for (int x = 0; x < width; ++x, ++index)
      output_rows[index] =
          layer.has_output_quantizer()
              ? index
              : image_start + layer.get_output_row(token_start - image_start + y * bands.shape.width + x);

  const auto finish_rows = [&](auto vector_count, auto element_count, const auto epilogue) {
    auto* values = get_scratch<FloatVector<vector_count>>(ScratchSlot::kValuesPrimary, height * width);
    if (bands.band_count < height * width) std::fill_n(values, height * width, 0.f);
    accumulators.dequantize_rows<vector_count>(
        layer.matmul, panel_index, element_count,
        [&, row_start = tile_index * bands.band_count](int64_t row, const auto& band_values)
            __attribute__((always_inline)) { values[dct.get_band_index(row - row_start)] = band_values; });
    dct.apply_dct(values);
    for (int index = 0; index < height * width; ++index) epilogue(output_rows[index], values[index]);
  };
  dispatch_panel(matmul, layer.has_output_quantizer() ? 0 : panel_index, finish_rows);
  if (!layer.has_output_quantizer()) return;
  dispatch_data_type(matmul.data_type, [&](auto* type_tag) {
    using T = std::remove_pointer_t<decltype(type_tag)>;
    quantize_tile(TileView<T>{static_cast<const T*>(matmul.output), matmul.n, width * matmul.n}, layer.output_quantizer,
                  tile_index, n_start, matmul.n);
  });
}

// Small tiles share a row block, so that a panel is unpacked once for all of them.
void run_band_gemm(const BandGemmParams& layer, const WeightPanels& panels, ThreadPool& thread_pool) {
  const int band_count = layer.bands.band_count;
  const Partition blocks(layer.bands.get_tile_count(), ceil_div(get_block_row_count(panels, thread_pool), band_count));
  const auto make_row_block = [&](int64_t block_index) {
    return make_dense_row_block(layer.codes, blocks.get_start(block_index) * band_count,
                                blocks.get_length(block_index) * band_count, layer.matmul, panels);
  };
  for_each_panel(blocks.get_range_count(), blocks.get_length(0) * band_count, panels, thread_pool, make_row_block,
                 [&](const RowBlock& row_block, int64_t block_index, int panel_index) {
                   PanelAccumulators accumulators = row_block.multiply_by_panel(panel_index);
                   accumulators.row_count = band_count;
                   for (int index = 0; index < blocks.get_length(block_index); ++index) {
                     finish_band_panel(accumulators, layer, blocks.get_start(block_index) + index, panel_index);
                     accumulators.values += band_count * panels.get_panel_width(panel_index) / kLaneCount;
                     accumulators.rows += band_count;
                   }
                 });
}

}  // namespace
}  // namespace camoquant::cpu
