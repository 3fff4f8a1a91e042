// GatherRows and ConcatRows as a producer of rows, with an optional LayerNorm before or after the map:
//
//   row = concatenate(the segment that the map selects, or zeros, for each segment)      (common/row_map.h)
//
//   no LayerNorm         sources --gather--> rows
//   LayerNorm after      sources --gather--> a block in the L1 cache --normalize--> rows
//   LayerNorm before     each run of consecutive source tokens --normalize--> rows
//
// row_source.h has the partitioning.
#pragma once

#include "row_source.h"

namespace camoquant::cpu {
namespace {

class GatherRowSource final : public RowSource {
 public:
  // A row consists of `tokens_per_row` tokens of `tokens`.
  GatherRowSource(const TokenInput& tokens, int tokens_per_row)
      : RowSource(tokens.shape.get_token_count() / tokens_per_row, tokens.channels * tokens_per_row),
        tokens_(tokens),
        tokens_per_row_(tokens_per_row) {}

  void fill_rows(int64_t row_start, int row_count, float* values, int pitch) const override {
    dispatch_data_type(tokens_.data_type, [&](auto* type_tag) {
      using T = std::remove_pointer_t<decltype(type_tag)>;
      if (!tokens_.norm_table) return gather_rows<T>(row_start, row_count, values, pitch);
      if (!tokens_.map.is_after_norm) {
        float* block = get_scratch(ScratchSlot::kValuesSecondary, static_cast<size_t>(row_count) * channel_count);
        gather_rows<T>(row_start, row_count, block, channel_count);
        return normalize_tokens(tokens_, block, row_count, values, pitch);
      }
      if (tokens_per_row_ == 1) return gather_normalized_tokens<T>(row_start, row_count, values, pitch);
      for (int row = 0; row < row_count; ++row)
        gather_normalized_tokens<T>((row_start + row) * tokens_per_row_, tokens_per_row_, values + row * pitch,
                                    tokens_.channels);
    });
  }

 private:
  template <class T>
  void gather_normalized_tokens(int token_start, int token_count, float* values, int pitch) const {
    const auto find_token = [&](int index) { return GatheredRow(tokens_.map, token_start + index).find_segment(0); };
    for (int start = 0, end = 1; start < token_count; start = end++) {
      const SourceElement first = find_token(start);
      if (first.is_zero) {
        std::fill_n(values + start * pitch, tokens_.channels, 0.f);
        continue;
      }
      for (; end < token_count; ++end) {
        const SourceElement next = find_token(end);
        if (next.is_zero || next.index != first.index + (end - start) * tokens_.channels) break;
      }
      normalize_tokens(tokens_, first.get_address<T>(), end - start, values + start * pitch, pitch);
    }
  }

  template <class T>
  void gather_rows(int row_start, int row_count, float* values, int pitch) const {
    const RowMap map = tokens_.map;  // Stores cannot alias a local copy.
    const int segment_size = map.segment_size.value;
    const bool has_float_elements = std::is_same_v<T, float> && segment_size == 1;
    if (has_float_elements && try_copy_planes(row_start, row_count, values, pitch)) return;
    for (int row_index = 0; row_index < row_count; ++row_index, values += pitch) {
      const GatheredRow row(map, row_start + row_index);
      if (has_float_elements) {
        for (int index = 0; index < map.segments_per_row; ++index) {
          const SourceElement source = row.find_segment(index);
          values[index] = source.is_zero ? 0.f : *source.get_address<float>();
        }
        continue;
      }
      for (int index = 0; index < map.segments_per_row; ++index) {
        if (const SourceElement source = row.find_segment(index); source.is_zero)
          std::fill_n(values + index * segment_size, segment_size, 0.f);
        else
          copy_row(source.get_address<T>(), values + index * segment_size, segment_size);
      }
    }
  }

  // Interleaves the planes of a channels-first FP32 image without a table lookup for each element. Returns false unless
  // each channel of the rows is one contiguous range of the source.
  bool try_copy_planes(int row_start, int row_count, float* values, int pitch) const {
    const RowMap& map = tokens_.map;
    const bool is_one_image = row_start % map.image_row_count.value + row_count <= map.image_row_count.value;
    if (map.period_row_count.value != 1 || map.sources[0].period_stride != 1 || !is_one_image) return false;
    const GatheredRow first_row(map, row_start), last_row(map, row_start + row_count - 1);
    for (int channel_index = 0; channel_index < channel_count; ++channel_index) {
      const SourceElement first = first_row.find_segment(channel_index);
      if (first.is_zero || last_row.find_segment(channel_index).is_zero) return false;
      const float* plane = first.get_address<float>();
#pragma GCC unroll 4
      for (int64_t row = 0; row < row_count; ++row) values[row * pitch + channel_index] = plane[row];
    }
    return true;
  }

  TokenInput tokens_;
  int tokens_per_row_;
};

}  // namespace
}  // namespace camoquant::cpu
