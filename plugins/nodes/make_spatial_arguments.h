// Builds the structs of spatial_arguments.h from a node and its operands.
#pragma once

#include "make_arguments.h"
#include "spatial_arguments.h"

namespace camoquant {

inline bool is_resize(const Node& node) { return node.has_op(kBilinear, kInterpolate); }
inline bool is_pool(const Node& node) { return node.has_op(kWindowMax, kWindowMean, kAdaptiveMean); }

// `node` contains Depthwise or DepthwiseConv.
inline DepthwiseConvParams make_depthwise_conv_params(const Node& node, const OperandMap& operands) {
  return {make_token_input(node, operands), node.has_op(kDepthwise) ? kDepthwiseGeometry : node.config.geometry,
          operands.get_data<float>(kFilterTable), node.config.activation};
}

inline PoolParams make_pool_params(const Node& node, const OperandMap& operands) {
  const NodeConfig& config = node.config;
  const TokenInput input = make_token_input(node, operands);
  PoolParams pool = {input, PoolMode::kAdaptiveMean,
                     FeatureMapShape{input.shape.batch_size, config.output_size[0], config.output_size[1]},
                     config.geometry};
  if (node.has_op(kAdaptiveMean)) return pool;
  pool.mode = node.has_op(kWindowMax) ? PoolMode::kWindowMax : PoolMode::kWindowMean;
  if (node.has_op(kWindowMean)) pool.geometry.dilations[0] = pool.geometry.dilations[1] = 1;
  pool.output_shape.height = pool.geometry.compute_output_size(0, input.shape.height);
  pool.output_shape.width = pool.geometry.compute_output_size(1, input.shape.width);
  std::copy_n(config.counted_pads, 4, pool.counted_pads);
  return pool;
}

inline ResizeParams make_resize_params(const Node& node, const OperandMap& operands) {
  const NodeConfig& config = node.config;
  const TokenInput input = make_token_input(node, operands);
  const int32_t height = config.output_size[0], width = config.output_size[1];
  if (node.has_op(kInterpolate))
    return {input, height, width, config.row_step, config.column_step, config.align_corners ? 0.f : .5f};
  return {input,
          height,
          width,
          static_cast<float>(input.shape.height) / height,
          static_cast<float>(input.shape.width) / width,
          .5f};
}

inline GroupNormParams make_group_norm_params(const Node& node, const OperandMap& operands) {
  return {make_token_input(node, operands), node.config.group_count, node.config.activation};
}

}  // namespace camoquant
