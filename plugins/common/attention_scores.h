// The arithmetic of attention scores that CUDA and the CPU share. Logits are in base 2.
#pragma once

#include "real.h"

namespace camoquant {

constexpr float kLog2E = 1.44269504f;
constexpr float kMinFiniteAddend = -1e29f;  // Its logit does not overflow, and absorbs any score.
constexpr float kInitialMaxLogit = -1e30f;  // Finite, so that a block of only masked keys produces no NaN.

// Returns the logit of `scaled_score` and of `addend`, which is a mask value or a bias and depends on the input.
//
// A finite addend stays finite, even the lowest float. An infinite score gives NaN, because a row of only -inf must
// mean that all keys are masked.
template <class Real>
CAMOQUANT_INLINE Real add_dynamic_addend(Real scaled_score, Real addend) {
  const Real clamped_addend = fmaf(addend, 0x1p-100f, fmaxf(addend, kMinFiniteAddend));  // Keeps -inf and NaN.
  return fmaf(clamped_addend, kLog2E, fmaf(scaled_score, 0.f, scaled_score));
}

}  // namespace camoquant
