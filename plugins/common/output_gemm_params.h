// The parameters of the layer that follows a GEMM in the same node, for the CUDA and CPU kernels.
#pragma once

#include "arguments.h"

namespace camoquant {

// matmul.output = matmul(quantize(LayerNorm(the first GEMM's result, rounded to FP16)))
struct OutputGemmParams {
  TokenInput tokens;  // Describes the first GEMM's result and its LayerNorm, and has no data.
  QuantizerParams quantizer;
  MatmulParams matmul;
};

}  // namespace camoquant
