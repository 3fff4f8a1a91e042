#include "weight_panels.h"

#include <emmintrin.h>

#include <stdexcept>
#include <vector>

#include "packing.h"

namespace camoquant::cpu {
namespace {

int compute_reduction_length(int tap_count, int channel_count) {
  if (static_cast<int64_t>(tap_count) * pad_channel_count(channel_count) > INT32_MAX / 4)
    throw std::length_error("kernel_shape times channels, padded, must be less than 2^29");
  return tap_count * channel_count;
}

}  // namespace

WeightPanels::WeightPanels(const MatmulParams& matmul, int tap_count, int lane_count, int panel_n,
                           ThreadPool& thread_pool)
    : k(compute_reduction_length(tap_count, matmul.channels)),
      padded_k(round_up(k, kGroupK)),
      padded_n(round_up(matmul.n, lane_count)),
      panel_n(panel_n),
      levels_per_byte(get_levels_per_byte(matmul.bits)),
      levels(allocate_buffer(get_column_bytes() * padded_n)) {
  const int padded_channel_count = pad_channel_count(matmul.channels),
            tile_count_k = ceil_div(tap_count * padded_channel_count, kWeightTileK);
  // Maps each k of the packed weights to its k in a panel, or to -1 for channel padding.
  std::vector<int> k_indices(tile_count_k * kWeightTileK, -1);
  for (int i = 0; i < k; ++i) k_indices[i / matmul.channels * padded_channel_count + i % matmul.channels] = i;
  const bool is_word_aligned = matmul.channels % kDotProductK == 0;
  const bool needs_deviations = tap_count == 9;
  std::vector<int64_t> deviations(padded_n);

  thread_pool.parallel_for(ceil_div(padded_n, kWeightTileN), [&](int64_t strip_index) {
    const int panel_index = strip_index * kWeightTileN / panel_n, n_offset = strip_index * kWeightTileN % panel_n;
    const int64_t pitch = get_panel_width(panel_index);
    uint32_t* panel_words = reinterpret_cast<uint32_t*>(get_panel_data(panel_index));
    dispatch_bit_width(matmul.bits, [&](auto bit_width) {
      constexpr unsigned kLevelsPerByte = get_levels_per_byte(bit_width);
      const __m128i middle_levels = _mm_cvtsi32_si128(kByteBroadcast << (bit_width - 1));
      const auto store_levels = [&](int panel_k, int column, uint32_t byte_levels) {
        if (panel_k < 0 || column >= pitch) return;
        const unsigned k_iteration = panel_k / kDotProductK;
        panel_words[k_iteration / kLevelsPerByte * pitch + column] |=
            byte_levels << (panel_k % kDotProductK * 8 + k_iteration % kLevelsPerByte * 4);
      };
      const uint32_t* words = matmul.weights + strip_index * tile_count_k * kWeightTileLanes * bit_width;
      for (int tile_index = 0; tile_index < tile_count_k; ++tile_index) {
        for (int lane = 0; lane < kWeightTileLanes; ++lane, words += bit_width) {
          CAMOQUANT_UNROLL
          for (int register_index = 0; register_index < kRegistersPerLane; ++register_index) {
            const int* panel_ks = &k_indices[tile_index * kWeightTileK + get_tile_k_offset(lane, register_index)];
            const int column = n_offset + get_tile_n_offset(lane, register_index);
            const uint32_t byte_levels = unpack_levels<bit_width>(words, register_index);
            if (needs_deviations && panel_ks[0] >= 0 && panel_index * panel_n + column < matmul.n)
              deviations[panel_index * panel_n + column] +=
                  _mm_cvtsi128_si32(_mm_sad_epu8(_mm_cvtsi32_si128(byte_levels), middle_levels));
            if (is_word_aligned)
              store_levels(panel_ks[0], column, byte_levels);
            else
              for (int i = 0; i < kDotProductK; ++i) store_levels(panel_ks[i], column, byte_levels >> 8 * i & 0xff);
          }
        }
      }
    });
  });
  max_level_deviation = *std::max_element(deviations.begin(), deviations.end());
}

}  // namespace camoquant::cpu
