// The attribute values of a node. Each op uses a subset: its schema names the member for each of its attributes.
#pragma once

#include "arguments.h"
#include "pointwise_program.h"

namespace camoquant {

struct NodeConfig {
  QuantizerParams quantizer;  // make_quantizer_params adds the channel count and the tables.
  QuantizerParams output_quantizer;
  ConvGeometry geometry;
  RowMapConfig row_map;
  ActivationParams activation;
  PointwiseProgram program;
  int32_t channels;
  int32_t level_stride = 1, output_level_stride = 1;
  int32_t depthwise_channels;
  int32_t patch[2] = {1, 1};
  int32_t tile[2];
  int32_t output_size[2];
  int32_t counted_pads[4], group_count, align_corners;
  float row_step, column_step;
  int32_t head_count, head_size, channel_offsets[3], pair_distance;
  float epsilon, output_epsilon;
  float scale;
};

}  // namespace camoquant
