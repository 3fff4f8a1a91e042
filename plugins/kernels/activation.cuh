// Activation functions on register arrays.
#pragma once

#include "parametric_function.h"
#include "vector.cuh"

namespace camoquant {

// Applies `activation` in place. kGeluGate applies GELU here; the caller multiplies by the other half of the channels.
template <int kRowCount, int kElementCount>
__device__ __forceinline__ void apply_activation(AlignedArray<float, kElementCount> (&rows)[kRowCount],
                                                 const ActivationParams& activation) {
  const auto transform_rows = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kRowCount * kElementCount; ++i)
      rows[i / kElementCount][i % kElementCount] = function(rows[i / kElementCount][i % kElementCount]);
  };
  switch (activation.type) {
    case Activation::kNone:
      return;
    case Activation::kRelu:
      return transform_rows([](float value) { return gpu::compute_max_with_nan(value, 0.f); });
    case Activation::kGelu:
    case Activation::kGeluGate:
      return transform_rows([](float value) { return compute_gelu(value); });
    case Activation::kParametric:
      // The compiler hoists the gates' common terms above their branch. For all rows at once, they would spill.
#pragma unroll
      for (auto& row : rows)
        dispatch_parametric_activation(activation, [&](auto function) {
#pragma unroll
          for (float& value : row.values) value = function(value);
        });
  }
}

}  // namespace camoquant
