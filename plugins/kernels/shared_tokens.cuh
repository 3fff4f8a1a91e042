// Quantization of FP32 tokens that a block has written to shared memory as [token][channel].
#pragma once

#include "token_quantizer.cuh"

namespace camoquant {

// Waits for the writes to `shared_tokens`, and quantizes its first `token_count` tokens. All threads must call it.
// @param get_row_index Maps a token's index in the block to its row of `codes`, or to a negative value to discard it.
// @param transform_tile Edits the RegisterTile of a token before it is quantized.
template <QuantScheme kScheme, bool kIsFastPath, int kInterleaveLanes, class GetRowIndex, class TransformTile>
__device__ __forceinline__ void quantize_shared_tokens(const float* shared_tokens, int token_count,
                                                       const QuantizerParams& quantizer, const ThreadLayout& layout,
                                                       const QuantizedRows& codes, GetRowIndex get_row_index,
                                                       TransformTile transform_tile) {
  __syncthreads();
  dispatch_layout<kIsFastPath>(layout, [&](auto fast_path_vector_count) {
  // Shuffles need full warps, so lanes past the last token repeat it.
#pragma unroll 1
    for (int thread_start = gpu::make_warp_uniform(get_warp_index()) * kWarpSize;
         thread_start < token_count << layout.log2_lane_count; thread_start += blockDim.x) {
      const int unclamped_index = (thread_start + get_lane_index()) >> layout.log2_lane_count,
                token_index = min(unclamped_index, token_count - 1), row_index = get_row_index(token_index);
      const bool is_active = unclamped_index < token_count && row_index >= 0;
      const float scale = quantize_token<kScheme, RegisterTile<fast_path_vector_count(), kInterleaveLanes>>(
          get_token_codes(codes, quantizer, row_index), is_active, quantizer, layout, [&](auto& tile) {
            tile.load_aligned_token(shared_tokens + token_index * layout.channel_count);
            transform_tile(tile);
          });
      if (is_active && layout.get_lane_in_token() == 0) codes.row_scale[row_index] = scale;
    }
  });
}

}  // namespace camoquant
