// A standalone GatherRows or ConcatRows, for consumers that cannot read through a row map:
//
//   output[row, segment, :] = the segment that the map selects, or zeros      (common/row_map.h)
//
//   block of 256 threads   | row 0: 1 to 256 lanes | row 1 | ... |
//   lane                   every lane_count-th vector of 8 channels in its row, 4 at a time
#include "gather_rows.h"
#include "register_tile.cuh"

namespace camoquant {
namespace {

constexpr int kThreadCount = 256, kVectorsPerLane = 4;
constexpr int kMinLaneCount = 4;  // Four lanes access 64 consecutive bytes.

struct KernelParams {
  TokenInput tokens;
  ThreadLayout layout;
  __half* output;
};

__global__ void __launch_bounds__(kThreadCount) gather_rows(const __grid_constant__ KernelParams params) {
  using Words = PackedWords<__half, kVectorSize>;
  const ThreadLayout& layout = params.layout;
  const int row_index = blockIdx.x * (kThreadCount >> layout.log2_lane_count) + layout.get_token_in_block();
  prefetch_row_map(params.tokens);
  gpu::wait_for_inputs();
  if (row_index >= params.tokens.shape.get_token_count()) return;
  const GatheredRow row(params.tokens.map, row_index);
  __half* output = gpu::offset_pointer(params.output, row_index, layout.channel_count * sizeof(__half));
  const int stride = kVectorSize << layout.log2_lane_count;
#pragma unroll 1
  for (int start = layout.get_lane_in_token() * kVectorSize; start < layout.channel_count;
       start += kVectorsPerLane * stride) {
    SourceElement sources[kVectorsPerLane];
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i)
      sources[i] = row.find_channel(start + i * stride < layout.channel_count ? start + i * stride : start);
    Words words[kVectorsPerLane] = {};
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i)
      if (start + i * stride < layout.channel_count && !sources[i].is_zero)
        words[i] = load_words<kVectorSize>(sources[i].get_address<__half>());
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i)
      if (start + i * stride < layout.channel_count) *reinterpret_cast<Words*>(output + start + i * stride) = words[i];
  }
}

}  // namespace

cudaError_t launch_gather_rows(const TokenInput& tokens, void* output, const LaunchContext& context) {
  const int64_t row_count = tokens.shape.get_token_count();
  const bool is_large = row_count * tokens.channels > context.sm_count * kThreadCount * kVectorsPerLane * kVectorSize;
  const int target_vector_count = context.tactic ? kTargetVectorsPerLane[context.tactic - 1]
                                  : is_large     ? kVectorsPerLane
                                                 : 1;
  const ThreadLayout layout(tokens.channels, tokens.channels, kMinLaneCount, kThreadCount, target_vector_count, false);
  const KernelParams params = {tokens, layout, static_cast<__half*>(output)};
  return gpu::launch_kernel(gather_rows, {ceil_div(row_count, kThreadCount / layout.get_lane_count()), kThreadCount},
                            context, params);
}

}  // namespace camoquant
