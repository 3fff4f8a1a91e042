// Host entry points of the CUDA kernels. camoquant/ir/ops defines the results, and camoquant/ir/schemas the valid
// parameters and shapes, which plugins/nodes checks before it calls these functions.
//
// All data pointers are device pointers, aligned to kAlignment. Each launch_* function takes a `context` with the
// stream and the tactic. None allocates or synchronizes, so each can be captured in a CUDA graph.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <functional>

#include "arguments.h"

namespace camoquant {

struct LaunchContext {
  cudaStream_t stream;
  void* workspace;
  int sm_count;
  bool allow_overlap;  // Programmatic dependent launch: hides launch latency, but unbalances large grids.
  int tactic;          // 1-based index of a tiling, or 0 to select one by the problem size.
};

// Returns LaunchContext::allow_overlap for a kernel whose input has `element_count` elements.
constexpr bool should_overlap(int64_t element_count, int sm_count) {
  constexpr int64_t kMaxElementsPerSm = 8192;
  return element_count < kMaxElementsPerSm * sm_count;
}

struct RadiusMeasurement;  // An optional task of a matmul's epilogue; see matmul_quantize.h.

constexpr size_t kAlignment = 16;

// Returns whether `pointer` is a multiple of kAlignment.
inline bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % kAlignment == 0; }

constexpr int kQuantizeTacticCount = 3, kDepthwiseTacticCount = 6, kGemmTacticCount = 7, kQuantizeGemmTacticCount = 48;
constexpr int kBandQuantizeTacticCount = 6, kBandGemmTacticCount = 5, kAttentionTacticCount = 7,
              kChannelAttentionTacticCount = 6;

// Quantizes tokens to int8 codes.
// @param tokens The input and its optional LayerNorm.
// @param patch Height and width of the patch of tokens that is concatenated into one row; {1, 1} for none.
// @param quantizer The scheme and its tables. A per-image scale needs `context.workspace`.
// @param codes Receives one row and one scale per patch.
cudaError_t launch_quantize(const TokenInput& tokens, const int32_t (&patch)[2], const QuantizerParams& quantizer,
                            QuantizedRows codes, const LaunchContext& context);

// Returns the workspace bytes that launch_quantize needs for per-image scales of `batch_size` images.
size_t get_quantize_workspace_size(int64_t batch_size);

// Applies the LayerNorm of `tokens` to its FP16 data, and writes FP16 to `output`.
cudaError_t launch_layer_norm(const TokenInput& tokens, void* output, const LaunchContext& context);

// Applies a depthwise convolution, its activation and an optional quantizer.
// @param layer The input, the filters and the activation.
// @param quantizer A quantizer without a per-image scale, or null.
// @param codes Receives the result if `quantizer` is set.
// @param output Receives the FP16 result if `quantizer` is null.
cudaError_t launch_depthwise(const DepthwiseParams& layer, const QuantizerParams* quantizer, QuantizedRows codes,
                             void* output, const LaunchContext& context);

// Multiplies the `m` rows of `codes` by the weights of `matmul`, and applies its epilogue.
cudaError_t launch_gemm(QuantizedRows codes, int64_t m, const MatmulParams& matmul, const LaunchContext& context,
                        RadiusMeasurement* measurement = nullptr);

// Convolves a quantized feature map.
// @param codes One row per pixel. All pixels of an image must have the same scale.
// @param shape The input's batch size, height and width.
// @param geometry Kernel shape, strides, pads and dilations.
// @param matmul The weights, with k ordered as (tap, padded channel), and the epilogue.
cudaError_t launch_conv(QuantizedRows codes, FeatureMapShape shape, const ConvGeometry& geometry,
                        const MatmulParams& matmul, const LaunchContext& context,
                        RadiusMeasurement* measurement = nullptr);

// Quantizes tokens and multiplies them in one kernel, without writing the codes to global memory.
// @param tokens The input and its optional LayerNorm, with at most 1,280 channels.
// @param quantizer A quantizer without a per-image scale.
// @param matmul The weights and the epilogue.
cudaError_t launch_quantize_gemm(const TokenInput& tokens, const QuantizerParams& quantizer, const MatmulParams& matmul,
                                 const LaunchContext& context, RadiusMeasurement* measurement = nullptr);

// Computes softmax attention over tokens.
// @param attention Query, key, value and output. head_size must be a multiple of 8, up to 128.
// @param scores The scale, bias and mask of the scores.
cudaError_t launch_attention(const AttentionParams& attention, const ScoreParams& scores, const LaunchContext& context);

// Computes cosine attention over the channels of each head. It needs `context.workspace`.
// @param attention Query, key, value and output. head_size must be kChannelHeadSize.
// @param mask One FP16 factor per token, applied to its query and key, or null.
// @param temperature One factor per head, applied to the scores.
cudaError_t launch_channel_attention(const AttentionParams& attention, const void* mask, const float* temperature,
                                     const LaunchContext& context);

// Returns the workspace bytes of launch_channel_attention for `sequence_count` sequences of `head_count` heads.
size_t get_channel_attention_workspace_size(int64_t sequence_count, int head_count);

// kernels/device.cpp defines the following for a GPU, and emulator/device.cpp for the emulator.

// The ONNX Runtime execution provider whose memory the kernels can address.
extern const char* const kExecutionProvider;

// Writes the number of streaming multiprocessors of the current device to `sm_count`.
cudaError_t get_sm_count(int* sm_count);

// Enqueues a device-to-device copy of `byte_count` bytes from `source` to `destination` on `stream`.
cudaError_t copy_device_memory(void* destination, const void* source, size_t byte_count, cudaStream_t stream);

// Returns false while `stream` is being captured, and on the emulator.
bool is_timing_supported(cudaStream_t stream);

// Times kernels in a CUDA graph on a private stream. Unlike the other functions, it synchronizes.
// @param enqueue Launches the kernels on the stream that it receives.
// @param stream Its pending work completes before the timing starts.
// @param milliseconds Receives the duration of one `enqueue`.
cudaError_t measure_milliseconds(const std::function<cudaError_t(cudaStream_t)>& enqueue, cudaStream_t stream,
                                 float* milliseconds);

}  // namespace camoquant
