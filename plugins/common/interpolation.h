// Linear interpolation along one axis.
#pragma once

#include "real.h"

namespace camoquant {

template <class Real, class Weight>
CAMOQUANT_INLINE Real interpolate_linearly(Real lower_value, Real upper_value, Weight upper_weight) {
  return lower_value * (1.f - upper_weight) + upper_value * upper_weight;
}

struct LinearInterpolator {
  int lower_index, upper_index;
  float upper_weight;

  // `step` and `offset` are as in ResizeParams.
  CAMOQUANT_INLINE LinearInterpolator(int output_index, float step, float offset, int input_size) {
    const float coordinate = fminf(fmaxf((output_index + offset) * step - offset, 0.f), input_size - 1.f);
    lower_index = min(static_cast<int>(coordinate), input_size - 1), upper_index = min(lower_index + 1, input_size - 1),
    upper_weight = coordinate - lower_index;
  }

  template <class Real>
  CAMOQUANT_INLINE Real interpolate_values(Real lower_value, Real upper_value) const {
    return interpolate_linearly(lower_value, upper_value, upper_weight);
  }
};

}  // namespace camoquant
