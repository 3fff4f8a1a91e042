// The parameters of a matmul whose result is quantized for the next layer, for the CUDA and CPU kernels.
#pragma once

#include <cstddef>

#include "arguments.h"

namespace camoquant {

// output = quantize(matmul's result, rounded to matmul.data_type)
struct QuantizingMatmulParams {
  TokenInput tokens;  // The input of `input_quantizer`. Its data is null if the node reads `input_codes` instead.
  QuantizerParams input_quantizer;
  QuantizedRows input_codes;
  const ConvGeometry* geometry;  // In host memory. Null for a GEMM.
  FeatureMapShape input_shape, output_shape;
  MatmulParams matmul;  // Without a residual and an output.
  QuantizerParams output_quantizer;
  QuantizedRows output;

  // Returns the size of one row of the matmul's float result.
  constexpr size_t get_result_row_bytes() const { return matmul.n * (matmul.data_type == DataType::kFloat16 ? 2 : 4); }

  // Describes a float result of `shape` at `data` as the input of the output quantizer.
  constexpr TokenInput make_result_tokens(const void* data, FeatureMapShape shape) const {
    return {data, matmul.data_type, shape, matmul.n};
  }
};

}  // namespace camoquant
