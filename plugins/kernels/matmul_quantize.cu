// A GEMM or a convolution, followed by the next layer's quantizer:
//
//   codes, row_scale = quantize(fp16(activation(matmul(input))))
//
//   per-token scale    | gemm_quantize.cu |
//   per-image scale    | matmul, which also measures the clip radii | quantize_images |
//   any other case     | matmul | launch_quantize |
//
//   Workspace: | float result [m x n] | partial radii |
//
// quantize_images first reduces its image's partial radii to the scale. The groups are then independent, so an image's
// blocks stride over its 8-channel vectors: | block 0: 256 vectors | block 1 | ... | block 0 | ...
#include "quantizing_epilogue.cuh"

namespace camoquant {
namespace {

constexpr int kThreadCount = 256;
constexpr int kBlocksPerSm = 4;      // Every block reads all partial radii of its image, so the grid is small.
constexpr int kMaxTilePaddingN = 4;  // A matmul's blocks cover at most this multiple of its 32-column tiles.
constexpr int kMaxBlockM = 800;      // The tallest block of any matmul: 10 warps with 80 rows each.

struct KernelParams {
  GroupQuantizer quantizer;
  const __half* input;
  QuantizedRows output;
  const float* partial_radii;
  int partials_per_image, rows_per_image, blocks_per_image;
};

template <QuantScheme kScheme>
__global__ void __launch_bounds__(kThreadCount, kBlocksPerSm)
    quantize_images(const __grid_constant__ KernelParams params) {
  const QuantizerParams& quantizer = params.quantizer.params;
  const int64_t image_index = get_reversed_block_index() / params.blocks_per_image;
  const int thread_start = get_reversed_block_index() % params.blocks_per_image * kThreadCount + threadIdx.x;
  const int thread_count = params.blocks_per_image * kThreadCount, vectors_per_row = quantizer.channels / kVectorSize;
  const int64_t vector_count = static_cast<int64_t>(params.rows_per_image) * vectors_per_row;
  const __half* input = params.input + image_index * vector_count * kVectorSize;
  // The vector count is a multiple of 4, so the lanes of a group are in range together.
  const auto load_vector = [&](int64_t vector_index) {
    return vector_index < vector_count ? load_words<kVectorSize>(input + vector_index * kVectorSize)
                                       : PackedWords<__half, kVectorSize>{};
  };
  gpu::wait_for_inputs();

  PackedWords<__half, kVectorSize> words = load_vector(thread_start);
  float max_radius = 0.f;
  for (int index = threadIdx.x; index < params.partials_per_image; index += kThreadCount)
    max_radius = fmaxf(max_radius, params.partial_radii[image_index * params.partials_per_image + index]);
  const float scale =
      compute_shared_scale<kScheme>(quantizer, false, [&] { return reduce_max_in_block(max_radius, kThreadCount); });
  for (int64_t row = thread_start; row < params.rows_per_image; row += thread_count)
    params.output.row_scale[image_index * params.rows_per_image + row] = scale;

  const int row_step = thread_count / vectors_per_row, index_in_row_step = thread_count % vectors_per_row;
  int index_in_row = thread_start % vectors_per_row;
  unsigned row = image_index * params.rows_per_image + thread_start / vectors_per_row;
#pragma unroll 1
  for (int64_t index = thread_start; index - get_lane_index() < vector_count; index += thread_count) {
    FloatVector vector = convert_to_floats<__half>(words);
    words = load_vector(index + thread_count);
    const int group_start = index_in_row / kFastPathGroupLanes * kFastPathGroupSize;
    const float radius = params.quantizer.transform_group<kScheme>(vector, group_start);
    const GroupCodes codes = params.quantizer.compute_codes<kScheme>(vector, radius, scale);
    params.quantizer.store_codes(params.output, row, group_start, codes, index < vector_count);
    row += row_step, index_in_row += index_in_row_step;
    if (index_in_row >= vectors_per_row) ++row, index_in_row -= vectors_per_row;
  }
}

cudaError_t launch_quantize_images(const QuantizingMatmulParams& layer, const RadiusMeasurement& measurement,
                                   const LaunchContext& context) {
  const int rows_per_image = layer.output_shape.height * layer.output_shape.width;
  const int blocks_per_image =
      std::min<int64_t>(ceil_div(static_cast<int64_t>(rows_per_image) * layer.matmul.n, kThreadCount * kVectorSize),
                        ceil_div(kBlocksPerSm * context.sm_count, measurement.image_count));
  const KernelParams params = {{layer.output_quantizer},
                               static_cast<const __half*>(context.workspace),
                               layer.output,
                               measurement.partial_radii,
                               measurement.partials_per_image,
                               rows_per_image,
                               blocks_per_image};
  return gpu::launch_kernel(
      layer.output_quantizer.scheme == QuantScheme::kBalanced ? quantize_images<QuantScheme::kBalanced>
                                                              : quantize_images<QuantScheme::kTokenGroups>,
      {static_cast<int64_t>(measurement.image_count) * blocks_per_image, kThreadCount}, context, params);
}

size_t get_result_bytes(const QuantizingMatmulParams& layer) {
  return ceil_div(layer.output_shape.get_token_count() * layer.get_result_row_bytes(), kAlignment) * kAlignment;
}

}  // namespace

size_t get_quantizing_matmul_workspace_size(const QuantizingMatmulParams& layer) {
  if (!has_image_scale(layer.output_quantizer)) return get_result_bytes(layer);
  // A warp's tile has at least 16 x 32 elements, and the last block of each axis may extend past the output.
  const FeatureMapShape& shape = layer.output_shape;
  const size_t max_partials_per_image = (static_cast<size_t>(shape.height) * shape.width + kMaxBlockM) / kMmaM *
                                        (kMaxTilePaddingN * ceil_div(layer.matmul.n, kWarpTileN));
  return get_result_bytes(layer) + std::max(shape.batch_size * max_partials_per_image * sizeof(float),
                                            get_quantize_workspace_size(shape.batch_size));
}

cudaError_t launch_quantizing_matmul(const QuantizingMatmulParams& layer, const LaunchMatmul& launch_matmul,
                                     const LaunchContext& context) {
  const QuantizerParams& quantizer = layer.output_quantizer;
  const bool is_per_image = has_image_scale(quantizer);
  if (const auto status = is_per_image ? std::nullopt : try_launch_gemm_quantize(layer, context)) return *status;

  LaunchContext default_context = context;
  default_context.tactic = 0;
  default_context.workspace = static_cast<int8_t*>(context.workspace) + get_result_bytes(layer);
  const bool is_measured = is_per_image && is_fast_path_eligible(quantizer, layer.matmul.data_type);
  RadiusMeasurement measurement = {quantizer, layer.output_shape.batch_size,
                                   static_cast<float*>(default_context.workspace)};
  const cudaError_t status =
      launch_matmul(context.workspace, is_measured ? &measurement : nullptr, is_per_image ? context : default_context);
  if (status != cudaSuccess) return status;
  if (is_measured) return launch_quantize_images(layer, measurement, context);
  return launch_quantize(layer.make_result_tokens(context.workspace, layer.output_shape), {1, 1}, quantizer,
                         layer.output, default_context);
}

}  // namespace camoquant
