// Host entry points of the GEMM that quantizes patches of tokens. The conventions are those of kernels.h.
#pragma once

#include "kernels.h"
#include "output_gemm_params.h"

namespace camoquant {

constexpr int kPatchGemmTacticCount = 1 + kGemmTacticCount;  // One kernel, or two with each tactic of a GEMM.

// Quantizes patches of tokens and multiplies them. It needs `context.workspace`.
// @param tokens The input, its LayerNorm, and a row map whose segments are the tokens of a patch.
// @param quantizer A quantizer without a per-image scale.
// @param matmul The weights and the epilogue.
cudaError_t launch_patch_gemm(const TokenInput& tokens, const QuantizerParams& quantizer, const MatmulParams& matmul,
                              const LaunchContext& context);

// Like launch_patch_gemm, but applies `next_layer` to the result, and ignores `matmul.output`.
cudaError_t launch_chained_patch_gemm(const TokenInput& tokens, const QuantizerParams& quantizer,
                                      const MatmulParams& matmul, const OutputGemmParams& next_layer,
                                      const LaunchContext& context);

// Returns the workspace bytes for `m` rows of `channel_count` channels. `hidden_channel_count` is the input channel
// count of the next layer for launch_chained_patch_gemm, and 0 for launch_patch_gemm.
constexpr size_t get_patch_gemm_workspace_size(int64_t m, int channel_count, int hidden_channel_count) {
  return m * (hidden_channel_count * sizeof(uint16_t) + pad_channel_count(channel_count) + sizeof(float));
}

}  // namespace camoquant
