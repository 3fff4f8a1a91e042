// The parameters of an activation function. parametric_function.h and gelu.h have the arithmetic.
#pragma once

#include <cstdint>

// A switch that omits an Activation or a Gate must not compile.
#pragma GCC diagnostic error "-Wswitch"

namespace camoquant {

enum class Activation : int32_t { kNone, kRelu, kGelu, kGeluGate, kParametric };

// The nonlinear part of a ParametricFunction. The values are stored in files.
enum class Gate : int32_t { kNone, kClamp, kSigmoid, kNormalCdf };

constexpr int kCoefficientCount = 9;

struct ActivationParams {
  Activation type;
  int32_t precedes_residual;  // Whether a matmul adds its residual after the activation.
  Gate gate;                  // For kParametric: kClamp or kSigmoid.
  float coefficients[kCoefficientCount];

  // Returns whether the type is `other_type`.
  constexpr bool operator==(Activation other_type) const { return type == other_type; }
};

}  // namespace camoquant
