// GELU, and Φ, the CDF of the standard normal distribution.
#pragma once

#include "real.h"

namespace camoquant {

// Returns Φ(-magnitude). The polynomial is a minimax fit of its log2, which gives Φ within 3e-7 in half of erff's
// instructions.
template <class Real>
CAMOQUANT_INLINE Real compute_normal_tail(Real magnitude) {
  return approximate_exp2(
      ((((-0.00052044872f * magnitude + 0.0073974649f) * magnitude - 0.052561168f) * magnitude - 0.45925471f) *
           magnitude -
       1.1510913f) *
          magnitude -
      1.f);
}

// GELU(x) = max(x, 0) - |x| * Φ(-|x|).
template <class Real>
CAMOQUANT_INLINE Real compute_gelu(Real value) {
  const Real magnitude = fabsf(value);
  return fmaxf(value, 0.f) - magnitude * compute_normal_tail(magnitude);
}

// Φ(x) is the tail for x <= 0, and 1 - tail otherwise. The step is neither 0 nor 1 only where both are 0.5.
template <class Real>
CAMOQUANT_INLINE Real compute_normal_cdf(Real value) {
  const Real tail = compute_normal_tail(fabsf(value)), step = fminf(fmaxf(1e30f * value, 0.f), 1.f);
  return tail + step * (1.f - 2.f * tail);
}

}  // namespace camoquant
