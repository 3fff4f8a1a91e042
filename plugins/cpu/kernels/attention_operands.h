// Converts the queries, keys and values of one attention head to FP32, in the layouts that attention.h multiplies.
//
//   queries  [query_count][kHeadPitch]
//   keys     panel i: [head_size][kAttentionPanelWidth], the transposed keys from i * kAttentionPanelWidth on
//   values   panel i: [key_count][kAttentionPanelWidth], the channels from i * kAttentionPanelWidth on
#pragma once

#include "cross_lane.h"

namespace camoquant::cpu {
namespace {

constexpr int kAttentionPanelWidth = 2 * kLaneCount;
constexpr int kHeadPitch = kMaxTokenHeadSize + 16;  // Not a power of two, so that the rows use all cache sets.

CAMOQUANT_INLINE const Half* get_token_data(const HeadView& view, int64_t sequence_index, int64_t token_index,
                                            int channel_index) {
  return static_cast<const Half*>(view.data) + (sequence_index * view.token_count + token_index) * view.pitch +
         channel_index;
}

// One head of one sequence. Each method pads the channels with zeros, and repeats the last token, up to a multiple of
// kLaneCount.
class AttentionHead {
 public:
  AttentionHead(const AttentionParams& attention, const ScoreParams& scores, int64_t sequence_index, int head_index)
      : attention_(attention), scores_(scores), sequence_index_(sequence_index), head_index_(head_index) {
    const int distance = scores.rotary_table ? scores.pair_distance : 0;
    for (int channel = 0; distance > 1 && channel < attention.head_size; channel += kVectorSize)
      other_channels_[channel / kVectorSize] = channel + (channel / distance % 2 ? -distance : distance);
  }

  // Writes `count` queries from `start` on to `rows`, rotated and multiplied by `factor`.
  void convert_queries(int start, int count, float factor, float* rows) const {
    for_each_tile<true>(attention_.query, start, count, [=](int64_t token_offset, int channel, Tile& tile) {
      CAMOQUANT_UNROLL
      for (int i = 0; i < kLaneCount; ++i)
        store_vector(rows + (token_offset + i) * kHeadPitch + channel, tile[i] * factor);
    });
  }

  // Writes the rotated keys to `panels`, which are get_key_panel_size() apart.
  void pack_keys(float* panels) const {
    const int64_t panel_size = get_key_panel_size();
    const HeadView& keys = attention_.key;
    for_each_tile<true>(keys, 0, keys.token_count, [=](unsigned key_index, int channel, Tile& tile) {
      float* panel = panels + key_index / kAttentionPanelWidth * panel_size + key_index % kAttentionPanelWidth;
      transpose_registers(tile);
      CAMOQUANT_UNROLL
      for (int i = 0; i < kLaneCount; ++i) store_vector(panel + (channel + i) * kAttentionPanelWidth, tile[i]);
    });
  }

  // Writes the values to `panels`, which are get_value_panel_size() apart.
  void pack_values(float* panels) const {
    const int64_t panel_size = get_value_panel_size();
    const HeadView& values = attention_.value;
    for_each_tile<false>(values, 0, values.token_count, [=](int64_t key_index, unsigned channel, Tile& tile) {
      float* panel = panels + channel / kAttentionPanelWidth * panel_size + channel % kAttentionPanelWidth;
      CAMOQUANT_UNROLL
      for (int i = 0; i < kLaneCount; ++i) store_vector(panel + (key_index + i) * kAttentionPanelWidth, tile[i]);
    });
  }

  int64_t get_key_panel_size() const { return round_up(attention_.head_size, kLaneCount) * kAttentionPanelWidth; }
  int64_t get_value_panel_size() const {
    return int64_t{round_up(attention_.value.token_count, kLaneCount)} * kAttentionPanelWidth;
  }

 private:
  using Tile = FloatRegister[kLaneCount];  // kLaneCount channels of kLaneCount tokens.

  const AttentionParams& attention_;
  const ScoreParams& scores_;
  const int64_t sequence_index_;
  const int head_index_;
  uint8_t other_channels_[kMaxTokenHeadSize / kVectorSize] = {};  // What each kVectorSize channels are paired with.

  // Calls store(token offset, channel, tile) for the tiles of `count` tokens of `view` from `start` on.
  template <bool kIsRotated, class Store>
  CAMOQUANT_INLINE void for_each_tile(const HeadView& view, int start, int count, Store store) const {
    const int head_size = attention_.head_size;
    const bool has_rotation = kIsRotated && scores_.rotary_table;
    const Half* head = get_token_data(view, sequence_index_, 0, head_index_ * head_size);
    const int64_t pitch = view.pitch, last_token_index = start + count - 1;
    for (int offset = 0; offset < count; offset += kLaneCount) {
      const auto get_token_index = [&](int i) { return min<int64_t>(start + offset + i, last_token_index); };
      const Half* tokens[kLaneCount];
      CAMOQUANT_UNROLL
      for (int i = 0; i < kLaneCount; ++i) tokens[i] = head + get_token_index(i) * pitch;
      for (int channel = 0; channel < head_size; channel += kLaneCount) {
        Tile tile;
        if (has_rotation || head_size - channel < kLaneCount) {
          Tile buffer;  // Only this copy has its address taken, so `tile` stays in registers.
          for (int i = 0; i < kLaneCount; ++i)
            buffer[i] = load_channels(tokens[i], get_token_index(i), channel, has_rotation)[0];
          CAMOQUANT_UNROLL
          for (int i = 0; i < kLaneCount; ++i) tile[i] = buffer[i];
        } else {
          CAMOQUANT_UNROLL
          for (int i = 0; i < kLaneCount; ++i) tile[i] = load_floats(tokens[i] + channel)[0];
        }
        store(offset, channel, tile);
      }
    }
  }

  // Returns the channels from `channel` on of `token`, which has the position `token_index`.
  CAMOQUANT_INLINE FloatVector<> load_channels(const Half* token, int64_t token_index, int channel,
                                               bool has_rotation) const {
    const int head_size = attention_.head_size, count = head_size - channel, distance = scores_.pair_distance;
    const FloatVector<> values = load_floats(token + channel, count);
    if (!has_rotation) return values;
    FloatVector<> other_values = shuffle_xor<1>(values[0]);
    if (distance > 1) {
      Half swapped[kLaneCount];
      CAMOQUANT_UNROLL
      for (int offset = 0; offset < kLaneCount; offset += kVectorSize)
        std::memcpy(swapped + offset, token + other_channels_[(channel + offset) / kVectorSize],
                    kVectorSize * sizeof(Half));
      other_values = load_floats(swapped);
    }
    const Half* cosines = static_cast<const Half*>(scores_.rotary_table) + token_index * head_size + channel;
    const Half* sines = cosines + static_cast<int64_t>(attention_.key.token_count) * head_size;
    return fmaf(values, load_floats(cosines, count), other_values * load_floats(sines, count));
  }
};

}  // namespace
}  // namespace camoquant::cpu
