// One form for the common activation functions:
//
//   y = gate(c0 + c1 * x + c2 * x^3) * (c5 + c6 * x) + c7 + c8 * x
//
// The gate is zero, a clamp to [c3, c4], the sigmoid or the normal CDF. Its minimum and maximum may drop a NaN, which
// the term c8 * x restores even for c8 = 0.
#pragma once

#include "activation_params.h"
#include "gelu.h"

namespace camoquant {

template <Gate kGate>
class ParametricFunction {
 public:
  // Copies kCoefficientCount values from `coefficients`, so that a loop need not reload them after each store.
  CAMOQUANT_INLINE explicit ParametricFunction(const float* coefficients)
      : argument_constant_(coefficients[0]),
        argument_linear_(coefficients[1]),
        argument_cubic_(coefficients[2]),
        clamp_min_(coefficients[3]),
        clamp_max_(coefficients[4]),
        factor_constant_(coefficients[5]),
        factor_linear_(coefficients[6]),
        addend_constant_(coefficients[7]),
        addend_linear_(coefficients[8]) {}

  template <class Real>
  CAMOQUANT_INLINE Real operator()(Real value) const {
    const Real addend = addend_linear_ * value + addend_constant_;
    if constexpr (kGate == Gate::kNone) {
      return addend;
    } else {
      const Real argument = (argument_cubic_ * value * value + argument_linear_) * value + argument_constant_;
      return compute_gate(argument) * (factor_linear_ * value + factor_constant_) + addend;
    }
  }

 private:
  template <class Real>
  CAMOQUANT_INLINE Real compute_gate(Real argument) const {
    constexpr float kLog2E = 1.44269504f, kMaxExponent = 100.f;
    if constexpr (kGate == Gate::kClamp) {
      return fminf(fmaxf(argument, clamp_min_), clamp_max_);
    } else if constexpr (kGate == Gate::kSigmoid) {
      return approximate_reciprocal(1.f + approximate_exp2(fminf(-kLog2E * argument, kMaxExponent)));
    } else {
      static_assert(kGate == Gate::kNormalCdf);
      return compute_normal_cdf(argument);
    }
  }

  float argument_constant_, argument_linear_, argument_cubic_, clamp_min_, clamp_max_, factor_constant_, factor_linear_,
      addend_constant_, addend_linear_;
};

// Calls `callback` with the ParametricFunction of `activation`, whose type must be kParametric.
template <class Callback>
CAMOQUANT_INLINE auto dispatch_parametric_activation(const ActivationParams& activation, Callback callback) {
  if (activation.gate == Gate::kClamp) return callback(ParametricFunction<Gate::kClamp>(activation.coefficients));
  return callback(ParametricFunction<Gate::kSigmoid>(activation.coefficients));
}

}  // namespace camoquant
