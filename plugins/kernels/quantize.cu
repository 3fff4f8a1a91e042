// Token quantization, with an optional row map, LayerNorm and concatenation of patches:
//
//   codes[row, :], row_scale[row] = quantize(concatenate(LayerNorm(x[token]) for each token of the row's patch))
//
//   block of 256 threads   | row 0                             | row 1 ...
//                          | token 0 | token 1 | ... in a patch |              get_lane_count() lanes per token
//   lane                   up to 5 vectors of 8 channels (register_tile.cuh)
//
// A row map (common/row_map.h) selects the tokens instead of the patch geometry. If it follows the LayerNorm, each of
// its segments is a token and each of its rows a patch.
//
// Rows of up to 10,240 channels are read once and stay in registers. token_quantizer.cuh has the arithmetic. For a
// per-image scale, compute_image_radii runs first and writes partial maxima to the workspace.
#include "token_quantizer.cuh"

namespace camoquant {
namespace {

constexpr int kThreadCount = kQuantizeThreadCount;
static_assert(kMaxPatchElementCount == kThreadCount * kMaxVectorsPerLane * kVectorSize);
constexpr int kMaxPartialsPerImage = kThreadCount;  // So that each thread loads one partial maximum.

struct KernelParams {
  TokenInput tokens;
  QuantizerParams quantizer;
  QuantizedRows codes;
  ThreadLayout layout;
  float* partial_radii;
  int log2_patch_size, log2_patch_width;
  int tokens_per_image;  // Without a per-image scale, the whole batch counts as one image.
  int blocks_per_image, partials_per_image;
};

// A thread's token, in patch-major order. Threads past the end repeat the last token, because shuffles need all lanes.
struct TokenCoordinates {
  int index;
  bool is_active;

  __device__ __forceinline__ TokenCoordinates(const KernelParams& params, int image_index, int block_index) {
    const int index_in_image =
        block_index * (kThreadCount >> params.layout.log2_lane_count) + params.layout.get_token_in_block();
    index = image_index * params.tokens_per_image + min(index_in_image, params.tokens_per_image - 1);
    is_active = index_in_image < params.tokens_per_image;
  }

  __device__ __forceinline__ TokenCoordinates(const KernelParams& params, unsigned block_index)
      : TokenCoordinates(params, block_index / params.blocks_per_image, block_index % params.blocks_per_image) {}

  __device__ __forceinline__ int get_row(const KernelParams& params) const { return index >> params.log2_patch_size; }
  __device__ __forceinline__ int get_index_in_patch(const KernelParams& params) const {
    return index & ((1 << params.log2_patch_size) - 1);
  }

  __device__ __forceinline__ int get_source_token(const KernelParams& params) const {
    if (params.log2_patch_size == 0 || params.tokens.map.table) return index;
    const unsigned width = params.tokens.shape.width, log2_width = params.log2_patch_width,
                   patches_per_row = width >> log2_width;
    const unsigned input_row = (get_row(params) / patches_per_row << (params.log2_patch_size - log2_width)) +
                               (get_index_in_patch(params) >> log2_width);
    return input_row * width + (get_row(params) % patches_per_row << log2_width) +
           (get_index_in_patch(params) & ((1 << log2_width) - 1));
  }
};

// The shuffle makes nvcc recompute what depends on the block index, which would spill if it stayed in registers.
__device__ __forceinline__ unsigned reload_block_index() { return gpu::make_warp_uniform(blockIdx.x); }

// Writes one partial maximum of the clip radii per block. Unlike atomics, this needs no zeroed memory.
template <QuantScheme kScheme, bool kIsFastPath>
__global__ void __launch_bounds__(kThreadCount, 2) compute_image_radii(const __grid_constant__ KernelParams params) {
  const int image_index = get_reversed_block_index() / params.partials_per_image,
            partial_index = get_reversed_block_index() % params.partials_per_image;
  prefetch_norm_table(params.tokens), prefetch_quantizer_tables(params.quantizer), prefetch_row_map(params.tokens);
  gpu::wait_for_inputs();
  float max_radius = 0.f;
  dispatch_layout<kIsFastPath>(params.layout, [&](auto fast_path_vector_count) {
    for (int block_index = partial_index; block_index < params.blocks_per_image;
         block_index += params.partials_per_image) {
      for (int pass_index = 0; pass_index < (fast_path_vector_count ? 1 : params.layout.pass_count); ++pass_index) {
        RegisterTile<fast_path_vector_count()> tile(params.layout, pass_index);
        tile.load_normalized_token(params.tokens, TokenCoordinates(params, image_index, block_index).index);
        float radii[tile.kCapacity];
        max_radius = fmaxf(max_radius, compute_group_radii<kScheme>(tile, params.quantizer, 0, radii));
      }
    }
  });
  max_radius = reduce_max_in_block(max_radius, kThreadCount);
  if (threadIdx.x == 0) params.partial_radii[get_reversed_block_index()] = max_radius;
}

template <QuantScheme kScheme, bool kIsFastPath>
__global__ void __launch_bounds__(kThreadCount, 2) quantize_tokens(const __grid_constant__ KernelParams params) {
  const ThreadLayout& layout = params.layout;
  const TokenCoordinates token(params, blockIdx.x);
  const int source_token = token.get_source_token(params);
  // A block holds complete patches. Unlike the token's index, the thread index needs no register.
  const int channel_start = (layout.get_token_in_block() & ((1 << params.log2_patch_size) - 1)) * layout.channel_count;
  int8_t* codes = get_token_codes(params.codes, params.quantizer, token.get_row(params), channel_start);
  prefetch_norm_table(params.tokens), prefetch_quantizer_tables(params.quantizer), prefetch_row_map(params.tokens);
  gpu::wait_for_inputs();

  const bool is_per_image = has_image_scale(params.quantizer);
  const auto reduce_radius = [&](float max_radius) {
    if (is_per_image)
      max_radius = params.partial_radii[reload_block_index() / params.blocks_per_image * params.partials_per_image +
                                        min(static_cast<int>(threadIdx.x), params.partials_per_image - 1)];
    return reduce_max_in_block(max_radius,
                               is_per_image ? kThreadCount : layout.get_lane_count() << params.log2_patch_size);
  };
  dispatch_layout<kIsFastPath>(layout, [&](auto fast_path_vector_count) {
    const float scale = quantize_token<kScheme, RegisterTile<fast_path_vector_count()>>(
        codes, token.is_active, params.quantizer, layout, channel_start,
        [&](auto& tile) { tile.load_normalized_token(params.tokens, source_token); }, reduce_radius);
    const TokenCoordinates stored_token(params, reload_block_index());
    if (token.is_active && layout.get_lane_in_token() == 0 && stored_token.get_index_in_patch(params) == 0)
      params.codes.row_scale[stored_token.get_row(params)] = scale;
  });
}

}  // namespace

size_t get_quantize_workspace_size(int64_t batch_size) { return batch_size * kMaxPartialsPerImage * sizeof(float); }

cudaError_t launch_quantize(const TokenInput& tokens, const int32_t (&patch)[2], const QuantizerParams& quantizer,
                            QuantizedRows codes, const LaunchContext& context) {
  const int token_count = tokens.shape.get_token_count(),
            image_count = has_image_scale(quantizer) ? tokens.shape.batch_size : 1;
  const int padded_channel_count = pad_channel_count(tokens.channels),
            patch_size = quantizer.channels / tokens.channels;
  const bool is_large =
      static_cast<int64_t>(token_count) * padded_channel_count > context.sm_count * kThreadCount * 4 * kVectorSize;
  const int target_vector_count = kTargetVectorsPerLane[context.tactic ? context.tactic - 1 : is_large ? 2 : 1];
  const ThreadLayout layout(tokens.channels, padded_channel_count, get_min_lane_count(quantizer),
                            std::min(kThreadCount / patch_size, tokens.norm_table ? kWarpSize : kThreadCount),
                            target_vector_count, is_fast_path_eligible(quantizer, tokens));
  const int blocks_per_image = ceil_div(token_count / image_count, kThreadCount / layout.get_lane_count()),
            partials_per_image = std::min(blocks_per_image, kMaxPartialsPerImage);
  const KernelParams params = {tokens,
                               quantizer,
                               codes,
                               layout,
                               static_cast<float*>(context.workspace),
                               __builtin_ctz(patch_size),
                               __builtin_ctz(patch[1]),
                               token_count / image_count,
                               blocks_per_image,
                               partials_per_image};
  if (has_image_scale(quantizer)) {
    const auto radius_kernel =
        dispatch_scheme(quantizer.scheme, layout.fast_path_vector_count, [](auto scheme, auto is_fast_path) {
          constexpr QuantScheme kScheme = scheme() == QuantScheme::kStatic ? QuantScheme::kTokenGroups : scheme();
          return compute_image_radii<kScheme, is_fast_path()>;
        });
    const cudaError_t status =
        gpu::launch_kernel(radius_kernel, {image_count * partials_per_image, kThreadCount}, context, params);
    if (status != cudaSuccess) return status;
  }
  const auto kernel =
      dispatch_scheme(quantizer.scheme, layout.fast_path_vector_count,
                      [](auto scheme, auto is_fast_path) { return quantize_tokens<scheme(), is_fast_path()>; });
  return gpu::launch_kernel(kernel, {image_count * blocks_per_image, kThreadCount}, context, params);
}

}  // namespace camoquant
