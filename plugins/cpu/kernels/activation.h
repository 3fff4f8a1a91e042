// Activation functions on SIMD vectors.
#pragma once

#include "float_vector.h"
#include "parametric_function.h"

namespace camoquant::cpu {
namespace {

// Calls `callback` with a function that applies `activation` to a FloatVector, so that a loop in `callback` has no
// branch on it. For kGeluGate the function is GELU; the caller multiplies by the other half of the channels.
template <class Callback>
CAMOQUANT_INLINE auto dispatch_activation(const ActivationParams& activation, Callback callback) {
  switch (activation.type) {
    case Activation::kNone:
      return callback([](const auto& values) __attribute__((always_inline)) { return values; });
    case Activation::kRelu:
      return callback([](const auto& values)
                          __attribute__((always_inline)) { return compute_max_with_nan(values, 0.f); });
    case Activation::kGelu:
    case Activation::kGeluGate:
      return callback([](const auto& values) __attribute__((always_inline)) { return compute_gelu(values); });
    case Activation::kParametric:
      return dispatch_parametric_activation(activation, callback);
  }
  __builtin_unreachable();
}

template <int kVectorCount>
CAMOQUANT_INLINE FloatVector<kVectorCount> apply_activation(const FloatVector<kVectorCount>& values,
                                                            const ActivationParams& activation) {
  return dispatch_activation(activation,
                             [&](const auto& function) __attribute__((always_inline)) { return function(values); });
}

}  // namespace
}  // namespace camoquant::cpu
