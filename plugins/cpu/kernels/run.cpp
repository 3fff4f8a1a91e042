// Dispatches a node to its CPU kernels.
#include "bands.h"
#include "channel_attention.h"
#include "conv.h"
#include "deformable.h"
#include "depthwise.h"
#include "gather_rows.h"
#include "gemm_depthwise.h"
#include "group_norm.h"
#include "instruction_sets.h"
#include "make_arguments.h"
#include "make_band_arguments.h"
#include "make_deformable_params.h"
#include "make_gemm_depthwise.h"
#include "make_output_gemm.h"
#include "make_pointwise_params.h"
#include "make_quantizing_matmul.h"
#include "make_spatial_arguments.h"
#include "matmul_quantize.h"
#include "output_gemm.h"
#include "pointwise.h"
#include "pool.h"
#include "quantize.h"
#include "resize.h"

namespace camoquant::cpu {
namespace {

// A node with a quantizer and a matmul runs them in sequence; its codes are small enough to stay in the cache.
void run_node(const Node& node, const OperandMap& operands, const WeightPanels* panels, void* const* outputs,
              ThreadPool& thread_pool) {
  Half* half_output = static_cast<Half*>(outputs[0]);
  if (operands.has_operand(kTemperature))
    return run_channel_attention(make_attention_params(node, operands, half_output),
                                 operands.get_data<Half>(kTokenMask), operands.get_data<float>(kTemperature),
                                 thread_pool);
  if (node.is_attention())
    return run_attention(make_attention_params(node, operands, half_output), make_score_params(node, operands),
                         thread_pool);
  if (is_resize(node)) return run_resize(make_resize_params(node, operands), half_output, thread_pool);
  if (node.has_op(kDeformablePatches))
    return run_deformable_patches(make_deformable_params(node, operands), half_output, thread_pool);
  if (is_pool(node)) return run_pool(make_pool_params(node, operands), half_output, thread_pool);
  if (node.has_op(kGroupNorm)) return run_group_norm(make_group_norm_params(node, operands), half_output, thread_pool);
  if (node.has_op(kLowBitBandGemm))
    return run_band_gemm(make_band_gemm_params(node, operands, outputs), *panels, thread_pool);

  const int64_t row_count = get_row_count(node, operands);
  QuantizedRows codes = {operands.get_data<int8_t>(kCodes), operands.get_data<float>(kRowScale)};
  if (node.has_quantized_output() && !node.has_matmul())
    codes = {static_cast<int8_t*>(outputs[0]), static_cast<float*>(outputs[1])};
  else if (node.has_quantizer())
    codes = {get_scratch<int8_t>(ScratchSlot::kSharedPrimary, row_count * pad_channel_count(node.config.channels)),
             get_scratch(ScratchSlot::kSharedSecondary, row_count)};

  if (operands.has_operand(kInput)) {
    const TokenInput tokens = make_token_input(node, operands);
    const auto consume_rows = [&](const RowSource& source) {
      if (!node.has_quantizer()) return write_rows(source, half_output, thread_pool);
      if (node.has_op(kDctBandQuantize))
        return run_band_quantize(source, make_band_quantize_params(node, operands, outputs), thread_pool);
      run_quantize(source, tokens.shape.batch_size, make_quantizer_params(node, operands), codes, thread_pool);
    };
    if (node.has_op(kPointwise2, kPointwise4)) {
      consume_rows(PointwiseRowSource(make_pointwise_params(node, operands)));
    } else if (node.has_op(kDepthwise, kDepthwiseConv) && !node.has_matmul()) {
      consume_rows(DepthwiseRowSource(make_depthwise_conv_params(node, operands)));
    } else if (tokens.map.table) {
      consume_rows(GatherRowSource(tokens, node.config.row_map.segments_per_row / tokens.map.segments_per_row));
    } else {
      consume_rows(TokenRowSource(tokens, node.config.patch));
    }
  }
  if (!node.has_matmul()) return;
  if (node.has_op(kOutputLowBitGemm))
    return run_chained_gemms(codes, make_matmul_params(node, operands, nullptr),
                             make_output_gemm_params(node, operands, outputs[0]), panels, thread_pool);
  if (node.is_gemm_depthwise())
    return run_gemm_depthwise(make_gemm_depthwise_params(node, operands, outputs), codes, *panels, thread_pool);
  if (node.has_kind(OpKind::kOutputQuantizer)) {
    const QuantizedRows output = {static_cast<int8_t*>(outputs[0]), static_cast<float*>(outputs[1])};
    return run_quantizing_matmul(make_quantizing_matmul_params(node, operands, output), codes, *panels, thread_pool);
  }
  const MatmulParams matmul = make_matmul_params(node, operands, outputs[0]);
  if (node.has_op(kLowBitConv))
    return run_conv(codes, get_feature_map_shape(operands.primary_input), node.config.geometry, matmul, *panels,
                    thread_pool);
  run_gemm(codes, row_count, matmul, *panels, thread_pool);
}

}  // namespace

const InstructionSet CAMOQUANT_INSTRUCTION_SET = {kLaneCount, kPanelN, run_node};

}  // namespace camoquant::cpu
