// The parts of a GEMM whose block keeps complete rows of codes in shared memory. Each warp streams its weights through
// a private ring, so the mainloop needs no block barrier.
//
//   codes [block_m x k]      ring of one warp
//   +-----------------+      +---------+---------+-----
//   |                 |      | stage 0 | stage 1 | ...      a stage holds 32 x 64 (n x k) weights
//   +-----------------+      +---------+---------+-----
#pragma once

#include "token_quantizer.cuh"
#include "warp_mma.cuh"

namespace camoquant {

// The 32-column tiles start, start + step, ... below `end`.
struct TileRange {
  int start, end, step;
};

// Streams one warp's weight tiles through shared memory in the order of use. Each half-warp copies one strip.
template <int kStageCount>
class WeightRing {
 public:
  static constexpr int get_byte_count(int bit_width) { return kStageCount * 2 * get_weight_tile_bytes(bit_width); }

  // Streams `padded_k` values of k from `k_start`, both multiples of kWeightTileK. `ring` has get_byte_count() bytes.
  __device__ __forceinline__ WeightRing(const MatmulParams& matmul, int padded_k, int8_t* ring, TileRange tiles,
                                        int k_start = 0)
      : matmul_(matmul), padded_k_(padded_k), k_start_(k_start), ring_(ring), tiles_(tiles) {
    start_next_strip();
  }

  // Commits kStageCount - 1 groups of copies.
  __device__ __forceinline__ void load_first_stages_async() {
    dispatch_bit_width(matmul_.bits, [&](auto bit_width) {
#pragma unroll 1
      for (int slot_index = 0; slot_index < kStageCount - 1; ++slot_index)
        load_stage_async<decltype(bit_width)::value>();
    });
  }

  // Accumulates the next 32-column tile. `codes` is the warp's first row.
  template <int kMmaCountM>
  __device__ __forceinline__ void accumulate_next_tile(WarpMma<kMmaCountM>& warp_mma, const int8_t* codes) {
    dispatch_bit_width(matmul_.bits, [&](auto bit_width) {
      constexpr int kBits = decltype(bit_width)::value;
#pragma unroll 1
      for (int k = 0; k < padded_k_; k += kWeightTileK)
        warp_mma.template accumulate_tile<kBits>(codes + k, get_code_pitch(padded_k_), acquire_stage<kBits>(),
                                                 get_weight_tile_bytes(kBits), matmul_.level_stride);
    });
  }

 private:
  __device__ __forceinline__ static int get_lane_offset() { return get_lane_index() % 16 * kCopyBytes; }

  template <int kBits>
  __device__ __forceinline__ void load_stage_async() {
    constexpr int kTileBytes = get_weight_tile_bytes(kBits), kStride = kWarpSize / 2 * kCopyBytes;
    if (remaining_k_ > 0) {
      int8_t* destination = ring_ + slot_offset_ + get_lane_index() / 16 * kTileBytes + get_lane_offset();
#pragma unroll
      for (int offset = 0; offset < kTileBytes; offset += kStride)
        if (offset + kStride <= kTileBytes || offset + get_lane_offset() < kTileBytes)
          gpu::copy_async(destination + offset, source_ + offset, true);
      source_ += kTileBytes, remaining_k_ -= kWeightTileK;
      if (remaining_k_ == 0) tiles_.start += tiles_.step, start_next_strip();
    }
    gpu::commit_copies();
    slot_offset_ = slot_offset_ == (kStageCount - 1) * 2 * kTileBytes ? 0 : slot_offset_ + 2 * kTileBytes;
  }

  // Waits for the oldest of the kStageCount - 1 pending stages and returns it. Refills the slot that was consumed last.
  template <int kBits>
  __device__ __forceinline__ const int8_t* acquire_stage() {
    gpu::wait_for_copies<kStageCount - 2>();
    __syncwarp();
    load_stage_async<kBits>();
    return ring_ + slot_offset_;
  }

  __device__ __forceinline__ void start_next_strip() {
    const int strip_index = min(2 * tiles_.start + get_lane_index() / 16, (matmul_.n - 1) / kWeightTileN);
    source_ = gpu::offset_pointer(reinterpret_cast<const int8_t*>(matmul_.weights) + get_lane_offset(), strip_index,
                                  get_strip_bytes(matmul_.channels, matmul_.bits)) +
              get_strip_bytes(k_start_, matmul_.bits);
    remaining_k_ = tiles_.start < tiles_.end ? padded_k_ : 0;
  }

  const MatmulParams& matmul_;
  int padded_k_, k_start_;
  int8_t* ring_;
  TileRange tiles_;
  const int8_t* source_;
  int remaining_k_, slot_offset_ = 0;
};

// Returns the layout of one of `tokens` for a block of `thread_count` threads and `block_m` rows.
// It uses fewer lanes per token than the block could, if only those are on the fast path.
inline ThreadLayout select_resident_layout(const TokenInput& tokens, const QuantizerParams& quantizer, int block_m,
                                           int thread_count) {
  const int channel_count = tokens.channels, padded_k = round_up(channel_count, kWeightTileK);
  const int min_vector_count =
      std::clamp(ceil_div(block_m * padded_k, thread_count * kVectorSize), 1, kMaxVectorsPerLane);
  const auto make_layout = [&](int padded_channel_count, int target_vector_count, bool is_eligible) {
    return ThreadLayout(channel_count, padded_channel_count, std::max(get_min_lane_count(quantizer), 4), kWarpSize,
                        target_vector_count, is_eligible);
  };
  for (int vector_count = min_vector_count; vector_count <= kMaxVectorsPerLane; ++vector_count) {
    const ThreadLayout layout = make_layout(channel_count, vector_count, is_fast_path_eligible(quantizer, tokens));
    if (layout.fast_path_vector_count) return layout;
  }
  return make_layout(padded_k, min_vector_count, false);
}

// The rows of a block in shared memory. Each is zero-padded to `padded_k`, a multiple of kWeightTileK.
struct ResidentRows {
  int8_t* codes;
  float* row_scale;
  int row_count, padded_k;

  __device__ __forceinline__ int8_t* get_row(int row) const { return codes + row * get_code_pitch(padded_k); }

  // Quantizes the tokens from `m_start`, with the layout from select_resident_layout. Tokens after `m_last` repeat it.
  template <QuantScheme kScheme, bool kIsFastPath>
  __device__ __forceinline__ void quantize_tokens(const TokenInput& tokens, const QuantizerParams& quantizer,
                                                  const ThreadLayout& layout, int m_start, int m_last) const {
    quantize_rows<kScheme, kIsFastPath>(quantizer, layout, [&](auto& tile, int row) {
      tile.load_normalized_token(tokens, min(m_start + row, m_last));
    });
  }

  // Quantizes each row from the RegisterTile that load_row(tile, row) fills.
  template <QuantScheme kScheme, bool kIsFastPath, class LoadRow>
  __device__ __forceinline__ void quantize_rows(const QuantizerParams& quantizer, const ThreadLayout& layout,
                                                LoadRow load_row) const {
    dispatch_layout<kIsFastPath>(layout, [&](auto fast_path_vector_count) {
#pragma unroll 1
      for (int thread_start = gpu::make_warp_uniform(get_warp_index()) * kWarpSize;
           thread_start < row_count << layout.log2_lane_count; thread_start += blockDim.x) {
        const int row = (thread_start + get_lane_index()) >> layout.log2_lane_count;
        const float scale = quantize_token<kScheme, RegisterTile<fast_path_vector_count()>, false>(
            get_row(row), true, quantizer, layout, [&](auto& tile) { load_row(tile, row); });
        if (layout.get_lane_in_token() == 0) row_scale[row] = scale;
        // A fast path layout has a multiple of 32 channels, so it leaves either no padding or one vector for 4 lanes.
        const int padding_channel = layout.padded_channel_count + layout.get_lane_in_token() * kVectorSize;
        if (kIsFastPath && padding_channel < padded_k)
          *reinterpret_cast<CodeVector*>(get_row(row) + padding_channel) = {};
      }
    });
  }

  // Starts the copies of the rows of `source` from `m_start`; the caller commits them. Rows after `m_last` repeat it.
  __device__ __forceinline__ void load_codes_async(QuantizedRows source, int channel_count, int m_start,
                                                   int m_last) const {
    constexpr int kThreadsPerRow = 8;
    const int pitch = pad_channel_count(channel_count);
#pragma unroll 1
    for (int row = threadIdx.x / kThreadsPerRow; row < row_count; row += blockDim.x / kThreadsPerRow) {
      const int8_t* source_row = gpu::offset_pointer(source.codes, min(m_start + row, m_last), pitch);
#pragma unroll 1
      for (int k = threadIdx.x % kThreadsPerRow * kCopyBytes; k < padded_k; k += kThreadsPerRow * kCopyBytes)
        gpu::copy_async(get_row(row) + k, source_row + k, k < pitch);
    }
    load_row_scales(source, m_start, m_last);
  }

  // Like load_codes_async, for the packed codes that `matmul` reads. Each thread widens one group at a time.
  __device__ __forceinline__ void load_packed_codes(QuantizedRows source, const MatmulParams& matmul, int m_start,
                                                    int m_last) const {
    using GroupWords = AlignedArray<uint32_t, kPackedGroupBytes / 4>;
    const unsigned padded_group_count = padded_k / kPackedGroupSize,
                   last_group = matmul.channels / kPackedGroupSize - 1;
#pragma unroll 4
    for (unsigned index = threadIdx.x; index < row_count * padded_group_count; index += blockDim.x) {
      const unsigned row = index / padded_group_count, group = index % padded_group_count;
      const int8_t* source_row =
          gpu::offset_pointer(source.codes, min(m_start + static_cast<int>(row), m_last), matmul.get_code_row_bytes());
      const GroupWords nibbles = reinterpret_cast<const GroupWords*>(source_row)[min(group, last_group)];
      const uint8_t multiplier = source_row[get_multiplier_offset(matmul.channels) + min(group, last_group)];
      const NibbleWidener widener(NibbleGrid(matmul.packing), group <= last_group ? multiplier : 0);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        GroupWords words;
#pragma unroll
        for (int i = 0; i < kPackedGroupBytes / 4; ++i) words[i] = widener.widen_nibbles(nibbles[i], half);
        reinterpret_cast<GroupWords*>(get_row(row))[2 * group + half] = words;
      }
    }
    load_row_scales(source, m_start, m_last);
  }

  __device__ __forceinline__ void load_row_scales(QuantizedRows source, int m_start, int m_last) const {
    for (int row = threadIdx.x; row < row_count; row += blockDim.x)
      row_scale[row] = source.row_scale[min(m_start + row, m_last)];
  }
};

}  // namespace camoquant
