// The statistics of a GroupNorm group from one pass over its values.
#pragma once

#include "real.h"

namespace camoquant {

struct GroupMoments {
  float mean, inverse_stddev;

  // `sum` and `square_sum` are over `element_count` values of x - shift. `shift` is an element of the group, which
  // avoids cancellation if the mean is much larger than the standard deviation.
  CAMOQUANT_INLINE GroupMoments(float shift, float sum, float square_sum, float element_count, float epsilon) {
    const float shifted_mean = sum / element_count;
    mean = shift + shifted_mean;
    inverse_stddev = 1.f / sqrtf(fabsf(square_sum / element_count - shifted_mean * shifted_mean) + epsilon);
  }
};

}  // namespace camoquant
