// The block-level GEMM mainloop: accumulator[m, n] = sum over k of codes[m, k] * weight[n, k], in int32. Codes and
// packed weights stream through a ring of kStageCount shared memory stages with cp.async.
//
//   Block tile, for kWarpsM = kWarpsN = 2                 Shared memory
//                    <-- 32 --> <-- 32 -->                +-----------------------------------------------+
//                   +----------+----------+               | ColumnParams | row scales                     |
//   16 * kMmaCountM |  warp 0  |  warp 1  |               +-----------------------------------------------+
//                   +----------+----------+               | stage 0: codes   [kBlockM][pitch]             |
//                   |  warp 2  |  warp 3  |               |          weights [kStripCount][kTilesK] tiles |
//                   +----------+----------+               | stage 1 ...                                   |
//                                                         +-----------------------------------------------+
//
// With kWarpsK > 1 (split-K), there are kWarpsK such slices of warps. Slice i processes the 64-wide k tiles i, i +
// kWarpsK, ... of each stage, and slice 0 sums the partial accumulators at the end.
//
// The `Addressing` policy is the only difference between a GEMM and a convolution:
//   m, k                                 the problem size; k is a multiple of 16
//   get_row(codes, m), get_column(copy)  a row and its 16-byte column, whose codes are at row.codes + column.offset
//   is_in_bounds(row, column)            false if those codes are padding
//   get_scale_index(m)                   the row's index in row_scale
//   kMaxMmaCountM                        the maximum kMmaCountM that fits in registers together with the Row values
#pragma once

#include <algorithm>

#include "packed_mma.cuh"

namespace camoquant {

// The format of the codes and the instruction that multiplies them. packed_mma.cuh describes the last two.
enum class Mainloop { kInt8, kWidening, kInt4 };

// Addresses a row-major [m, k] matrix of codes.
struct DenseAddressing {
  static constexpr int kMaxMmaCountM = 6;
  struct Row {
    const int8_t* codes;
  };
  struct Column {
    int offset;
  };

  int m;
  int k;
  int row_bytes = k;

  __device__ __forceinline__ Row get_row(const int8_t* codes, int m_index) const {
    return {gpu::offset_pointer(codes, m_index, row_bytes)};
  }
  __device__ __forceinline__ Column get_column(int copy_index) const { return {copy_index * kCopyBytes}; }
  __device__ __forceinline__ bool is_in_bounds(Row, Column) const { return true; }
  __device__ __forceinline__ int get_scale_index(int m_index) const { return m_index; }
};

// A block has kWarpsM x kWarpsN x kWarpsK warps, and a stage has kTilesK weight tiles along k. Split-K is for layers
// with a small m.
template <int kMmaCountM_, int kWarpsM_, int kWarpsN_, int kWarpsK_, int kTilesK_, int kStageCount_,
          int kMinBlocksPerSm_>
struct TileShape {
  static constexpr int kMmaCountM = kMmaCountM_, kWarpsM = kWarpsM_, kWarpsN = kWarpsN_, kWarpsK = kWarpsK_;
  static constexpr int kTilesK = kTilesK_, kStageCount = kStageCount_, kMinBlocksPerSm = kMinBlocksPerSm_;
  static constexpr int kBlockM = kWarpsM * kMmaCountM * kMmaM, kBlockN = kWarpsN * kWarpTileN;
  static constexpr int kThreadCount = kWarpSize * kWarpsM * kWarpsN * kWarpsK;
  static constexpr int kBlockK = kTilesK * kWeightTileK, kGroupCount = kBlockK / kPackedGroupSize,
                       kStripCount = kBlockN / kWeightTileN;
  static constexpr int kHeaderBytes = kBlockN * ColumnParams::kBytesPerColumn + kBlockM * sizeof(float);

  // Returns the size of a row of a stage. It is an odd multiple of 16, for the reason that get_code_pitch gives.
  static constexpr int get_pitch(bool is_packed) {
    return is_packed ? kGroupCount * (kPackedGroupBytes + kMultiplierWordBytes) | kCopyBytes : get_code_pitch(kBlockK);
  }

  static constexpr int get_stage_bytes(int bit_width, bool is_packed = false) {
    return kBlockM * get_pitch(is_packed) + kStripCount * kTilesK * get_weight_tile_bytes(bit_width);
  }

  // A small k needs fewer stages. The split-K reduction reuses the memory of the stages.
  static constexpr int get_shared_bytes(int bit_width, int k, bool is_packed = false) {
    const int split_k_bytes = (kWarpsK - 1) * kBlockM * kBlockN * sizeof(int32_t);
    return kHeaderBytes +
           std::max(std::min(kStageCount, ceil_div(k, kBlockK)) * get_stage_bytes(bit_width, is_packed), split_k_bytes);
  }
};

// One thread's part of the copies that fill a stage.
template <class Shape, class Addressing, bool kIsPacked>
class StageLoader {
  static constexpr int kPitch = Shape::get_pitch(kIsPacked), kCodesPerCopy = kIsPacked ? kPackedGroupSize : kCopyBytes;
  static constexpr int kCopiesPerRow = Shape::kBlockK / kCodesPerCopy,
                       kRowsPerPass = Shape::kThreadCount / kCopiesPerRow;
  static constexpr int kPassCount = ceil_div(Shape::kBlockM, kRowsPerPass),
                       kThreadsPerStrip = Shape::kThreadCount / Shape::kStripCount;
  static_assert(Shape::kThreadCount % kCopiesPerRow == 0 && Shape::kThreadCount % Shape::kStripCount == 0);

 public:
  __device__ __forceinline__ StageLoader(const int8_t* codes, const Addressing& addressing, const MatmulParams& matmul,
                                         int m_start, int m_last, int n_start)
      : addressing_(addressing),
        strip_bytes_(get_strip_bytes(addressing.k, matmul.bits)),
        multiplier_offset_(get_multiplier_offset(matmul.channels)) {
    // Out-of-range rows and strips are clamped to the last one; their results are never stored.
#pragma unroll
    for (int pass_index = 0; pass_index < kPassCount; ++pass_index)
      thread_rows_[pass_index] = addressing.get_row(codes, min(m_start + get_pass_row(pass_index), m_last));
    const int strip_index = min(n_start / kWeightTileN + get_strip_index(), (matmul.n - 1) / kWeightTileN);
    weights_ = reinterpret_cast<const int8_t*>(matmul.weights) + static_cast<int64_t>(strip_index) * strip_bytes_;
  }

  template <int kBits>
  __device__ __forceinline__ void load_stage(int8_t* stage, int stage_index) const {
    const int copy_in_stage = threadIdx.x % kCopiesPerRow, copy_index = stage_index * kCopiesPerRow + copy_in_stage;
    const auto column = addressing_.get_column(copy_index);
    // The distance from a group's nibbles to the aligned word that contains its multiplier.
    const int word_distance =
        multiplier_offset_ + (copy_index & -kMultiplierWordBytes) - copy_index * kPackedGroupBytes;
#pragma unroll
    for (int pass_index = 0; pass_index < kPassCount; ++pass_index) {
      if ((pass_index + 1) * kRowsPerPass > Shape::kBlockM && get_pass_row(pass_index) >= Shape::kBlockM) break;
      const bool is_in_bounds =
          copy_index * kCodesPerCopy < addressing_.k && addressing_.is_in_bounds(thread_rows_[pass_index], column);
      int8_t* row = stage + get_pass_row(pass_index) * kPitch;
      const int8_t* source = thread_rows_[pass_index].codes + column.offset;
      gpu::copy_async(row + copy_in_stage * kCopyBytes, source, is_in_bounds);
      if constexpr (kIsPacked)
        gpu::copy_word_async(row + kCopiesPerRow * kCopyBytes + copy_in_stage * kMultiplierWordBytes,
                             source + word_distance, is_in_bounds);
    }
    constexpr int kStripBytes = Shape::kTilesK * get_weight_tile_bytes(kBits), kStride = kThreadsPerStrip * kCopyBytes;
    int8_t* strip = stage + Shape::kBlockM * kPitch + get_strip_index() * kStripBytes;
#pragma unroll
    for (int pass_offset = 0; pass_offset < kStripBytes; pass_offset += kStride) {
      const int offset = pass_offset + threadIdx.x % kThreadsPerStrip * kCopyBytes,
                strip_offset = stage_index * kStripBytes + offset;
      if (pass_offset + kStride <= kStripBytes || offset < kStripBytes)
        gpu::copy_async(strip + offset, weights_ + strip_offset, strip_offset < strip_bytes_);
    }
  }

 private:
  __device__ __forceinline__ static int get_pass_row(int pass_index) {
    return pass_index * kRowsPerPass + threadIdx.x / kCopiesPerRow;
  }
  __device__ __forceinline__ static int get_strip_index() { return threadIdx.x / kThreadsPerStrip; }

  const int8_t* weights_;
  const Addressing& addressing_;
  int strip_bytes_, multiplier_offset_;
  typename Addressing::Row thread_rows_[kPassCount];
};

template <class Shape>
class BlockMma {
 public:
  using WarpTile = WarpMma<Shape::kMmaCountM>;
  const ColumnParams columns;

  __device__ __forceinline__ explicit BlockMma(const MatmulParams& matmul)
      : columns(matmul, gpu::get_shared_memory(), Shape::kBlockN) {}

  __device__ __forceinline__ static int8_t* get_stage_buffers() {
    return gpu::get_shared_memory() + Shape::kHeaderBytes;
  }
  __device__ __forceinline__ static int get_warp_m_offset() {
    return get_warp_index() / Shape::kWarpsN % Shape::kWarpsM * Shape::kMmaCountM * kMmaM;
  }
  __device__ __forceinline__ static float* get_row_scales() {
    return reinterpret_cast<float*>(get_stage_buffers()) - Shape::kBlockM;
  }
  __device__ __forceinline__ static bool has_result() { return get_warp_k() == 0; }

  // Accumulates the block tile at (m_start, n_start), reading rows up to `m_last`. It calls gpu::wait_for_inputs().
  // Only warps with has_result() return complete accumulators.
  template <Mainloop kMainloop = Mainloop::kInt8, class Addressing>
  __device__ __forceinline__ WarpTile run_mainloop(QuantizedRows codes, const Addressing& addressing,
                                                   const MatmulParams& matmul, int m_start, int m_last,
                                                   int n_start) const {
    constexpr bool kIsPacked = kMainloop != Mainloop::kInt8;
    constexpr int kPitch = Shape::get_pitch(kIsPacked), kMaxBits = kMainloop == Mainloop::kInt4 ? 4 : 8;
    const StageLoader<Shape, Addressing, kIsPacked> loader(codes.codes, addressing, matmul, m_start, m_last, n_start);
    const int stage_count = ceil_div(addressing.k, Shape::kBlockK), warp_n = get_warp_index() % Shape::kWarpsN;
    // Empty groups are committed too, so that wait_for_copies can use a constant count.
    const auto load_stage_async = [&](auto bit_width, int stage_index, int slot_index) {
      if (stage_index < stage_count)
        loader.template load_stage<decltype(bit_width)::value>(
            get_stage_buffers() + slot_index * Shape::get_stage_bytes(bit_width, kIsPacked), stage_index);
      gpu::commit_copies();
    };
    prefetch_weights(matmul, addressing.k);
    gpu::wait_for_inputs();
    columns.load_columns_async(n_start);
    dispatch_bit_width<kMaxBits>(matmul.bits, [&](auto bit_width) {
#pragma unroll 1
      for (int stage_index = 0; stage_index < Shape::kStageCount - 1; ++stage_index)
        load_stage_async(bit_width, stage_index, stage_index);
    });
    for (int row = threadIdx.x; row < Shape::kBlockM; row += Shape::kThreadCount)
      get_row_scales()[row] = codes.row_scale[addressing.get_scale_index(min(m_start + row, m_last))];
    gpu::wait_for_copies<Shape::kStageCount - 2>();
    __syncthreads();

    WarpTile warp_mma(columns, warp_n * kWarpTileN);
    std::conditional_t<kMainloop == Mainloop::kInt4, Int4Mma<Shape::kMmaCountM>, WideningMma<Shape::kMmaCountM>>
        packed_mma(warp_mma, matmul);
    dispatch_bit_width<kMaxBits>(matmul.bits, [&](auto bit_width) {
      constexpr int kBits = decltype(bit_width)::value, kStripBytes = Shape::kTilesK * get_weight_tile_bytes(kBits);
#pragma unroll 1
      for (int stage_index = 0, slot_index = 0, free_slot = Shape::kStageCount - 1; stage_index < stage_count;
           ++stage_index) {
        gpu::wait_for_copies<Shape::kStageCount - 2>();
        __syncthreads();  // All threads' copies of this stage are complete, and the previous slot is free.
        load_stage_async(bit_width, stage_index + Shape::kStageCount - 1, free_slot);
        const int8_t* stage = get_stage_buffers() + slot_index * Shape::get_stage_bytes(kBits, kIsPacked);
        const int8_t* weights = stage + Shape::kBlockM * kPitch + 2 * warp_n * kStripBytes;
        const int8_t* rows = stage + get_warp_m_offset() * kPitch;
#pragma unroll
        for (int tile_k_start = 0; tile_k_start < Shape::kTilesK; tile_k_start += Shape::kWarpsK) {
          const int tile_k = tile_k_start + get_warp_k();
          const int8_t* weight_tile = weights + tile_k * get_weight_tile_bytes(kBits);
          if constexpr (kIsPacked)
            packed_mma.accumulate_tile(get_packed_tile(rows, stage_index, tile_k),
                                       WarpWeights<kBits>(weight_tile, kStripBytes));
          else
            warp_mma.template accumulate_tile<kBits>(rows + tile_k * kWeightTileK, kPitch, weight_tile, kStripBytes,
                                                     matmul.level_stride);
        }
        free_slot = slot_index, slot_index = slot_index + 1 == Shape::kStageCount ? 0 : slot_index + 1;
      }
    });
    if constexpr (kMainloop == Mainloop::kInt4) packed_mma.finish_accumulators(columns);
    if constexpr (Shape::kWarpsK > 1) reduce_split_k(warp_mma);
    return warp_mma;
  }

 private:
  static constexpr int kThreadsPerSlice = Shape::kThreadCount / Shape::kWarpsK;

  __device__ __forceinline__ static int get_warp_k() {
    return Shape::kWarpsK == 1 ? 0 : threadIdx.x / kThreadsPerSlice;
  }

  // Returns tile `tile_k` of the packed `rows` of stage `stage_index`.
  __device__ __forceinline__ static PackedCodeTile get_packed_tile(const int8_t* rows, int stage_index, int tile_k) {
    const auto get_multiplier = [&](int group) {
      const unsigned group_in_token = stage_index * Shape::kGroupCount + group;
      return rows + Shape::kGroupCount * kPackedGroupBytes + group * kMultiplierWordBytes +
             group_in_token % kMultiplierWordBytes;
    };
    const int group = tile_k * kGroupsPerTile;
    return {
        rows + group * kPackedGroupBytes, {get_multiplier(group), get_multiplier(group + 1)}, Shape::get_pitch(true)};
  }

  __device__ __forceinline__ static void reduce_split_k(WarpTile& warp_mma) {
    using Fragment = AlignedArray<int32_t, 4>;
    constexpr int kFragmentCount = Shape::kMmaCountM * 4;
    const auto get_partial_fragment = [](int slice_index, int fragment_index) -> Fragment& {
      return reinterpret_cast<Fragment*>(
          get_stage_buffers())[((slice_index - 1) * kFragmentCount + fragment_index) * kThreadsPerSlice +
                               threadIdx.x % kThreadsPerSlice];
    };
    __syncthreads();
    if (get_warp_k() > 0) {
#pragma unroll
      for (int fragment_index = 0; fragment_index < kFragmentCount; ++fragment_index)
        get_partial_fragment(get_warp_k(), fragment_index) =
            bit_cast<Fragment>(warp_mma.accumulators[fragment_index / 4][fragment_index % 4]);
    }
    __syncthreads();
    if (get_warp_k() > 0) return;
#pragma unroll
    for (int index = kFragmentCount; index < Shape::kWarpsK * kFragmentCount; ++index) {
      const Fragment partial = get_partial_fragment(index / kFragmentCount, index % kFragmentCount);
#pragma unroll
      for (int i = 0; i < 4; ++i) warp_mma.accumulators[index % kFragmentCount / 4][index % 4][i] += partial[i];
    }
  }
};

}  // namespace camoquant
