// A depthwise convolution, its activation and an optional LayerNorm, as a RowSource:
//
//   output[y, x, c] = activation(bias[c] + sum over (i, j) of filter[i, j, c] * input[row(y, i), column(x, j), c])
//   row(y, i) = y * strides[0] + i * dilations[0] - pads[0], and likewise column(x, j)
//
// kGeluGate multiplies the GELU of the first half of the channels by the second half. The requested pixels are computed
// for one slab of channels at a time (depthwise_slabs.h), in this order:
//
//   output row y   | segment 0 | segment 2 |     The activation is a separate pass over all results, in which
//   y + 1          | segment 1 | segment 3 |     it has all registers and four independent dependency chains.
#pragma once

#include "activation.h"
#include "depthwise_3x3.h"
#include "depthwise_staged.h"
#include "row_source.h"

namespace camoquant::cpu {
namespace {

class DepthwiseRowSource final : public RowSource {
 public:
  explicit DepthwiseRowSource(const DepthwiseConvParams& layer)
      : RowSource(layer.get_output_shape().get_token_count(), layer.get_output_channel_count(),
                  select_fill_length(layer)),
        layer_(layer) {}

  void fill_rows(int64_t token_start, int row_count, float* values, int pitch) const override {
    const auto filter_channels = [&](bool is_gated) {
      if (SlidingFilter::is_supported(layer_.geometry))
        filter_pixels(SlidingFilter(layer_), token_start, row_count, is_gated, values, pitch);
      else
        filter_pixels(StagedFilter(layer_), token_start, row_count, is_gated, values, pitch);
    };
    filter_channels(false);
    if (layer_.activation.type != Activation::kNone) activate_rows(row_count, values, pitch);
    if (layer_.activation == Activation::kGeluGate) filter_channels(true);
    if (layer_.input.norm_table) normalize_rows(row_count, values, pitch);
  }

 private:
  static constexpr int kMinFillPixels = 16;

  // Returns a pixel count that amortizes a filter's setup and, if possible, tiles the feature map evenly.
  static int select_fill_length(const DepthwiseConvParams& layer) {
    const FeatureMapShape shape = layer.get_output_shape();
    const int factor = SlidingFilter::is_supported(layer.geometry) ? 1 : 2,
              min_length = factor * max(kElementsPerTask / layer.get_output_channel_count(), kMinFillPixels);
    for (int length = min_length; length <= 2 * min_length; ++length)
      if (shape.width % length == 0 || (length % shape.width == 0 && shape.height % (length / shape.width) == 0))
        return length;
    return min_length;
  }

  // With `is_gated`, multiplies `values` by the results for the second half of the input channels.
  template <class Filter>
  void filter_pixels(Filter&& filter, int token_start, int token_count, bool is_gated, float* values,
                     int64_t pitch) const {
    const int width = layer_.get_output_shape().width, token_end = token_start + token_count,
              row_start = token_start / width, row_end = ceil_div(token_end, width);
    // Within one row, the segments start at the first requested pixel.
    const int column_start = row_end - row_start == 1 ? token_start - row_start * width : 0,
              column_end = row_end - row_start == 1 ? column_start + token_count : width;
    for (int channel_index = 0; channel_index < channel_count; channel_index += kSlabChannels) {
      filter.select_slab(is_gated * channel_count + channel_index, min(channel_count - channel_index, kSlabChannels));
      for (int column = column_start; column < column_end; column += Filter::kMaxSegmentPixels) {
        for (int row = row_start; row < row_end; ++row) {
          const int start = max(row * width + column, token_start),
                    end = min(row * width + column + min(Filter::kMaxSegmentPixels, width - column), token_end);
          if (start < end)
            filter.filter_segment({row, start - row * width, end - start,
                                   values + (start - token_start) * pitch + channel_index, pitch, is_gated});
        }
      }
    }
  }

  __attribute__((flatten)) void activate_rows(int row_count, float* values, int pitch) const {
    constexpr int kVectorCount = 4;
    dispatch_activation(layer_.activation, [&](auto function) {
      for_each_vector<kVectorCount>(row_count * pitch, [&](int offset, auto element_count) {
        store_floats(values + offset, function(load_floats<kVectorCount>(values + offset, element_count)),
                     element_count);
      });
    });
  }

  void normalize_rows(int row_count, float* values, int pitch) const {
    const int block_row_count = pitch == channel_count ? kLaneCount : 1;  // normalize_tokens reads dense rows.
    for (int row = 0; row < row_count; row += block_row_count, values += block_row_count * pitch)
      normalize_tokens(layer_.input, values, min(block_row_count, row_count - row), values, pitch);
  }

  DepthwiseConvParams layer_;
};

}  // namespace
}  // namespace camoquant::cpu
