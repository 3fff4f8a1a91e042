// Bilinear sampling of a feature map at a displaced filter tap, with zeros outside the feature map.
#pragma once

#include "deformable_params.h"
#include "real.h"

namespace camoquant {

struct TapSampler {
  static constexpr int kCornerCount = 4;

  int pixel_indices[kCornerCount];  // In the batch. Each is valid for any offset.
  float weights[kCornerCount];      // Zero outside the feature map, and NaN for an offset that is not finite.

  // @param output_shape The result of `params.get_output_shape()`.
  // @param output_pixel The index of the output pixel in the batch.
  // @param tap_index The index of the tap, in row-major order.
  // @param row_offset, column_offset The displacement of the tap, which has the range of FP16.
  CAMOQUANT_INLINE TapSampler(const DeformableParams& params, const FeatureMapShape& output_shape,
                              unsigned output_pixel, unsigned tap_index, float row_offset, float column_offset) {
    const ConvGeometry& geometry = params.geometry;
    const FeatureMapShape& shape = params.input.shape;
    const unsigned output_row = output_pixel / output_shape.width, image_index = output_row / output_shape.height;
    const auto get_position = [&](int axis, int output_index, int tap) {
      return int64_t{output_index} * geometry.strides[axis] - geometry.pads[axis] + tap * geometry.dilations[axis];
    };
    const AxisSamples rows(get_position(0, output_row % output_shape.height, tap_index / geometry.kernel_shape[1]),
                           row_offset, shape.height),
        columns(get_position(1, output_pixel % output_shape.width, tap_index % geometry.kernel_shape[1]), column_offset,
                shape.width);
    CAMOQUANT_UNROLL
    for (int i = 0; i < kCornerCount; ++i) {
      pixel_indices[i] = (image_index * shape.height + rows.indices[i / 2]) * shape.width + columns.indices[i % 2];
      weights[i] = rows.weights[i / 2] * columns.weights[i % 2];
    }
  }

  // Returns the sample. `get_corner_value` takes a corner index.
  template <class GetCornerValue>
  CAMOQUANT_INLINE auto interpolate_corners(GetCornerValue get_corner_value) const {
    auto sum = get_corner_value(0) * weights[0];
    CAMOQUANT_UNROLL
    for (int i = 1; i < kCornerCount; ++i) sum += get_corner_value(i) * weights[i];
    return sum;
  }

 private:
  struct AxisSamples {
    int indices[2];
    float weights[2];

    CAMOQUANT_INLINE AxisSamples(int64_t position, float offset, int extent) {
      const float lower_offset = floorf(offset), upper_weight = offset - lower_offset;
      const int64_t lower_index = position + static_cast<int>(upper_weight == upper_weight ? lower_offset : 0.f);
      CAMOQUANT_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int64_t index = lower_index + i;
        indices[i] = index < 0 ? 0 : index < extent ? index : extent - 1;
        weights[i] = (i ? upper_weight : 1.f - upper_weight) * (indices[i] == index ? 1.f : 0.f);
      }
    }
  };
};

}  // namespace camoquant
