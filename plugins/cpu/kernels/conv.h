// LowBitConv as a GEMM, whose row blocks gather their filter taps. gemm.h has the tiling and the epilogue.
//
//   accumulator[(image, y, x), n] = sum over (i, j, c) of weight[n, (i, j, c)] *
//       codes[image, y * strides[0] - pads[0] + i * dilations[0], x * strides[1] - pads[1] + j * dilations[1], c]
//
//                      tap 0      tap 1      ...
//   output pixel m   [ channels | channels | ... ]      the codes of an input pixel, or zeros in the padding
#pragma once

#include <vector>

#include "gemm.h"
#include "winograd.h"

namespace camoquant::cpu {
namespace {

// The input pixels without channel padding, so that adjacent taps are contiguous. Factoring them here takes the work
// of one tap, instead of that of every tap in the row blocks.
struct ConvInput {
  const int8_t* codes;
  const uint32_t* factors = nullptr;  // One for each group of `codes`, or null.
  std::optional<int> max_quotient;

  ConvInput(const int8_t* padded_codes, int64_t pixel_count, int channel_count, const WeightPanels& panels,
            ThreadPool& thread_pool)
      : codes(padded_codes) {
    const int64_t pitch = pad_channel_count(channel_count);
    const bool is_factored = needs_factors(panels) && channel_count % kGroupK == 0;
    if (pitch == channel_count && !is_factored) return;
    int8_t* dense_codes = get_scratch<int8_t>(ScratchSlot::kConvCodes, pixel_count * channel_count);
    uint32_t* group_factors = get_scratch<uint32_t>(ScratchSlot::kConvFactors, pixel_count * channel_count / kGroupK);
    const Partition partition(pixel_count, 2 * kElementsPerTask / thread_pool.task_size_divisor / pitch);
    std::vector<int> task_quotients(partition.get_range_count());
    thread_pool.parallel_for(partition.get_range_count(), [&](int64_t task_index) {
      const int64_t start = partition.get_start(task_index) * channel_count,
                    end = partition.get_start(task_index + 1) * channel_count;
      const int8_t* source = padded_codes + partition.get_start(task_index) * pitch;
      for (int64_t offset = start; offset < end; offset += channel_count, source += pitch) {
        if (offset + pitch <= end)
          copy_codes(source, dense_codes + offset, channel_count);
        else  // The following bytes belong to another task.
          std::memcpy(dense_codes + offset, source, channel_count);
      }
      if (is_factored)
        task_quotients[task_index] =
            factor_groups(dense_codes + start, end - start, group_factors + start / kGroupK, 1);
    });
    codes = dense_codes;
    if (is_factored)
      factors = group_factors, max_quotient = *std::max_element(task_quotients.begin(), task_quotients.end());
  }
};

void run_conv(QuantizedRows codes, FeatureMapShape shape, const ConvGeometry& geometry, const MatmulParams& matmul,
              const WeightPanels& panels, ThreadPool& thread_pool) {
  if (try_winograd_conv(codes, shape, geometry, matmul, panels, thread_pool)) return;
  const FeatureMapShape output_shape = {shape.batch_size, geometry.compute_output_size(0, shape.height),
                                        geometry.compute_output_size(1, shape.width)};
  const int64_t channel_count = matmul.channels;
  const ConvInput input(codes.codes, shape.get_token_count(), channel_count, panels, thread_pool);

  const auto gather_row = [=, geometry = geometry](int64_t image_index, int64_t output_y, int64_t output_x,
                                                   int8_t* row_codes, uint32_t* row_factors) {
    const int64_t image_start = image_index * shape.height * shape.width,
                  top = output_y * geometry.strides[0] - geometry.pads[0],
                  left = output_x * geometry.strides[1] - geometry.pads[1];
    // A span is a run of taps that is either contiguous in the input or in the padding.
    const int64_t filter_width = geometry.kernel_shape[1],
                  span_tap_count =
                      geometry.dilations[1] == 1 && left >= 0 && left + filter_width <= shape.width ? filter_width : 1;
    const uint64_t span_length = span_tap_count * channel_count;
    for (int64_t i = 0, y = top; i < geometry.kernel_shape[0]; ++i, y += geometry.dilations[0]) {
      const uint64_t valid_width = y >= 0 && y < shape.height ? shape.width : 0;
      for (int64_t j = 0; j < filter_width;
           j += span_tap_count, row_codes += span_length, row_factors += span_length / kGroupK * kTileM) {
        const uint64_t x = left + j * geometry.dilations[1],
                       offset = (image_start + y * shape.width + x) * channel_count;
        if (x >= valid_width) {
          std::memset(row_codes, 0, span_length);
          continue;
        }
        copy_codes(input.codes + offset, row_codes, span_length);
        for (uint64_t group_index = 0; input.factors && group_index < span_length / kGroupK; ++group_index)
          row_factors[group_index * kTileM] = input.factors[offset / kGroupK + group_index];
      }
    }
    return codes.row_scale[image_start];  // All pixels of an image share one scale.
  };
  multiply_rows(output_shape.get_token_count(), matmul, panels, thread_pool, [&](int64_t m_start, int row_count) {
    const int output_row = m_start / output_shape.width;
    auto gather_next_row = [=, image_index = output_row / output_shape.height, y = output_row % output_shape.height,
                            x = m_start % output_shape.width](int8_t* row_codes, uint32_t* row_factors) mutable {
      const float scale = gather_row(image_index, y, x, row_codes, row_factors);
      if (++x == output_shape.width) x = 0, ++y;
      if (y == output_shape.height) y = 0, ++image_index;
      return scale;
    };
    return RowBlock(m_start, row_count, matmul, panels, input.max_quotient, gather_next_row);
  });
}

}  // namespace
}  // namespace camoquant::cpu
