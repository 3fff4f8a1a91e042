// 3 x 3 convolutions with stride 1 by Winograd's F(4 x 4, 3 x 3), with the exact int32 accumulators of conv.h. It needs
// a quarter of the products, which take 16-bit operands and so twice the instructions.
//
//   6 x 6 input pixels --transform--> 36 points \                    for each point, one GEMM:
//                                                 products --> 4 x 4     [tiles x channels] * [channels x panel]
//   3 x 3 filter taps  --transform--> 36 points /             outputs
//
// A task is a block of tiles and a range of panels. It transforms the packed weights as it goes, one row of 6 points at
// a time, because storing them transformed would take 16 times the memory. With a dilation, a tile's pixels are that
// far apart.
#pragma once

#include "gemm.h"
#include "winograd_transforms.h"

namespace camoquant::cpu {
namespace {

constexpr int kWinogradBlockTiles = 36, kWinogradChunkChannels = 64;

// The tiles along one axis. Each residue of the output coordinate modulo the dilation has its own tiles.
struct WinogradAxis {
  int input_size, output_size, padding, dilation, tile_count;

  WinogradAxis(const ConvGeometry& geometry, int axis, int input_size)
      : input_size(input_size),
        output_size(geometry.compute_output_size(axis, input_size)),
        padding(geometry.pads[axis]),
        dilation(geometry.dilations[axis]),
        tile_count(output_size / (kWinogradOutputs * dilation) * dilation +
                   min(output_size % (kWinogradOutputs * dilation), dilation)) {}

  int64_t get_output_coordinate(int64_t tile_index, int offset) const {
    return (tile_index / dilation * kWinogradOutputs + offset) * dilation + tile_index % dilation;
  }
};

struct WinogradConv {
  QuantizedRows codes;
  int batch_size;
  WinogradAxis vertical, horizontal;
  const MatmulParams& matmul;
  const WeightPanels& panels;

  struct Tile {
    int64_t image_index, top, left;  // In the output.
  };

  int64_t get_tile_count() const {
    return static_cast<int64_t>(batch_size) * vertical.tile_count * horizontal.tile_count;
  }

  Tile locate_tile(uint32_t tile_index) const {
    const uint32_t tile_row = tile_index / horizontal.tile_count;
    return {tile_row / vertical.tile_count, vertical.get_output_coordinate(tile_row % vertical.tile_count, 0),
            horizontal.get_output_coordinate(tile_index % horizontal.tile_count, 0)};
  }

  // Returns whether the transformed weights fit in 16 bits, and the accumulators in the bits that the output keeps.
  bool is_exact() const {
    const int64_t middle_level = 1 << (matmul.bits - 1), stride = matmul.level_stride;
    const auto [min_zero_point, max_zero_point] =
        std::minmax_element(matmul.zero_points, matmul.zero_points + matmul.n);
    const int64_t max_offset = max(stride * middle_level - *min_zero_point, *max_zero_point - stride * middle_level);
    return (stride * middle_level + max_offset) * kMaxFilterGain * kMaxFilterGain <= INT16_MAX &&
           (stride * panels.max_level_deviation + max_offset * panels.k) * -INT8_MIN <= INT32_MAX >> kWinogradShift;
  }

  // Compares the time with the direct kernel's, in 16-bit products per weight. The overheads of the three transforms
  // and of the direct kernel's row copies are fitted to timings without VNNI, and count twice with it.
  bool is_faster() const {
    const float padded_tile_count = ceil_div(get_tile_count(), kTileM) * kTileM;
    const float overhead_weight = kHas16BitAccumulators ? 1 : 2;
    const float overhead =
        7.f / min<float>(padded_tile_count, kWinogradBlockTiles) + 16.f / panels.padded_n + 24.f / matmul.channels;
    const auto count_valid_taps = [](const WinogradAxis& axis) {
      return kWinogradTaps * static_cast<float>(axis.output_size) - 2 * min(axis.padding, axis.output_size);
    };
    const float direct_cost = (kHas16BitAccumulators ? .58f : .5f) * (1 + overhead_weight * 24 / panels.padded_n) *
                              batch_size * count_valid_taps(vertical) * count_valid_taps(horizontal);
    return padded_tile_count * kWinogradPoints * kWinogradPoints * (1 + overhead_weight * overhead) < direct_cost;
  }
};

// Multiplies kTileM rows of `channel_count` 16-bit values by `weights`, and stores or adds the products to `totals`.
template <int kVectorCount>
__attribute__((noinline, flatten)) void multiply_short_tile(const int16_t* values, int64_t pitch,
                                                            const WordRegister* weights, int channel_count,
                                                            bool is_accumulating, RegisterTile<kVectorCount>& totals) {
  RegisterTile<kVectorCount> accumulators;
  for_each_accumulator<kVectorCount>(
      [&](int row, int i) { accumulators[row][i] = is_accumulating ? totals[row][i] : WordRegister{}; });
  const int16_t* const end = values + channel_count;
#pragma GCC unroll 2
  do {
    for_each_product<kVectorCount>(reinterpret_cast<const int8_t*>(values), pitch * sizeof(int16_t), weights,
                                   [&](int row, int i, WordRegister lhs, WordRegister rhs) {
                                     accumulate_short_products(accumulators[row][i], lhs, rhs);
                                   });
    values += 2, weights += kVectorCount;
  } while (values < end);
  for_each_accumulator<kVectorCount>([&](int row, int i) { totals[row][i] = accumulators[row][i]; });
}

// The transformed input of a block of tiles, as [36 points][tiles][channels].
class WinogradBlock {
 public:
  WinogradBlock(const WinogradConv& conv, int64_t tile_start, int tile_count)
      : conv_(conv),
        tile_start_(tile_start),
        tile_count_(tile_count),
        padded_tile_count_(round_up(tile_count, kTileM)),
        pitch_(get_spread_pitch(conv.matmul.channels * sizeof(int16_t)) / sizeof(int16_t)),
        point_stride_((padded_tile_count_ + 1) * pitch_),
        values_(get_scratch<int16_t>(ScratchSlot::kRowCodes, kWinogradPoints * kWinogradPoints * point_stride_)) {
    for (int index = 0; index < tile_count; ++index)
      transform_tile(conv.locate_tile(tile_start + index), values_ + index * pitch_);
  }

  template <int kVectorCount>
  void multiply_by_panel(int panel_index) const {
    constexpr int kPointCount = kWinogradPoints * kWinogradPoints;
    const int channel_count = conv_.matmul.channels, point_stride = padded_tile_count_ * kVectorCount + 1;
    WordRegister* products = get_scratch<WordRegister>(ScratchSlot::kAccumulators, kPointCount * point_stride);
    WordRegister* weights =
        get_scratch<WordRegister>(ScratchSlot::kUnpackedLevels, kWinogradPoints * get_weight_stride(kVectorCount));
    for (int point_row = 0; point_row < kWinogradPoints; ++point_row) {
      for (int start = 0; start < channel_count; start += kWinogradChunkChannels) {
        const int length = min(channel_count - start, kWinogradChunkChannels);
        transform_weights(panel_index, point_row, start, length, weights);
        for (int column = 0, point = point_row * kWinogradPoints; column < kWinogradPoints; ++column, ++point)
          for (int row = 0; row < tile_count_; row += kTileM)
            multiply_short_tile<kVectorCount>(
                values_ + point * point_stride_ + row * pitch_ + start, pitch_,
                weights + column * get_weight_stride(kVectorCount), length, start > 0,
                *reinterpret_cast<RegisterTile<kVectorCount>*>(products + point * point_stride + row * kVectorCount));
      }
    }
    for (int index = 0; index < tile_count_; ++index)
      store_tile(conv_.locate_tile(tile_start_ + index), panel_index, products + index * kVectorCount, point_stride);
  }

 private:
  // The extra register keeps the points in different cache sets.
  static constexpr int get_weight_stride(int vector_count) { return kWinogradChunkChannels / 2 * vector_count + 1; }

  __attribute__((flatten)) void transform_tile(WinogradConv::Tile tile, int16_t* values) const {
    const WinogradAxis vertical = conv_.vertical, horizontal = conv_.horizontal;
    const int64_t channel_count = conv_.matmul.channels, point_stride = point_stride_;
    const int8_t* pixels[kWinogradPoints][kWinogradPoints];  // Null in the padding.
    for (int i = 0; i < kWinogradPoints; ++i) {
      const uint64_t y = tile.top + i * vertical.dilation - vertical.padding;
      for (int j = 0; j < kWinogradPoints; ++j) {
        const uint64_t x = tile.left + j * horizontal.dilation - horizontal.padding;
        pixels[i][j] =
            y < static_cast<uint64_t>(vertical.input_size) && x < static_cast<uint64_t>(horizontal.input_size)
                ? conv_.codes.codes +
                      ((tile.image_index * vertical.input_size + y) * horizontal.input_size + x) * channel_count
                : nullptr;
      }
    }
    for_each_vector<2>(channel_count, [&](int start, auto element_count) {
      std::array<ShortRegister, kWinogradPoints> rows[kWinogradPoints];
      for (int i = 0; i < kWinogradPoints; ++i)
        rows[i] = transform_input([&](int j) {
          return pixels[i][j] ? extend_codes(load_vector<HalfRegister>(pixels[i][j] + start, element_count))
                              : ShortRegister{};
        });
      for (int j = 0; j < kWinogradPoints; ++j) {
        const auto points = transform_input([&](int i) { return rows[i][j]; });
        CAMOQUANT_UNROLL
        for (int i = 0; i < kWinogradPoints; ++i)
          store_vector(values + (i * kWinogradPoints + j) * point_stride + start, points[i]);
      }
    });
  }

  // Writes one row of points for `length` channels from `start`, as [6 points][channel pairs][panel width]. The weights
  // include the level stride and the zero points.
  __attribute__((flatten)) void transform_weights(int panel_index, int point_row, int start, int length,
                                                  WordRegister* weights) const {
    const WeightPanels& panels = conv_.panels;
    const MatmulParams& matmul = conv_.matmul;
    const int vector_count = panels.get_panel_width(panel_index) / kLaneCount, n_start = panel_index * kPanelN;
    const int64_t point_stride = get_weight_stride(vector_count);
    const int16_t* coefficients = kFilterCoefficients[point_row];
    ShortRegister factors[kWinogradTaps];
    for (int i = 0; i < kWinogradTaps; ++i)
      factors[i] = ShortRegister{} + static_cast<int16_t>(coefficients[i] * matmul.level_stride);
    const auto transform_levels = [&](auto levels_per_byte) {
      constexpr int kChannelsPerWord = kDotProductK * levels_per_byte;
      const int64_t tap_stride = matmul.channels / kChannelsPerWord * vector_count;
      for (int vector_index = 0; vector_index < vector_count; ++vector_index) {
        const int column = n_start + vector_index * kLaneCount;
        const WordRegister zero_points = load_vector<WordRegister>(matmul.zero_points + column, matmul.n - column);
        const ShortRegister offsets = ShortRegister((zero_points & 0xffff) * kShortBroadcast) *
                                      static_cast<int16_t>(coefficients[0] + coefficients[1] + coefficients[2]);
        const WordRegister* words = reinterpret_cast<const WordRegister*>(panels.get_panel_data(panel_index)) +
                                    start / kChannelsPerWord * vector_count + vector_index;
        WordRegister* points = weights + vector_index;
        for (int offset = 0; offset < length; offset += kChannelsPerWord, words += vector_count) {
          CAMOQUANT_UNROLL
          for (int pair_index = 0; pair_index < kChannelsPerWord / 2; ++pair_index, points += vector_count) {
            ShortRegister taps[kWinogradTaps];
            CAMOQUANT_UNROLL
            for (int j = 0; j < kWinogradTaps; ++j) {
              taps[j] = -offsets;
              CAMOQUANT_UNROLL
              for (int i = 0; i < kWinogradTaps; ++i) {
                WordRegister levels = words[(i * kWinogradTaps + j) * tap_stride];
                if (levels_per_byte == 2) levels = levels >> pair_index / 2 * 4 & kLowNibbleMask;
                taps[j] += extend_level_pairs(levels, pair_index % 2) * factors[i];
              }
            }
            const auto row_points = transform_filter(taps);
            CAMOQUANT_UNROLL
            for (int j = 0; j < kWinogradPoints; ++j) points[j * point_stride] = WordRegister(row_points[j]);
          }
        }
      }
    };
    panels.levels_per_byte == 2 ? transform_levels(Constant<2>()) : transform_levels(Constant<1>());
  }

  __attribute__((flatten)) void store_tile(WinogradConv::Tile tile, int panel_index, const WordRegister* products,
                                           int64_t point_stride) const {
    constexpr int kPixelCount = kWinogradOutputs * kWinogradOutputs;
    const WinogradAxis vertical = conv_.vertical, horizontal = conv_.horizontal;
    const int vector_count = conv_.panels.get_panel_width(panel_index) / kLaneCount;
    WordRegister accumulators[kPixelCount * kPanelVectors];
    for (int vector_index = 0; vector_index < vector_count; ++vector_index, ++products) {
      std::array<WordRegister, kWinogradOutputs> columns[kWinogradPoints];
      for (int j = 0; j < kWinogradPoints; ++j)
        columns[j] = transform_output([&](int i) { return products[(i * kWinogradPoints + j) * point_stride]; });
      for (int i = 0; i < kWinogradOutputs; ++i) {
        const auto outputs = transform_output([&](int j) { return columns[j][i]; });
        CAMOQUANT_UNROLL
        for (int j = 0; j < kWinogradOutputs; ++j)
          accumulators[(i * kWinogradOutputs + j) * vector_count + vector_index] =
              WordRegister(SignedRegister(outputs[j] * kModularInverseOf9) >> kWinogradShift);
      }
    }
    RowInfo rows[kPixelCount];
    const float scale = conv_.codes.row_scale[tile.image_index * vertical.input_size * horizontal.input_size];
    for (int index = 0; index < kPixelCount; ++index) {
      const int64_t y = tile.top + index / kWinogradOutputs * vertical.dilation,
                    x = tile.left + index % kWinogradOutputs * horizontal.dilation;
      const bool is_valid = y < vertical.output_size && x < horizontal.output_size;
      rows[index] = {is_valid ? (tile.image_index * vertical.output_size + y) * horizontal.output_size + x : -1, scale,
                     0};
    }
    store_panel({accumulators, rows, kPixelCount, 1}, conv_.matmul, panel_index);
  }

  const WinogradConv& conv_;
  int64_t tile_start_;
  int tile_count_, padded_tile_count_;
  int64_t pitch_, point_stride_;
  int16_t* values_;
};

// Runs the convolution and returns true, unless the direct kernel is required or is faster.
bool try_winograd_conv(QuantizedRows codes, FeatureMapShape shape, const ConvGeometry& geometry,
                       const MatmulParams& matmul, const WeightPanels& panels, ThreadPool& thread_pool) {
  for (const int axis : {0, 1})
    if (geometry.kernel_shape[axis] != kWinogradTaps || geometry.strides[axis] != 1) return false;
  const WinogradConv conv = {codes, shape.batch_size, {geometry, 0, shape.height}, {geometry, 1, shape.width}, matmul,
                             panels};
  if (matmul.channels % kCodeAlignment || !conv.is_faster() || !conv.is_exact()) return false;
  const Partition blocks(conv.get_tile_count(), kWinogradBlockTiles / thread_pool.task_size_divisor, kTileM);
  for_each_panel(
      blocks.get_range_count(), blocks.get_length(0) * 2 * kWinogradOutputs, panels, thread_pool,
      [&](int64_t index) { return WinogradBlock(conv, blocks.get_start(index), blocks.get_length(index)); },
      [&](const WinogradBlock& block, int64_t, int panel_index) {
        dispatch_count<kPanelVectors>(panels.get_panel_width(panel_index) / kLaneCount,
                                      [&](auto vector_count) { block.multiply_by_panel<vector_count>(panel_index); });
      });
  return true;
}

}  // namespace
}  // namespace camoquant::cpu
