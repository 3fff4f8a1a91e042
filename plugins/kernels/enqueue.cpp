// Dispatches a node to its CUDA kernel.
#include "band_kernels.h"
#include "deformable.h"
#include "gather_rows.h"
#include "gemm_depthwise.h"
#include "kernels.h"
#include "make_arguments.h"
#include "make_band_arguments.h"
#include "make_deformable_params.h"
#include "make_gemm_depthwise.h"
#include "make_output_gemm.h"
#include "make_pointwise_params.h"
#include "make_quantizing_matmul.h"
#include "make_spatial_arguments.h"
#include "matmul_quantize.h"
#include "patch_gemm.h"
#include "pointwise.h"
#include "spatial_kernels.h"

namespace camoquant {
namespace {

// Returns whether `node` normalizes tokens and multiplies several of them as one row.
bool is_patch_gemm(const Node& node) {
  return node.has_matmul() && node.fused_op.ops.front() == kNorm && node.has_op(kGatherRows) &&
         node.config.row_map.segments_per_row > 1;
}

// A static output quantizer is only a setting of the matmul's kernel.
bool has_dynamic_output_quantizer(const Node& node) {
  return node.has_kind(OpKind::kOutputQuantizer) && node.config.output_quantizer.scheme != QuantScheme::kStatic;
}

cudaError_t enqueue_attention(const Node& node, const OperandMap& operands, void* output,
                              const LaunchContext& context) {
  const AttentionParams attention = make_attention_params(node, operands, output);
  if (operands.has_operand(kTemperature))
    return launch_channel_attention(attention, operands.get_data(kTokenMask), operands.get_data<float>(kTemperature),
                                    context);
  return launch_attention(attention, make_score_params(node, operands), context);
}

cudaError_t enqueue_matmul(const Node& node, const OperandMap& operands, void* output, const LaunchContext& context,
                           RadiusMeasurement* measurement = nullptr, float* output_row_scale = nullptr) {
  MatmulParams matmul = make_matmul_params(node, operands, output);
  matmul.output_quant_table = operands.get_data<float>(kOutputQuantTable), matmul.output_row_scale = output_row_scale;
  if (is_patch_gemm(node))
    return launch_patch_gemm(make_token_input(node, operands), make_quantizer_params(node, operands), matmul, context);
  if (node.has_quantizer())
    return launch_quantize_gemm(make_token_input(node, operands), make_quantizer_params(node, operands), matmul,
                                context, measurement);
  const QuantizedRows codes = {operands.get_data<int8_t>(kCodes), operands.get_data<float>(kRowScale)};
  if (node.has_op(kLowBitGemm))
    return launch_gemm(codes, operands[kCodes].get_token_count(), matmul, context, measurement);
  return launch_conv(codes, get_feature_map_shape(operands[kCodes]), node.config.geometry, matmul, context,
                     measurement);
}

cudaError_t enqueue_quantizing_matmul(const Node& node, const OperandMap& operands, void* const* outputs,
                                      const LaunchContext& context) {
  const QuantizedRows codes = {static_cast<int8_t*>(outputs[0]), static_cast<float*>(outputs[1])};
  const auto launch_matmul = [&](void* output, RadiusMeasurement* measurement, const LaunchContext& matmul_context) {
    return enqueue_matmul(node, operands, output, matmul_context, measurement);
  };
  return launch_quantizing_matmul(make_quantizing_matmul_params(node, operands, codes), launch_matmul, context);
}

cudaError_t enqueue_node(const Node& node, const OperandMap& operands, void* const* outputs,
                         const LaunchContext& context) {
  if (node.is_attention()) return enqueue_attention(node, operands, outputs[0], context);
  if (node.has_op(kOutputLowBitGemm))
    return launch_chained_patch_gemm(make_token_input(node, operands), make_quantizer_params(node, operands),
                                     make_matmul_params(node, operands, nullptr),
                                     make_output_gemm_params(node, operands, outputs[0]), context);
  if (node.is_gemm_depthwise())
    return launch_gemm_depthwise(make_gemm_depthwise_params(node, operands, outputs), context);
  if (node.has_op(kDctBandQuantize))
    return launch_band_quantize(make_band_quantize_params(node, operands, outputs), context);
  if (node.has_op(kLowBitBandGemm)) return launch_band_gemm(make_band_gemm_params(node, operands, outputs), context);
  if (node.has_op(kOutputChannelQuantize))
    return enqueue_matmul(node, operands, outputs[0], context, nullptr, static_cast<float*>(outputs[1]));
  if (node.has_kind(OpKind::kOutputQuantizer)) return enqueue_quantizing_matmul(node, operands, outputs, context);
  if (node.has_matmul()) return enqueue_matmul(node, operands, outputs[0], context);
  const TokenInput tokens = make_token_input(node, operands);
  const QuantizerParams quantizer = make_quantizer_params(node, operands);
  const QuantizedRows codes = node.has_quantized_output()
                                  ? QuantizedRows{static_cast<int8_t*>(outputs[0]), static_cast<float*>(outputs[1])}
                                  : QuantizedRows{};
  if (node.has_op(kPointwise2, kPointwise4))
    return launch_pointwise(make_pointwise_params(node, operands), node.has_quantizer() ? &quantizer : nullptr, codes,
                            outputs[0], context);
  if (node.has_op(kDepthwise))
    return launch_depthwise({tokens, operands.get_data<float>(kFilterTable), node.config.activation},
                            node.has_quantizer() ? &quantizer : nullptr, codes, outputs[0], context);
  if (node.has_op(kDepthwiseConv))
    return launch_depthwise_conv(make_depthwise_conv_params(node, operands),
                                 node.has_quantizer() ? &quantizer : nullptr, codes, outputs[0], context);
  if (is_resize(node)) return launch_resize(make_resize_params(node, operands), outputs[0], context);
  if (node.has_op(kDeformablePatches))
    return launch_deformable_patches(make_deformable_params(node, operands), outputs[0], context);
  if (is_pool(node)) return launch_pool(make_pool_params(node, operands), outputs[0], context);
  if (node.has_op(kGroupNorm)) return launch_group_norm(make_group_norm_params(node, operands), outputs[0], context);
  if (tokens.map.table && node.fused_op.ops.size() == 1) return launch_gather_rows(tokens, outputs[0], context);
  if (!node.has_quantizer()) return launch_layer_norm(tokens, outputs[0], context);
  return launch_quantize(tokens, node.config.patch, quantizer, codes, context);
}

Error check_alignment(const char* tensor_name, const void* data) {
  if (is_aligned(data)) return std::nullopt;
  return format_error("the address of {} has remainder {} modulo {}, but must be aligned", tensor_name,
                      reinterpret_cast<uintptr_t>(data) % kAlignment, kAlignment);
}

}  // namespace

const bool kHasCudaLimits = true;

int Node::get_tactic_count() const {
  if (is_resize(*this) || is_pool(*this) || has_op(kGroupNorm, kDeformablePatches)) return 1;
  if (is_attention())
    return has_op(kChannelAttention, kMaskedChannelAttention) ? kChannelAttentionTacticCount : kAttentionTacticCount;
  if (is_patch_gemm(*this)) return kPatchGemmTacticCount;
  if (is_gemm_depthwise()) return kGemmDepthwiseTacticCount;
  if (has_dynamic_output_quantizer(*this) && !has_image_scale(config.output_quantizer)) return kGemmQuantizeTacticCount;
  if (has_matmul())
    return has_quantizer()           ? kQuantizeGemmTacticCount
           : has_op(kLowBitBandGemm) ? kBandGemmTacticCount
                                     : kGemmTacticCount + config.quantizer.is_packed();  // The 4-bit mma.
  return has_op(kDctBandQuantize) ? kBandQuantizeTacticCount
         : has_op(kDepthwise)     ? kDepthwiseTacticCount
                                  : kQuantizeTacticCount;
}

size_t Node::get_workspace_size(const Tensor* inputs) const {
  if (has_op(kChannelAttention, kMaskedChannelAttention))
    return get_channel_attention_workspace_size(inputs[0].dims[0], config.head_count);
  if (is_gemm_depthwise())
    return get_gemm_depthwise_workspace_size(inputs[0].get_token_count(), config.depthwise_channels);
  if (is_patch_gemm(*this))
    return get_patch_gemm_workspace_size(get_row_count(*this, {operand_order, inputs}), config.channels,
                                         config.output_quantizer.channels);
  if (has_dynamic_output_quantizer(*this))
    return get_quantizing_matmul_workspace_size(make_quantizing_matmul_params(*this, {operand_order, inputs}, {}));
  if (has_op(kGroupNorm)) return get_group_norm_workspace_size(inputs[0].dims[0], inputs[0].get_last_dim());
  return has_image_scale(config.quantizer) ? get_quantize_workspace_size(inputs[0].dims[0]) : 0;
}

Error Node::enqueue_kernels(const Tensor* inputs, void* const* outputs, void* workspace, int tactic,
                            void* stream) const {
  if (Error error = check_tactic(tactic)) return error;
  for (int i = 0; i < get_input_count(); ++i)
    if (const Error error = check_alignment(get_operand_schema(operand_order[i]).name, inputs[i].data))
      return add_error_context(error);
  if (const Error error = check_alignment("the output", outputs[0])) return add_error_context(error);
  if (inputs[0].get_token_count() == 0) return std::nullopt;
  LaunchContext context = {static_cast<cudaStream_t>(stream), workspace, 0, false, tactic};
  cudaError_t status = get_sm_count(&context.sm_count);
  context.allow_overlap = should_overlap(inputs[0].get_token_count() * inputs[0].get_last_dim(), context.sm_count);
  if (status == cudaSuccess) status = enqueue_node(*this, OperandMap(operand_order, inputs), outputs, context);
  if (status == cudaSuccess) return std::nullopt;
  return add_error_context(format_error("the launch failed with CUDA error {}", static_cast<int>(status)));
}

}  // namespace camoquant
