// DctBandQuantize, after a row map and a LayerNorm, or after a 3 x 3 depthwise convolution and its activation:
//
//   codes[tile, band, :] = quantize_band(DCT((prologue(x)[tile] - mean) * smoothing_scale)[band, :])
//
// A block processes `slices_per_block` channel slices of one tile, one after another:
//
//                 <- slice: 32 (or 64) channels
//                 +------+------+------+------+     1. Each thread loads 8 channels of every token_stride-th token.
//   token 0       |  t0  |  t1  |  t2  |  t3  |     2. The block transforms the slice in shared memory (dct.cuh).
//   token 1       |  t4  |  t5  |  t6  |  t7  |     3. With the same mapping over retained bands, each thread
//   ...           +------+------+------+------+        quantizes and stores 8 channels.
//
// LayerNorm needs all channels, so each block first computes the moments of its tile's tokens. With a depthwise
// convolution, a thread filters a strip of 3 adjacent tokens in step 1, from 3 x 5 tokens of the input.
#include "activation.cuh"
#include "band_codes.cuh"
#include "register_tile.cuh"

namespace camoquant {
namespace {

using DctTile = SharedDctTile<DctDirection::kForward>;

constexpr int kMaxThreadCount = 384;
constexpr int kLoadsInFlight = 3;  // Vectors that a thread loads before it uses the first, to hide latency.
constexpr int kStripWidth = 3;

// Each source has its own kernel, so that the others do not add to its registers.
enum class TokenSource { kMemory, kRowMap, kDepthwise };

struct KernelParams {
  BandQuantizeParams layer;
  ThreadLayout layout;
  int log2_slice_vector_count;
  int slices_per_block, blocks_per_tile;
};

struct alignas(16) SharedTables {
  float matrices[DctTile::kMatrixBytes / sizeof(float)];
  Moments moments[kMaxTileTokens];
  SharedBandTables bands;
};

template <TokenSource kSource>
__device__ __forceinline__ void compute_token_moments(const KernelParams& params, const DctTile& dct_tile,
                                                      int token_start, SharedTables& tables) {
  const ThreadLayout& layout = params.layout;
  const TokenInput& tokens = params.layer.tokens;
  dispatch_any_layout(layout, [&](auto fast_path_vector_count) {
#pragma unroll 1
    for (int thread_start = gpu::make_warp_uniform(get_warp_index()) * kWarpSize;
         thread_start < dct_tile.get_token_count() << layout.log2_lane_count; thread_start += blockDim.x) {
      const int token_index = (thread_start + get_lane_index()) >> layout.log2_lane_count,
                row = token_start + dct_tile.get_token_offset(min(token_index, dct_tile.get_token_count() - 1));
      RegisterTile<fast_path_vector_count()> tile(layout, 0);
      if constexpr (kSource == TokenSource::kRowMap)
        tile.gather_token(tokens, GatheredRow(tokens.map, row));
      else
        tile.load_token(tokens, row);
      const Moments moments = tile.subtract_mean(tokens.epsilon);
      if (layout.get_lane_in_token() == 0 && token_index < dct_tile.get_token_count())
        tables.moments[token_index] = moments;
    }
  });
}

// Normalizes and smooths the 8 channels from `channel_index` of this thread's tokens into `dct_tile`. Padding is zero.
template <TokenSource kSource, class T>
__device__ __forceinline__ void load_smoothed_slice(const KernelParams& params, const T* input, const DctTile& dct_tile,
                                                    const SharedTables& tables, int token_start, int channel_index,
                                                    int slice_offset) {
  const TokenInput& tokens = params.layer.tokens;
  const int channel_count = tokens.channels, token_stride = blockDim.x >> params.log2_slice_vector_count;
  const ChannelSmoother smoother(params.layer.quantizer, channel_index);
  const bool is_in_range = channel_index < channel_count;
#pragma unroll 1
  for (int tile_token = threadIdx.x >> params.log2_slice_vector_count; tile_token < dct_tile.get_token_count();
       tile_token += kLoadsInFlight * token_stride) {
    const auto get_row = [&](int load_index) {
      return token_start +
             dct_tile.get_token_offset(min(tile_token + load_index * token_stride, dct_tile.get_token_count() - 1));
    };
    const auto get_token_data = [&](int load_index) {
      return gpu::offset_pointer(input, get_row(load_index), channel_count * sizeof(T));
    };
    FloatVector vectors[kLoadsInFlight];
    bool is_zero_padding[kLoadsInFlight] = {};
    if constexpr (kSource == TokenSource::kRowMap) {
      SourceElement sources[kLoadsInFlight];
#pragma unroll
      for (int load_index = 0; load_index < kLoadsInFlight; ++load_index)
        sources[load_index] =
            GatheredRow(tokens.map, get_row(load_index)).find_channel(is_in_range ? channel_index : 0);
      PackedWords<T, kVectorSize> words[kLoadsInFlight] = {};
#pragma unroll
      for (int load_index = 0; load_index < kLoadsInFlight; ++load_index)
        if (is_in_range && !sources[load_index].is_zero)
          words[load_index] = load_words<kVectorSize>(sources[load_index].template get_address<T>());
#pragma unroll
      for (int load_index = 0; load_index < kLoadsInFlight; ++load_index) {
        vectors[load_index] = convert_to_floats<T>(words[load_index]);
        is_zero_padding[load_index] = tokens.map.is_after_norm && sources[load_index].is_zero;
      }
    } else if (channel_count % kVectorSize == 0 && is_in_range) {
#pragma unroll
      for (int load_index = 0; load_index < kLoadsInFlight; ++load_index)
        vectors[load_index] = load_floats<kVectorSize>(get_token_data(load_index) + channel_index);
    } else {
#pragma unroll
      for (int load_index = 0; load_index < kLoadsInFlight; ++load_index)
        vectors[load_index] = load_padded_vector(get_token_data(load_index), channel_index, channel_count);
    }
#pragma unroll
    for (int load_index = 0; load_index < kLoadsInFlight; ++load_index) {
      const int token_index = tile_token + load_index * token_stride;
      if (token_index >= dct_tile.get_token_count()) break;
      if (tokens.norm_table && is_in_range && !is_zero_padding[load_index])
        tables.moments[token_index].normalize_vector(vectors[load_index], tokens.norm_table + channel_index,
                                                     channel_count);
      smoother.store_smoothed(dct_tile.get_values(token_index) + slice_offset, vectors[load_index]);
    }
  }
}

// Computes the depthwise convolution for 8 channels of the strip that starts at pixel (y, x) of the image that starts
// at the token `image_start`.
__device__ __forceinline__ void filter_strip(const BandQuantizeParams& layer, int image_start, int y, int x,
                                             int channel_index, FloatVector (&results)[kStripWidth]) {
  const FeatureMapShape& shape = layer.tokens.shape;
  const int channel_count = layer.tokens.channels;
  const __half* input = static_cast<const __half*>(layer.tokens.data) + channel_index;
  const auto load_filter_row = [&](int row) {
    return load_floats<kVectorSize>(layer.filter_table + row * channel_count + channel_index);
  };
#pragma unroll
  for (FloatVector& result : results) result = load_filter_row(kFilterTableRows - 1);
#pragma unroll 1
  for (int input_y = max(y - 1, 0); input_y < min(y + 2, shape.height); ++input_y) {
    PackedWords<__half, kVectorSize> words[kStripWidth + 2] = {};
#pragma unroll
    for (int column = 0; column < kStripWidth + 2; ++column)
      if (const int input_x = x + column - 1; input_x >= 0 && input_x < shape.width)
        words[column] = load_words<kVectorSize>(
            gpu::offset_pointer(input, image_start + input_y * shape.width + input_x, channel_count * sizeof(__half)));
#pragma unroll
    for (int tap_x = 0; tap_x < 3; ++tap_x) {
      const FloatVector taps = load_filter_row(3 * (input_y - y + 1) + tap_x);
#pragma unroll
      for (int column = 0; column < kStripWidth; ++column) {
        const FloatVector values = convert_to_floats<__half>(words[column + tap_x]);
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) results[column][i] += values[i] * taps[i];
      }
    }
  }
}

// Filters, activates and smooths the 8 channels from `channel_index` of this thread's strips into `dct_tile`.
__device__ __forceinline__ void load_filtered_slice(const KernelParams& params, const DctTile& dct_tile,
                                                    int token_start, int channel_index, int slice_offset) {
  const BandQuantizeParams& layer = params.layer;
  const FeatureMapShape& shape = layer.tokens.shape;
  const int tile_height = layer.quantizer.bands.tile_shape[0], tile_width = layer.quantizer.bands.tile_shape[1],
            strips_per_line = ceil_div(tile_width, kStripWidth);
  const int top = token_start / shape.width % shape.height, left = token_start % shape.width,
            image_start = token_start - top * shape.width - left;
#pragma unroll 1
  for (int strip_index = threadIdx.x >> params.log2_slice_vector_count; strip_index < tile_height * strips_per_line;
       strip_index += blockDim.x >> params.log2_slice_vector_count) {
    const int y = strip_index / strips_per_line, x = strip_index % strips_per_line * kStripWidth;
    FloatVector results[kStripWidth] = {};
    if (channel_index < layer.tokens.channels)
      filter_strip(layer, image_start, top + y, left + x, channel_index, results);
    apply_activation(results, layer.activation);
    const ChannelSmoother smoother(layer.quantizer, channel_index);
#pragma unroll
    for (int column = 0; column < kStripWidth; ++column)
      if (x + column < tile_width)
        smoother.store_smoothed(dct_tile.get_values(y * tile_width + x + column) + slice_offset, results[column]);
  }
}

template <TokenSource kSource>
__global__ void __launch_bounds__(kMaxThreadCount, 1) quantize_bands(const __grid_constant__ KernelParams params) {
  SharedTables& tables = *reinterpret_cast<SharedTables*>(gpu::get_shared_memory());
  const TokenInput& tokens = params.layer.tokens;
  const BandQuantizerParams& quantizer = params.layer.quantizer;
  const int slice_channel_count = kVectorSize << params.log2_slice_vector_count,
            slice_offset = threadIdx.x * kVectorSize & (slice_channel_count - 1);
  const int tile_index = get_reversed_block_index() / params.blocks_per_tile,
            channel_start =
                get_reversed_block_index() % params.blocks_per_tile * params.slices_per_block * slice_channel_count;
  const int channel_end =
      min(channel_start + params.slices_per_block * slice_channel_count, pad_channel_count(tokens.channels));
  prefetch_norm_table(tokens), prefetch_row_map(tokens);
  prefetch_table(params.layer.filter_table, kFilterTableRows * tokens.channels * sizeof(float));
  prefetch_table(quantizer.smoothing_table, 2 * tokens.channels * sizeof(float));
  prefetch_table(quantizer.quant_table, quantizer.bands.band_count * sizeof(StaticQuantizer<float>));
  prefetch_table(quantizer.bands.indices, quantizer.bands.band_count * sizeof(int32_t));
  const DctTile dct_tile(quantizer.bands, tables.matrices, &tables + 1, slice_channel_count);
  const int token_start = dct_tile.get_token_start(tile_index);
  gpu::wait_for_inputs();

  tables.bands.load_tables(quantizer);
  if constexpr (kSource != TokenSource::kDepthwise) {
    if (tokens.norm_table) compute_token_moments<kSource>(params, dct_tile, token_start, tables);
  }
#pragma unroll 1
  for (int slice_start = channel_start; slice_start < channel_end; slice_start += slice_channel_count) {
    const int channel_index = slice_start + slice_offset;
    if (tokens.norm_table || slice_start > channel_start) __syncthreads();
    if constexpr (kSource == TokenSource::kDepthwise) {
      load_filtered_slice(params, dct_tile, token_start, channel_index, slice_offset);
    } else {
      dispatch_data_type(tokens.data, tokens.data_type, [&](const auto* input) {
        load_smoothed_slice<kSource>(params, input, dct_tile, tables, token_start, channel_index, slice_offset);
      });
    }
    dct_tile.apply_dct();
    tables.bands.store_codes(quantizer, dct_tile, tile_index, slice_start, params.log2_slice_vector_count);
  }
}

}  // namespace

cudaError_t launch_band_quantize(const BandQuantizeParams& layer, const LaunchContext& context) {
  struct Tactic {
    int log2_slice_vector_count, thread_count, slices_per_block;
  };
  constexpr Tactic kTactics[kBandQuantizeTacticCount] = {{2, 384, 1}, {3, 384, 1}, {3, 192, 1},
                                                         {3, 128, 1}, {2, 192, 1}, {2, 192, 3}};
  const TokenInput& tokens = layer.tokens;
  const BandParams& bands = layer.quantizer.bands;
  const int padded_channel_count = pad_channel_count(tokens.channels);
  const bool is_large = static_cast<int64_t>(bands.get_tile_count()) * padded_channel_count > 64 * context.sm_count;
  const Tactic tactic = kTactics[context.tactic      ? context.tactic - 1
                                 : is_large          ? (tokens.norm_table ? 5 : 2)
                                 : tokens.norm_table ? 0
                                                     : 4];
  const int slice_channel_count = kVectorSize << tactic.log2_slice_vector_count,
            blocks_per_tile = ceil_div(padded_channel_count, slice_channel_count * tactic.slices_per_block);
  const KernelParams params = {layer,
                               ThreadLayout(tokens.channels, tokens.channels, 4, kWarpSize, kMaxVectorsPerLane,
                                            tokens.data_type == DataType::kFloat16),
                               tactic.log2_slice_vector_count, tactic.slices_per_block, blocks_per_tile};
  const LaunchDims grid = {
      static_cast<int64_t>(bands.get_tile_count()) * blocks_per_tile, tactic.thread_count,
      static_cast<int>(sizeof(SharedTables)) + DctTile::get_value_bytes(bands, slice_channel_count)};
  const auto kernel = layer.filter_table ? quantize_bands<TokenSource::kDepthwise>
                      : tokens.map.table ? quantize_bands<TokenSource::kRowMap>
                                         : quantize_bands<TokenSource::kMemory>;
  return gpu::launch_kernel(kernel, grid, context, params);
}

}  // namespace camoquant
