// Parameter structs of the filters, pools, resizes and group norms. Each reads an FP16 channels-last feature map.
#pragma once

#include <algorithm>

#include "arguments.h"

namespace camoquant {

constexpr ConvGeometry kDepthwiseGeometry = {{3, 3}, {1, 1}, {1, 1, 1, 1}, {1, 1}};  // That of the Depthwise op.

// A depthwise convolution of any geometry. `input.norm_table` is the LayerNorm of the result, not of the input.
struct DepthwiseConvParams {
  TokenInput input;
  ConvGeometry geometry;
  const float* filter_table;  // [taps + 1, input.channels]: the taps in row-major order, then the bias.
  ActivationParams activation;

  constexpr int get_tap_count() const { return geometry.kernel_shape[0] * geometry.kernel_shape[1]; }

  // Returns the output channel count. A gate combines two halves of the channels.
  constexpr int get_output_channel_count() const {
    return input.channels / (activation == Activation::kGeluGate ? 2 : 1);
  }

  constexpr FeatureMapShape get_output_shape() const {
    return {input.shape.batch_size, geometry.compute_output_size(0, input.shape.height),
            geometry.compute_output_size(1, input.shape.width)};
  }
};

// The input indices of a pooling window along one axis, excluding padding: start, start + step, ...
struct PoolWindow {
  int start, step, length;
  int divisor;  // A mean divides by the product of the divisors of both axes.
};

enum class PoolMode : int32_t { kWindowMax, kWindowMean, kAdaptiveMean };

struct PoolParams {
  TokenInput input;
  PoolMode mode;
  FeatureMapShape output_shape;
  ConvGeometry geometry;    // Not used by kAdaptiveMean.
  int32_t counted_pads[4];  // The padding that kWindowMean includes in the divisor: top, left, bottom, right.

  // Returns the window of `output_index` along kAxis (0 for height, 1 for width).
  template <int kAxis>
  constexpr PoolWindow get_window(int output_index) const {
    const int input_size = kAxis ? input.shape.width : input.shape.height;
    if (mode == PoolMode::kAdaptiveMean) {
      const int output_size = kAxis ? output_shape.width : output_shape.height;
      const int64_t scaled_index = static_cast<int64_t>(output_index) * input_size;
      const int start = scaled_index / output_size, length = ceil_div(scaled_index + input_size, output_size) - start;
      return {start, 1, length, length};
    }
    const int origin = output_index * geometry.strides[kAxis] - geometry.pads[kAxis], step = geometry.dilations[kAxis],
              tap_count = geometry.kernel_shape[kAxis];
    const int tap_start = ceil_div(std::max(-origin, 0), step),
              tap_end = std::min(tap_count, ceil_div(std::max(input_size - origin, 0), step));
    const int counted_start = std::max(origin, -counted_pads[kAxis]),
              counted_end = std::min(origin + tap_count, input_size + counted_pads[kAxis + 2]);
    return {origin + tap_start * step, step, std::max(tap_end - tap_start, 0), counted_end - counted_start};
  }

  // Returns the pixel count of a typical window, for partitioning the work.
  constexpr int64_t estimate_window_area() const {
    return static_cast<int64_t>(get_window<0>(output_shape.height / 2).length) *
           get_window<1>(output_shape.width / 2).length;
  }
};

// Bilinear resizing. Output index i samples the input at (i + offset) * step - offset, clamped to the feature map.
struct ResizeParams {
  TokenInput input;
  int32_t height, width;
  float row_step, column_step;
  float offset;  // 0.5 for half-pixel centers, and 0 for aligned corners.
};

// GroupNorm and its activation. `input.norm_table` and `input.epsilon` belong to it.
struct GroupNormParams {
  TokenInput input;
  int32_t group_count;
  ActivationParams activation;

  constexpr int get_group_size() const { return input.channels / group_count; }
  constexpr int get_pixel_count() const { return input.shape.height * input.shape.width; }
};

}  // namespace camoquant
