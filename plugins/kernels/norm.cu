// A standalone LayerNorm, for outputs that feed unquantized ops:
//
//   output[token, :] = (x - mean(x)) * rsqrt(variance(x) + epsilon) * gamma + beta,   where x = input[token, :]
//
// With a row map, x is a row of its result (common/row_map.h).
//
//   block of 128 threads   | token 0: 4 to 32 lanes | token 1 | ... |
//   lane                   up to 5 vectors of 8 channels (register_tile.cuh)
#include "register_tile.cuh"

namespace camoquant {
namespace {

constexpr int kThreadCount = 128;

struct KernelParams {
  TokenInput tokens;
  ThreadLayout layout;
  __half* output;
};

__global__ void __launch_bounds__(kThreadCount, 4) normalize_tokens(const __grid_constant__ KernelParams params) {
  const ThreadLayout& layout = params.layout;
  const int token_index = blockIdx.x * (kThreadCount >> layout.log2_lane_count) + layout.get_token_in_block(),
            token_count = params.tokens.shape.get_token_count();
  prefetch_norm_table(params.tokens), prefetch_row_map(params.tokens);
  gpu::wait_for_inputs();
  dispatch_any_layout(layout, [&](auto fast_path_vector_count) {
    RegisterTile<fast_path_vector_count()> tile(layout, 0);
    tile.load_normalized_token(params.tokens, min(token_index, token_count - 1));
    __half* output = gpu::offset_pointer(params.output, token_index, layout.channel_count * sizeof(__half));
    tile.for_each_vector([&](int index) {
      if (token_index < token_count && tile.is_in_range(index, layout.channel_count))
        store_floats(output + tile.get_channel(index), tile.vectors[index]);
    });
  });
}

}  // namespace

cudaError_t launch_layer_norm(const TokenInput& tokens, void* output, const LaunchContext& context) {
  const ThreadLayout layout(tokens.channels, tokens.channels, 4, kWarpSize,
                            kTargetVectorsPerLane[context.tactic ? context.tactic - 1 : 2], true);
  const KernelParams params = {tokens, layout, static_cast<__half*>(output)};
  return gpu::launch_kernel(
      normalize_tokens,
      {ceil_div(tokens.shape.get_token_count(), kThreadCount / layout.get_lane_count()), kThreadCount}, context,
      params);
}

}  // namespace camoquant
