// A pointwise program (pointwise_program.h) in FP32, and an optional quantizer:
//
//   output[row, c] = program(x0[row, c], ..., x3[row, c])     or     codes[row, :], row_scale[row] = quantize(...)
//
// A thread interprets the program for 8 channels at a time. Its branches are uniform over the grid.
//
//   vectors of a block   | row 0: 0 1 2 ... | row 1: 0 1 2 ... | ...      consecutive threads, consecutive vectors
//
//   without a quantizer  one vector per thread, stored in FP16. A row of over 256 vectors spans several blocks.
//   with a quantizer     1. The threads write the block's rows to shared memory as [row][channel].
//                        2. After a barrier, groups of lanes quantize complete rows (token_quantizer.cuh).
//
// For a per-image scale, compute_program_radii runs the program first, and writes partial maxima to the workspace.
#include "pointwise.h"
#include "pointwise_interpreter.h"
#include "token_quantizer.cuh"

namespace camoquant {
namespace {

constexpr int kThreadCount = kQuantizeThreadCount;
constexpr int kMaxPartialsPerImage = kThreadCount;  // So that each thread loads one partial maximum.
using HalfWords = PackedWords<uint16_t, kVectorSize>;

struct OutputParams {
  PointwiseParams pointwise;
  __half* output;
  int row_count, vectors_per_row, rows_per_block, blocks_per_row;
};

struct QuantizeParams {
  PointwiseParams pointwise;
  QuantizerParams quantizer;
  QuantizedRows codes;
  ThreadLayout layout;
  float* partial_radii;
  int rows_per_image;  // Without a per-image scale, the whole batch counts as one image.
  int blocks_per_image, partials_per_image;
};

// Returns 8 channels of an operand from `channel_index`. Those past the result's channel count are undefined.
__device__ __forceinline__ HalfWords load_operand_words(const PointwiseParams& pointwise, int operand_index,
                                                        const PixelCoordinates& pixel, int channel_index) {
  const ProgramOperand& operand = pointwise.operands[operand_index];
  const uint16_t* source = operand.get_pixel_data(pixel);
  if ((operand.pitch | pointwise.program.channel_offsets[operand_index]) % kVectorSize == 0)
    return load_words<kVectorSize>(source + channel_index);
  if (operand.pitch == 1) {
    const uint32_t word = *source * 0x10001u;
    return {word, word, word, word};
  }
  HalfWords words = {};
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i)
    if (channel_index + i < pointwise.program.channel_count)
      words[i / 2] |= static_cast<uint32_t>(source[channel_index + i]) << i % 2 * 16;
  return words;
}

// Returns 8 channels of the result from `channel_index`. Those past its channel count are undefined.
__device__ __forceinline__ FloatVector compute_program_vector(const PointwiseParams& pointwise, int row,
                                                              int channel_index) {
  const PointwiseProgram& program = pointwise.program;
  const PixelCoordinates pixel(row, pointwise.shape);
  HalfWords words[kMaxProgramOperandCount] = {};  // All loads are issued first, to overlap their latencies.
#pragma unroll
  for (int i = 0; i < kMaxProgramOperandCount; ++i)
    if (i < program.operand_count) words[i] = load_operand_words(pointwise, i, pixel, channel_index);
  const auto apply_function = [&](FloatVector vector, int function_index) {
    dispatch_program_function(program, function_index, [&](auto function) {
#pragma unroll
      for (float& value : vector.values) value = function(value);
    });
    return vector;
  };
  return interpret_program(
      program,
      [&](int operand_index, int function_index) {
        return apply_function(convert_to_floats<__half>(words[operand_index]), function_index);
      },
      [&](FloatVector lhs, const FloatVector& rhs, bool is_product, int function_index) {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) lhs[i] = is_product ? lhs[i] * rhs[i] : lhs[i] + rhs[i];
        return apply_function(lhs, function_index);
      });
}

__global__ void __launch_bounds__(kThreadCount) compute_program(const __grid_constant__ OutputParams params) {
  const unsigned row_group = get_reversed_block_index() / params.blocks_per_row,
                 vector_index = get_reversed_block_index() % params.blocks_per_row * kThreadCount + threadIdx.x;
  const int channel_count = params.pointwise.program.channel_count,
            row_in_block = vector_index / params.vectors_per_row,
            row = row_group * params.rows_per_block + row_in_block,
            channel_index = vector_index % params.vectors_per_row * kVectorSize;
  gpu::wait_for_inputs();
  if (row_in_block >= params.rows_per_block || row >= params.row_count) return;
  const FloatVector vector = compute_program_vector(params.pointwise, row, channel_index);
  __half* destination = gpu::offset_pointer(params.output + channel_index, row, channel_count * sizeof(__half));
  if (channel_count % kVectorSize == 0) return store_floats(destination, vector);
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i)
    if (channel_index + i < channel_count) destination[i] = vector[i];
}

// The rows of one block in shared memory, padded with zeros to whole vectors.
class StagedRows {
 public:
  // Computes the rows of block `block_index` of image `image_index`. All threads of the block must call it.
  __device__ __forceinline__ StagedRows(const QuantizeParams& params, int image_index, int block_index) {
    const int rows_per_block = kThreadCount >> params.layout.log2_lane_count,
              row_start = image_index * params.rows_per_image + block_index * rows_per_block,
              row_count = min(rows_per_block, params.rows_per_image - block_index * rows_per_block),
              channel_count = params.layout.channel_count, vectors_per_row = ceil_div(channel_count, kVectorSize);
    float* shared_rows = reinterpret_cast<float*>(gpu::get_shared_memory());
#pragma unroll 1
    for (unsigned index = threadIdx.x; index < row_count * vectors_per_row; index += kThreadCount) {
      const int channel_index = index % vectors_per_row * kVectorSize;
      FloatVector vector = compute_program_vector(params.pointwise, row_start + index / vectors_per_row, channel_index);
      if (channel_count % kVectorSize != 0) {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i)
          if (channel_index + i >= channel_count) vector[i] = 0.f;
      }
      store_floats(shared_rows + index * kVectorSize, vector);
    }
    __syncthreads();
    const int row_in_block = min(params.layout.get_token_in_block(), row_count - 1);
    row = row_start + row_in_block;
    is_active = params.layout.get_token_in_block() < row_count;
    values = shared_rows + row_in_block * vectors_per_row * kVectorSize;
  }

  // This thread's row. Threads past the last row repeat it, because shuffles need all lanes.
  int row;
  bool is_active;
  const float* values;
};

// Writes one partial maximum of the clip radii per block.
template <QuantScheme kScheme, bool kIsFastPath>
__global__ void __launch_bounds__(kThreadCount, 2)
    compute_program_radii(const __grid_constant__ QuantizeParams params) {
  const int image_index = get_reversed_block_index() / params.partials_per_image;
  prefetch_quantizer_tables(params.quantizer);
  gpu::wait_for_inputs();
  float max_radius = 0.f;
#pragma unroll 1
  for (int block_index = get_reversed_block_index() % params.partials_per_image; block_index < params.blocks_per_image;
       block_index += params.partials_per_image) {
    const StagedRows rows(params, image_index, block_index);
    dispatch_layout<kIsFastPath>(params.layout, [&](auto fast_path_vector_count) {
      RegisterTile<fast_path_vector_count()> tile(params.layout, 0);
      tile.load_aligned_token(rows.values);
      float radii[tile.kCapacity];
      max_radius = fmaxf(max_radius, compute_group_radii<kScheme>(tile, params.quantizer, 0, radii));
    });
    __syncthreads();
  }
  max_radius = reduce_max_in_block(max_radius, kThreadCount);
  if (threadIdx.x == 0) params.partial_radii[get_reversed_block_index()] = max_radius;
}

template <QuantScheme kScheme, bool kIsFastPath>
__global__ void __launch_bounds__(kThreadCount, 2) quantize_program(const __grid_constant__ QuantizeParams params) {
  const ThreadLayout& layout = params.layout;
  const int image_index = blockIdx.x / params.blocks_per_image;
  prefetch_quantizer_tables(params.quantizer);
  gpu::wait_for_inputs();
  const StagedRows rows(params, image_index, blockIdx.x % params.blocks_per_image);
  const auto reduce_radius = [&](float max_radius) {
    const bool is_per_image = has_image_scale(params.quantizer);
    if (is_per_image)
      max_radius = params.partial_radii[image_index * params.partials_per_image +
                                        min(static_cast<int>(threadIdx.x), params.partials_per_image - 1)];
    return reduce_max_in_block(max_radius, is_per_image ? kThreadCount : layout.get_lane_count());
  };
  dispatch_layout<kIsFastPath>(layout, [&](auto fast_path_vector_count) {
    const float scale = quantize_token<kScheme, RegisterTile<fast_path_vector_count()>>(
        get_token_codes(params.codes, params.quantizer, rows.row), rows.is_active, params.quantizer, layout, 0,
        [&](auto& tile) { tile.load_aligned_token(rows.values); }, reduce_radius);
    if (rows.is_active && layout.get_lane_in_token() == 0) params.codes.row_scale[rows.row] = scale;
  });
}

cudaError_t launch_program(const PointwiseParams& pointwise, __half* output, const LaunchContext& context) {
  const int row_count = pointwise.shape.get_token_count(),
            vectors_per_row = ceil_div(pointwise.program.channel_count, kVectorSize),
            rows_per_block = std::max(kThreadCount / vectors_per_row, 1),
            blocks_per_row = ceil_div(vectors_per_row, kThreadCount);
  const LaunchDims grid = {ceil_div<int64_t>(row_count, rows_per_block) * blocks_per_row,
                           std::min(round_up(rows_per_block * vectors_per_row, kWarpSize), kThreadCount)};
  const OutputParams params = {pointwise, output, row_count, vectors_per_row, rows_per_block, blocks_per_row};
  return gpu::launch_kernel(compute_program, grid, context, params);
}

cudaError_t launch_program_quantizer(const PointwiseParams& pointwise, const QuantizerParams& quantizer,
                                     QuantizedRows codes, const LaunchContext& context) {
  const int row_count = pointwise.shape.get_token_count(),
            image_count = has_image_scale(quantizer) ? pointwise.shape.batch_size : 1,
            padded_channel_count = pad_channel_count(quantizer.channels);
  const bool is_large =
      static_cast<int64_t>(row_count) * padded_channel_count > context.sm_count * kThreadCount * 4 * kVectorSize;
  const ThreadLayout layout(quantizer.channels, padded_channel_count, get_min_lane_count(quantizer), kThreadCount,
                            kTargetVectorsPerLane[context.tactic ? context.tactic - 1
                                                  : is_large     ? 2
                                                                 : 1],
                            is_fast_path_eligible(quantizer, DataType::kFloat16));
  const int rows_per_block = kThreadCount / layout.get_lane_count(),
            blocks_per_image = ceil_div(row_count / image_count, rows_per_block),
            partials_per_image = std::min(blocks_per_image, kMaxPartialsPerImage),
            shared_bytes = rows_per_block * round_up(quantizer.channels, kVectorSize) * sizeof(float);
  const QuantizeParams params = {pointwise,
                                 quantizer,
                                 codes,
                                 layout,
                                 static_cast<float*>(context.workspace),
                                 row_count / image_count,
                                 blocks_per_image,
                                 partials_per_image};
  return dispatch_scheme(quantizer.scheme, layout.fast_path_vector_count, [&](auto scheme, auto is_fast_path) {
    constexpr QuantScheme kScheme = scheme() == QuantScheme::kStatic ? QuantScheme::kTokenGroups : scheme();
    if (has_image_scale(quantizer)) {
      const LaunchDims grid = {image_count * partials_per_image, kThreadCount, shared_bytes};
      const cudaError_t status =
          gpu::launch_kernel(compute_program_radii<kScheme, is_fast_path()>, grid, context, params);
      if (status != cudaSuccess) return status;
    }
    const LaunchDims grid = {image_count * blocks_per_image, kThreadCount, shared_bytes};
    return gpu::launch_kernel(quantize_program<kScheme, is_fast_path()>, grid, context, params);
  });
}

}  // namespace

cudaError_t launch_pointwise(const PointwiseParams& pointwise, const QuantizerParams* quantizer, QuantizedRows codes,
                             void* output, const LaunchContext& context) {
  return quantizer ? launch_program_quantizer(pointwise, *quantizer, codes, context)
                   : launch_program(pointwise, static_cast<__half*>(output), context);
}

}  // namespace camoquant
