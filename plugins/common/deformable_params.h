// The parameters of DeformablePatches. tap_sampler.h has the arithmetic.
#pragma once

#include "arguments.h"

namespace camoquant {

struct DeformableParams {
  TokenInput input;
  const void* tap_offsets;  // FP16 [batch, output height, output width, taps, 2]: vertical, then horizontal.
  ConvGeometry geometry;

  constexpr int get_tap_count() const { return geometry.kernel_shape[0] * geometry.kernel_shape[1]; }

  constexpr FeatureMapShape get_output_shape() const {
    return {input.shape.batch_size, geometry.compute_output_size(0, input.shape.height),
            geometry.compute_output_size(1, input.shape.width)};
  }
};

}  // namespace camoquant
