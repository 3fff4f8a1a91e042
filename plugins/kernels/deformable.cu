// The sampling step of a deformable convolution, on FP16 channels-last feature maps:
//
//   output[pixel, tap, :] = bilinear sample of the input at the tap's position + tap_offsets[pixel, tap]
//
//   a group of pixels   | pixel 0                   | pixel 1 | ...      blocks_per_group blocks of 256 threads
//   tap                 | 0             | 1 | ...   | ...
//   thread              | t0 | t1 | ... | ...
//
// A thread computes 8 channels of one tap from 4 input pixels.
#include "deformable.h"
#include "tap_sampler.h"
#include "vector.cuh"

namespace camoquant {
namespace {

constexpr int kThreadCount = 256;

struct KernelParams {
  DeformableParams patches;
  FeatureMapShape output_shape;
  __half* output;
  unsigned pixel_count, pixels_per_group, blocks_per_group;
};

__global__ void __launch_bounds__(kThreadCount) sample_patches(const __grid_constant__ KernelParams params) {
  const DeformableParams& patches = params.patches;
  const int channel_count = patches.input.channels, tap_count = patches.get_tap_count();
  const unsigned vectors_per_tap = channel_count / kVectorSize,
                 vector_index = blockIdx.x % params.blocks_per_group * kThreadCount + threadIdx.x,
                 tap_in_group = vector_index / vectors_per_tap, pixel_in_group = tap_in_group / tap_count,
                 tap_index = tap_in_group % tap_count, channel_index = vector_index % vectors_per_tap * kVectorSize,
                 pixel = blockIdx.x / params.blocks_per_group * params.pixels_per_group + pixel_in_group;
  gpu::wait_for_inputs();
  if (pixel_in_group >= params.pixels_per_group || pixel >= params.pixel_count) return;

  const int64_t sample_index = int64_t{pixel} * tap_count + tap_index;
  const __half* offsets = static_cast<const __half*>(patches.tap_offsets) + 2 * sample_index;
  const TapSampler sampler(patches, params.output_shape, pixel, tap_index, __half2float(offsets[0]),
                           __half2float(offsets[1]));
  AlignedArray<float, kVectorSize> corners[TapSampler::kCornerCount], result;
#pragma unroll
  for (int corner = 0; corner < TapSampler::kCornerCount; ++corner)
    corners[corner] =
        load_floats<kVectorSize>(gpu::offset_pointer(static_cast<const __half*>(patches.input.data) + channel_index,
                                                     sampler.pixel_indices[corner], channel_count * sizeof(__half)));
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i)
    result[i] = sampler.interpolate_corners([&](int corner) { return corners[corner][i]; });
  store_floats(params.output + sample_index * channel_count + channel_index, result);
}

}  // namespace

cudaError_t launch_deformable_patches(const DeformableParams& patches, void* output, const LaunchContext& context) {
  constexpr int kMinVectorsPerGroup = 16 * kThreadCount;  // Limits the idle threads in the last block of a group.
  const FeatureMapShape shape = patches.get_output_shape();
  const int pixel_count = shape.batch_size * shape.height * shape.width,
            vectors_per_pixel = patches.get_tap_count() * patches.input.channels / kVectorSize,
            pixels_per_group = ceil_div(kMinVectorsPerGroup, vectors_per_pixel),
            blocks_per_group = ceil_div(pixels_per_group * vectors_per_pixel, kThreadCount);
  const KernelParams params = {patches,
                               shape,
                               static_cast<__half*>(output),
                               static_cast<unsigned>(pixel_count),
                               static_cast<unsigned>(pixels_per_group),
                               static_cast<unsigned>(blocks_per_group)};
  const int64_t block_count = ceil_div(int64_t{pixel_count}, pixels_per_group) * blocks_per_group;
  return gpu::launch_kernel(sample_patches, {block_count, kThreadCount}, context, params);
}

}  // namespace camoquant
