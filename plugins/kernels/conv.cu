// LowBitConv as an implicit GEMM over a channels-last feature map. tiled_gemm.cuh has the tiling and the epilogue.
//
//   accumulator[(image, y, x), n] = sum over (i, j, c) of weight[n, (i, j, c)] *
//       codes[image, y * strides[0] - pads[0] + i * dilations[0], x * strides[1] - pads[1] + j * dilations[1], c]
//
//                      k -> | tap (0, 0): padded channels | tap (0, 1): padded channels | ...
//   m: output pixel         | 16 B | 16 B | ...           | 16 B | 16 B | ...           |
//
// Channels are padded to a multiple of 16, so no cp.async copy spans two taps. Taps in the padding are zero-filled.
#include "tiled_gemm.cuh"

namespace camoquant {
namespace {

// Division by one multiplication, for the mainloop. It is exact for dividend * divisor < 2^31, which kMaxChannelCount
// ensures.
struct FastDivisor {
  int value;
  uint32_t reciprocal;

  explicit FastDivisor(int value) : value(value), reciprocal((1u << 31) / value + 1) {}
  __device__ __forceinline__ int compute_quotient(int dividend) const {
    return static_cast<uint64_t>(dividend) * reciprocal >> 31;
  }
};

struct Im2colAddressing {
  static constexpr int kMaxMmaCountM = 5;
  struct Row {
    const int8_t* codes;  // The receptive field's top left pixel, which may be outside the image.
    int top, left;        // That pixel's coordinates; negative in the padding.
  };
  struct Column {
    int y_offset, x_offset;
    int64_t offset;
  };

  int m;
  int k;
  ConvGeometry geometry;
  unsigned height, width, output_width, output_pixels_per_image;
  FastDivisor copies_per_pixel, kernel_width;

  __device__ __forceinline__ Row get_row(const int8_t* codes, int m_index) const {
    const unsigned pixel_index = m_index % output_pixels_per_image;
    const int top = pixel_index / output_width * geometry.strides[0] - geometry.pads[0];
    const int left = pixel_index % output_width * geometry.strides[1] - geometry.pads[1];
    return {
        gpu::offset_pointer(codes, get_scale_index(m_index) + top * width + left, copies_per_pixel.value * kCopyBytes),
        top, left};
  }

  __device__ __forceinline__ Column get_column(int copy_index) const {
    const int tap_index = copies_per_pixel.compute_quotient(copy_index),
              tap_row = kernel_width.compute_quotient(tap_index);
    const int y_offset = tap_row * geometry.dilations[0],
              x_offset = (tap_index - tap_row * kernel_width.value) * geometry.dilations[1];
    return {y_offset, x_offset,
            (static_cast<int64_t>(static_cast<int>(y_offset * width + x_offset) - tap_index) * copies_per_pixel.value +
             copy_index) *
                kCopyBytes};
  }

  __device__ __forceinline__ bool is_in_bounds(const Row& row, const Column& column) const {
    return static_cast<unsigned>(row.top + column.y_offset) < height &&
           static_cast<unsigned>(row.left + column.x_offset) < width;
  }

  // All pixels of an image share one scale, so this returns the index of its first pixel.
  __device__ __forceinline__ int get_scale_index(int m_index) const {
    return m_index / output_pixels_per_image * height * width;
  }
};

}  // namespace

cudaError_t launch_conv(QuantizedRows codes, FeatureMapShape shape, const ConvGeometry& geometry,
                        const MatmulParams& matmul, const LaunchContext& context, RadiusMeasurement* measurement) {
  const FeatureMapShape output_shape = {shape.batch_size, geometry.compute_output_size(0, shape.height),
                                        geometry.compute_output_size(1, shape.width)};
  const int padded_channel_count = pad_channel_count(matmul.channels);
  const int64_t k = static_cast<int64_t>(padded_channel_count) * geometry.kernel_shape[0] * geometry.kernel_shape[1];
  const auto cast_to_unsigned = [](int value) { return static_cast<unsigned>(value); };
  const Im2colAddressing addressing = {static_cast<int>(output_shape.get_token_count()),
                                       static_cast<int>(k),
                                       geometry,
                                       cast_to_unsigned(shape.height),
                                       cast_to_unsigned(shape.width),
                                       cast_to_unsigned(output_shape.width),
                                       cast_to_unsigned(output_shape.height * output_shape.width),
                                       FastDivisor(padded_channel_count / kCopyBytes),
                                       FastDivisor(geometry.kernel_shape[1])};
  return launch_tiled_gemm(GemmKernelParams<Im2colAddressing>{codes, addressing, matmul}, context, measurement);
}

}  // namespace camoquant
