// Parameter structs that the CUDA and CPU kernels share.
#pragma once

#include <cstdint>

#include "activation_params.h"
#include "generated/constants.h"
#include "packed_codes.h"
#include "row_map.h"

namespace camoquant {

constexpr float kMinL2Norm = 1e-12f;  // Lower bound of a channel's L2 norm in channel attention.

// Returns `value` / `divisor` rounded up, for value >= 0 and divisor > 0.
template <class T>
constexpr T ceil_div(T value, int divisor) {
  return (value + divisor - 1) / divisor;
}

// Returns the smallest multiple of `multiple` that is at least `value`.
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

// Returns the length of a row of codes that has `channel_count` channels.
constexpr int pad_channel_count(int channel_count) { return round_up(channel_count, kCodeAlignment); }

// Returns the bytes of one row of codes in memory. `packing` is a CodePacking or its value.
template <class Packing>
constexpr int get_code_row_bytes(int channel_count, Packing packing) {
  const bool is_packed = static_cast<CodePacking>(packing) != CodePacking::kNone;
  return pad_channel_count(is_packed ? get_padding_offset(channel_count) : channel_count);
}

enum class DataType : int32_t { kFloat32, kFloat16, kInt8, kInt32 };  // The values match nvinfer1::DataType.

struct FeatureMapShape {
  int32_t batch_size, height, width;

  // Returns the number of pixels in the batch.
  constexpr int64_t get_token_count() const { return static_cast<int64_t>(batch_size) * height * width; }
};

// A channels-last tensor, and the row map and LayerNorm that are applied as it is loaded.
struct TokenInput {
  const void* data;
  DataType data_type;
  FeatureMapShape shape;
  int32_t channels;
  const float* norm_table;  // [2, channels]: gamma, then beta. Null for no LayerNorm.
  float epsilon;
  RowMap map = {};  // If it has a table, `shape` and `channels` describe its result, and it replaces `data`.
};

// Dynamic quantization in groups of channels. A group's step size is an integer multiplier times the shared scale.
struct GroupParams {
  int32_t bits;
  int32_t group_size;
  int32_t max_multiplier;
  ScaleScope scope;
  float fixed_scale;       // Used with ScaleScope::kFixed.
  int32_t radius_rank;     // Rank of the magnitude that bounds the clip radius (percentile clipping), or 0.
  int32_t zero_bin_rank;   // Rank of the smallest magnitude that must stay outside the zero bin (DCRP), or 0.
  float tau;               // DCRP's maximum step size, in standard deviations of the group.
  float min_radius_ratio;  // DCRP shrinks the clip radius to no less than this fraction.
};

// The parameters of BalancedQuantize besides GroupParams::bits and GroupParams::scope.
struct RotationParams {
  int32_t size;  // Channels in one Hadamard transform.
  int32_t is_unsigned;
  float clip_ratio;  // Clip radius as a fraction of the group's maximum magnitude.
};

enum class QuantScheme : int32_t { kTokenGroups, kBalanced, kStatic };

struct QuantizerParams {
  int32_t channels;              // Channels in one row of codes, without padding.
  QuantScheme scheme;            // Selects the arithmetic.
  const float* quant_table;      // [kQuantTableRows, channels] for static quantization, or null.
  const float* smoothing_table;  // [2, channels]: means, then smoothing scales. May be null.
  GroupParams groups;
  RotationParams rotation;
  CodePacking packing;  // Of the codes that the quantizer writes.

  constexpr bool is_packed() const { return packing != CodePacking::kNone; }
  constexpr int get_row_bytes() const { return get_code_row_bytes(channels, packing); }
};

// Returns the maximum level of the symmetric grid with `groups.bits` bits.
constexpr int get_max_level(const GroupParams& groups) { return (1 << (groups.bits - 1)) - 1; }

// Returns whether the clip radius under `groups` depends on ranked magnitudes.
constexpr bool has_order_statistics(const GroupParams& groups) {
  return groups.radius_rank > 0 || groups.zero_bin_rank > 0;
}

// Returns whether `quantizer` shares one dynamic scale among all tokens of an image.
constexpr bool has_image_scale(const QuantizerParams& quantizer) {
  return !quantizer.quant_table && quantizer.groups.scope == ScaleScope::kImage;
}

// The codes of BalancedQuantize before the group multiplier: quant_min, quant_min + level_stride, ..., quant_max.
struct BalancedCodeRange {
  int quant_max, level_stride, quant_min;

  // Derives the range from the bit width and signedness of `quantizer`.
  constexpr explicit BalancedCodeRange(const QuantizerParams& quantizer)
      : quant_max(quantizer.groups.bits == 8 ? INT8_MAX : (1 << quantizer.groups.bits) - 1),
        level_stride(quantizer.rotation.is_unsigned || quantizer.groups.bits == 8 ? 1 : 2),
        quant_min(quantizer.rotation.is_unsigned ? 0 : -quant_max) {}
};

// Quantized activations: value[row, channel] = codes[row, channel] * row_scale[row].
struct QuantizedRows {
  int8_t* codes;  // [rows, get_code_row_bytes(channels, packing)]
  float* row_scale;
};

// The weights and the epilogue of a GEMM or a convolution.
struct MatmulParams {
  const uint32_t* weights;     // Packed as packing.h describes.
  const int32_t* zero_points;  // [n]
  const float* col_scale;      // [n]
  const void* bias;            // [n]
  const void* residual;        // [m, n], or null.
  ActivationParams activation;
  void* output;          // [m, n]
  DataType data_type;    // Data type of bias, residual and output.
  int32_t bits;          // Bit width of the weights.
  int32_t channels;      // Input channels, without padding.
  int32_t n;             // Output channels.
  int32_t level_stride;  // An integer weight is level * level_stride - zero_point.
  CodePacking packing;   // Of the codes that the matmul reads.
  // For the CUDA kernels of OutputChannelQuantize. With a table, `output` receives codes.
  const float* output_quant_table = nullptr;  // [kQuantTableRows, n]
  float* output_row_scale = nullptr;          // [m]

  constexpr bool has_packed_codes() const { return packing != CodePacking::kNone; }
  constexpr int get_code_row_bytes() const { return camoquant::get_code_row_bytes(channels, packing); }
};

struct ConvGeometry {
  int32_t kernel_shape[2];
  int32_t strides[2];
  int32_t pads[4];  // Top, left, bottom, right.
  int32_t dilations[2];

  // Returns the input size minus the stride-1 output size along `axis` (0 for height, 1 for width).
  constexpr int get_size_reduction(int axis) const {
    return dilations[axis] * (kernel_shape[axis] - 1) - pads[axis] - pads[axis + 2];
  }

  // Returns the output size along `axis` for an input of `input_size` pixels.
  constexpr int compute_output_size(int axis, int input_size) const {
    return ceil_div(input_size - get_size_reduction(axis), strides[axis]);
  }
};

// The DCT tiling of a feature map, and the frequency bands that are retained in every tile.
struct BandParams {
  const int32_t* indices;  // [band_count]: the row-major index of each retained band in its tile.
  FeatureMapShape shape;
  int32_t tile_shape[2];
  int32_t band_count;

  // Returns the number of tiles in the batch.
  constexpr int get_tile_count() const {
    return shape.batch_size * (shape.height / tile_shape[0]) * (shape.width / tile_shape[1]);
  }
};

// A 3 x 3 depthwise convolution of an FP16 feature map, with stride 1 and padding 1.
struct DepthwiseParams {
  TokenInput input;
  const float* filter_table;  // [kFilterTableRows, input.channels]
  ActivationParams activation;

  // Returns the output channel count. A gate combines two halves of the channels.
  constexpr int get_output_channel_count() const {
    return input.channels / (activation == Activation::kGeluGate ? 2 : 1);
  }
};

// A view of consecutive FP16 heads inside a [sequence_count, token_count, pitch] tensor.
struct HeadView {
  const void* data;  // The first channel of head 0.
  int32_t token_count;
  int32_t pitch;
};

struct AttentionParams {
  HeadView query, key, value;
  void* output;  // [sequence_count, query.token_count, head_count * head_size] in FP16.
  int32_t sequence_count, head_count, head_size;
};

// Attention scores are scale * Q * K^T + bias + mask. At most one of the four groups of operands is not null.
struct ScoreParams {
  float scale;
  const void* bias;  // [head_count, queries, keys] in FP16, or null.
  const void* mask;  // [window_count, queries, keys], present with bias. Indexed by sequence % window_count.
  int32_t window_count;

  const float* addend;  // [sequence_count, addend_head_count, addend_query_count, keys]. A count of 1 broadcasts.
  int32_t addend_head_count, addend_query_count;

  const void* row_bias;     // [sequence_count, head_count, queries, key_row_count] in FP16.
  const void* column_bias;  // [sequence_count, head_count, queries, key_column_count] in FP16.
  int32_t key_row_count, key_column_count;

  const void* rotary_table;  // [2, tokens, head_size] in FP16.
  int32_t pair_distance;
};

}  // namespace camoquant
