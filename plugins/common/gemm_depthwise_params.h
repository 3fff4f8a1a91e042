// The parameters of a GEMM whose result a 3 x 3 depthwise convolution reads, for the CUDA and CPU kernels.
#pragma once

#include "arguments.h"

namespace camoquant {

struct GemmDepthwiseParams {
  TokenInput tokens;  // The input of `input_quantizer`: an FP16 feature map.
  QuantizerParams input_quantizer;
  MatmulParams matmul;        // In FP16, without a residual and an output.
  DepthwiseParams depthwise;  // Its input describes the GEMM's result, and has no data.
  QuantizerParams output_quantizer;
  QuantizedRows codes;  // The result of `output_quantizer`. Both pointers are null if the node has none.
  void* output;         // The FP16 result, or null if the node has an output quantizer.
};

}  // namespace camoquant
