// A pointwise program: sums and products of up to four broadcast operands, with a ParametricFunction on each operand
// and on each result. With is_balanced, the two branches marked * trade places.
//
//   x0 -- f0 --+
//              o -- f2 --*--+
//   x1 -- f1 --+            o -- f4 --+
//   x2 -- f3 ---------------+         o -- f6 -- result
//   x3 -- f5 -------------*-----------+
#pragma once

#include "arguments.h"

namespace camoquant {

constexpr int kMaxProgramOperandCount = 4, kProgramFunctionCount = 2 * kMaxProgramOperandCount - 1;

struct PointwiseProgram {
  int32_t channel_count;  // Channels of the result.
  int32_t operand_count;
  int32_t channel_offsets[kMaxProgramOperandCount];
  int32_t is_product[kMaxProgramOperandCount - 1];
  int32_t is_balanced;
  int32_t gates[kProgramFunctionCount];  // Values of Gate.
  float coefficients[kProgramFunctionCount * kCoefficientCount];
};

struct PixelCoordinates {
  uint32_t image_index, y, x;

  // Decomposes `token_index`, the index of a pixel in a batch of `shape`.
  constexpr PixelCoordinates(uint32_t token_index, const FeatureMapShape& shape)
      : image_index(token_index / shape.width / shape.height),
        y(token_index / shape.width - image_index * shape.height),
        x(token_index % shape.width) {}
};

// An FP16 operand. A broadcast axis has the stride 0.
struct ProgramOperand {
  const uint16_t* data;                       // The first channel that is read.
  uint32_t image_stride, y_stride, x_stride;  // In pixels.
  int32_t pitch;                              // Channels per pixel. 1 is broadcast.

  // Returns the first channel that is read at `pixel`.
  constexpr const uint16_t* get_pixel_data(const PixelCoordinates& pixel) const {
    const uint32_t pixel_index = pixel.image_index * image_stride + pixel.y * y_stride + pixel.x * x_stride;
    return data + static_cast<int64_t>(pixel_index) * pitch;
  }
};

struct PointwiseParams {
  PointwiseProgram program;
  ProgramOperand operands[kMaxProgramOperandCount];
  FeatureMapShape shape;
};

}  // namespace camoquant
