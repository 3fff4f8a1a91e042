// The address arithmetic of GatherRows and ConcatRows, which the CUDA and CPU kernels share. For a row of one image:
//
//   period, table_row = divmod(row, period_row_count)
//   source, start     = divmod(table[table_row, segment], kRowMapSourceStride)
//   result[row, segment, :] = sources[source][start + period * period_stride of the source, :]
//
// A negative entry selects zeros. So does an entry outside its source, so that no table causes an invalid access.
#pragma once

#include <cstdint>

#include "generated/constants.h"

namespace camoquant {

// Divides integers from 0 to INT32_MAX by a positive constant, with a multiplication and a shift.
struct Divisor {
  int32_t value = 1;
  uint32_t shift = 0, multiplier = 1u << 31;

  constexpr Divisor() = default;
  constexpr explicit Divisor(int32_t divisor) : value(divisor) {
    while (int64_t{1} << shift < divisor) ++shift;
    multiplier = (uint64_t{1} << (31 + shift)) / divisor + 1;
  }

  constexpr int compute_quotient(uint32_t dividend) const {
    return static_cast<uint32_t>(uint64_t{2 * dividend} * multiplier >> 32) >> shift;
  }
};

struct SegmentSource {
  const void* data;        // [batch_size, segment_count, segment_size]
  uint32_t segment_count;  // Per image. 0 for an unused source.
  uint32_t period_stride;  // In segments.
};

struct RowMap {
  const int32_t* table;  // [period_row_count, segments_per_row], or null for no map.
  int32_t segments_per_row;
  bool is_after_norm;  // Whether the LayerNorm precedes the map, so that rows of zeros are not normalized.
  Divisor segment_size, period_row_count, image_row_count;
  SegmentSource sources[kMaxRowMapSourceCount + 1];  // The last one is empty, for the entries that select zeros.
};

// The element of a source that a RowMap selects.
struct SourceElement {
  const void* data;
  uint64_t index;
  bool is_zero;  // If set, the other members are undefined.

  template <class T>
  constexpr const T* get_address() const {
    return static_cast<const T*>(data) + index;
  }
};

// One row of the result of a RowMap.
class GatheredRow {
 public:
  // `row_index` counts the rows of the whole batch.
  constexpr GatheredRow(const RowMap& map, int row_index)
      : map_(map), image_index_(map.image_row_count.compute_quotient(row_index)) {
    const int row_in_image = row_index - image_index_ * map.image_row_count.value;
    period_index_ = map.period_row_count.compute_quotient(row_in_image);
    entry_start_ = (row_in_image - period_index_ * map.period_row_count.value) * map.segments_per_row;
  }

  // Returns the start of the row's segment `segment_index`.
  constexpr SourceElement find_segment(int segment_index) const {
    return find_element(entry_start_ + segment_index, 0);
  }

  // Returns the row's channel `channel_index`. The dividend depends on the row, so that nvcc does not keep each
  // vector's quotient and remainder in registers across a loop over rows.
  constexpr SourceElement find_channel(int channel_index) const {
    const int index_in_period = entry_start_ * map_.segment_size.value + channel_index;
    const int entry_index = map_.segment_size.compute_quotient(index_in_period);
    return find_element(entry_index, index_in_period - entry_index * map_.segment_size.value);
  }

 private:
  // Has no branches, so that the table loads of several calls overlap.
  constexpr SourceElement find_element(int entry_index, uint32_t offset) const {
    const uint32_t entry = map_.table[entry_index], source_index = entry / kRowMapSourceStride;
    const SegmentSource& source =
        map_.sources[source_index < kMaxRowMapSourceCount ? source_index : kMaxRowMapSourceCount];
    const uint32_t index_in_image = entry % kRowMapSourceStride + period_index_ * source.period_stride;
    const uint32_t index_in_batch = image_index_ * source.segment_count + index_in_image;
    return {source.data, uint64_t{index_in_batch} * static_cast<uint32_t>(map_.segment_size.value) + offset,
            index_in_image >= source.segment_count};
  }

  const RowMap& map_;
  int image_index_, period_index_ = 0, entry_start_ = 0;
};

// The attributes of GatherRows and ConcatRows.
struct RowMapConfig {
  int32_t grid[2];
  int32_t segments_per_row, segment_size;
  int32_t source_count = 1;
  int32_t period_stride;                          // Of GatherRows.
  int32_t period_strides[kMaxRowMapSourceCount];  // Of ConcatRows.
};

}  // namespace camoquant
