// A pointwise program (pointwise_program.h) in FP32, as a RowSource:
//
//   row[c] = program(x0[row, c], ..., x3[row, c])
//
// The program is interpreted once per block of rows. Each step is one loop without a branch on the program:
//
//   x0 -- f0 --> | values  | --+-- f2 --> | values | -- ...      a block has about 1,024 elements, so all of these
//   x1 -- f1 --> | scratch | --+                                 buffers stay in the L1 cache
#pragma once

#include <functional>

#include "pointwise_interpreter.h"
#include "row_source.h"

namespace camoquant::cpu {
namespace {

class PointwiseRowSource final : public RowSource {
 public:
  explicit PointwiseRowSource(const PointwiseParams& pointwise)
      : RowSource(pointwise.shape.get_token_count(), pointwise.program.channel_count), pointwise_(pointwise) {}

  void fill_rows(int64_t row_start, int range_row_count, float* values, int pitch) const override {
    const int max_block_row_count = max(kElementsPerStep / pitch, 1), buffer_size = max_block_row_count * pitch;
    float* scratch = get_scratch(ScratchSlot::kTablesPrimary, (kMaxProgramOperandCount - 1) * buffer_size);
    for (int row = 0; row < range_row_count; row += max_block_row_count) {
      const Block block = {row_start + row, min(max_block_row_count, range_row_count - row), pitch};
      float* block_values = values + row * pitch;
      interpret_program(
          pointwise_.program,
          [&](int operand_index, int function_index) {
            float* results = operand_index ? scratch + (operand_index - 1) * buffer_size : block_values;
            load_term(block, pointwise_.operands[operand_index], function_index, results);
            return results;
          },
          [&](float* lhs, float* rhs, bool is_product, int function_index) {
            if (rhs == block_values) std::swap(lhs, rhs);
            combine_values(block, lhs, rhs, is_product, function_index);
            return lhs;
          });
    }
  }

 private:
  static constexpr int kElementsPerStep = 1024;

  struct Block {
    int64_t row_start;
    int row_count, pitch;
  };

  // Writes the function at `function_index` of `operand` to `results`.
  __attribute__((flatten, noinline)) void load_term(Block block, ProgramOperand operand, int function_index,
                                                    float* results) const {
    const FeatureMapShape shape = pointwise_.shape;
    const int row_length = channel_count;
    dispatch_program_function(pointwise_.program, function_index, [&](auto function) {
      PixelCoordinates pixel(block.row_start, shape);
      for (int row = 0; row < block.row_count; ++row, results += block.pitch) {
        const Half* source = operand.get_pixel_data(pixel);
        if (operand.pitch == 1) {
          const FloatVector<> value = function(load_floats(source, 1))[0][0];
          for_each_vector(row_length, [&](int offset, auto element_count) {
            store_floats(results + offset, value, element_count);
          });
        } else {
          for_each_vector(row_length, [&](int offset, auto element_count) {
            store_floats(results + offset, function(load_floats(source + offset, element_count)), element_count);
          });
        }
        if (++pixel.x < static_cast<uint32_t>(shape.width)) continue;
        pixel.x = 0;
        if (++pixel.y == static_cast<uint32_t>(shape.height)) pixel.y = 0, ++pixel.image_index;
      }
    });
  }

  // Replaces `lhs` with the function at `function_index` of its sum or product with `rhs`.
  __attribute__((flatten, noinline)) void combine_values(Block block, float* lhs, const float* rhs, bool is_product,
                                                         int function_index) const {
    const int row_length = channel_count;
    dispatch_program_function(pointwise_.program, function_index, [&](auto function) {
      const auto transform_rows = [&](auto operation) {
        for (int row = 0; row < block.row_count; ++row, lhs += block.pitch, rhs += block.pitch)
          for_each_vector(row_length, [&](int offset, auto element_count) {
            const FloatVector<> values =
                operation(load_floats(lhs + offset, element_count), load_floats(rhs + offset, element_count));
            store_floats(lhs + offset, function(values), element_count);
          });
      };
      is_product ? transform_rows(std::multiplies<>()) : transform_rows(std::plus<>());
    });
  }

  PointwiseParams pointwise_;
};

}  // namespace
}  // namespace camoquant::cpu
