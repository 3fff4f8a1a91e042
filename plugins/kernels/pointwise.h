// The host entry point of the pointwise programs. The rules in kernels.h apply.
#pragma once

#include "kernels.h"
#include "pointwise_program.h"

namespace camoquant {

// Runs a pointwise program and an optional quantizer.
// @param pointwise The program and its operands.
// @param quantizer A dynamic quantizer of at most kMaxPatchElementCount channels, or null. A per-image scale needs
//                  get_quantize_workspace_size bytes in `context.workspace`.
// @param codes Receives the result if `quantizer` is set.
// @param output Receives the FP16 result if `quantizer` is null.
cudaError_t launch_pointwise(const PointwiseParams& pointwise, const QuantizerParams* quantizer, QuantizedRows codes,
                             void* output, const LaunchContext& context);

}  // namespace camoquant
