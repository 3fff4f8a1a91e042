// Replaces kernels/cuda/gpu.cuh and the CUDA built-ins, so that the kernel sources compile for the CPU.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "fragments.h"
#include "kernels.h"
#include "launch_dims.h"
#include "scheduler.h"

#undef __shared__
#define __shared__ static  // Blocks run one after another.
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__

namespace camoquant {

using std::max;
using std::min;

namespace emulator {

inline int get_lane_index() { return threadIdx.x % 32; }

// Waits for the whole warp, and returns every lane's `value`.
template <class T>
const T* gather_lane_values(T value) {
  static T values[2][32];
  T* exchange = values[get_exchange_buffer_index()];
  exchange[get_lane_index()] = value;
  wait_for_warp();
  return exchange;
}

inline void check_alignment(const void* pointer, int byte_count = 16) {
  if (reinterpret_cast<uintptr_t>(pointer) % byte_count == 0) return;
  std::fprintf(stderr, "emulator: a %d-byte access is misaligned\n", byte_count);
  std::abort();
}

struct AsyncCopy {
  void* destination;
  const void* source;
  int source_bytes, destination_bytes;
};

struct CopyQueue {
  std::vector<AsyncCopy> uncommitted;
  std::deque<std::vector<AsyncCopy>> committed;
};

inline CopyQueue& get_copy_queue() {
  static CopyQueue queues[kMaxClusterSize][1024];
  return queues[get_cluster_rank()][threadIdx.x];
}

// Poisons the destination immediately and defers the copy until the wait that requires it. This exposes both reading
// the new data too early and reading the old data too late.
inline void enqueue_copy(void* shared_pointer, const void* global_pointer, int byte_count, bool is_in_bounds) {
  check_alignment(shared_pointer, byte_count);
  check_alignment(global_pointer, byte_count);
  std::memset(shared_pointer, 0x5a, byte_count);
  get_copy_queue().uncommitted.push_back({shared_pointer, global_pointer, is_in_bounds ? byte_count : 0, byte_count});
}

// The dynamic shared memory of each block of the running cluster.
alignas(128) inline int8_t shared_memories[kMaxClusterSize][2 * kMaxSharedBytes];

// The fragments have kRegisterCountA and kRegisterCountB registers. `get_element(fragment, index)` returns the value of
// one element.
template <int kElementsPerRegister, int kRegisterCountA, int kRegisterCountB, class Accumulator, class GetElement>
void emulate_mma(Accumulator (&accumulators)[4], const uint32_t* fragment_a, const uint32_t* fragment_b,
                 GetElement get_element) {
  constexpr int kK = 4 * kRegisterCountB * kElementsPerRegister;
  static struct {
    Accumulator matrix_a[16][kK], matrix_b[8][kK];
  } buffers[2];
  auto& matrices = buffers[get_exchange_buffer_index()];
  for (int element_index = 0; element_index < kRegisterCountA * kElementsPerRegister; ++element_index) {
    const Coordinate coordinate = get_a_coordinate(get_lane_index(), element_index, kElementsPerRegister);
    matrices.matrix_a[coordinate.row][coordinate.column] = get_element(fragment_a, element_index);
  }
  for (int element_index = 0; element_index < kRegisterCountB * kElementsPerRegister; ++element_index) {
    const Coordinate coordinate = get_b_coordinate(get_lane_index(), element_index, kElementsPerRegister);
    matrices.matrix_b[coordinate.row][coordinate.column] = get_element(fragment_b, element_index);
  }
  wait_for_warp();
  for (int element_index = 0; element_index < 4; ++element_index) {
    const Coordinate coordinate = get_accumulator_coordinate(get_lane_index(), element_index);
    for (int k = 0; k < kK; ++k)
      accumulators[element_index] += matrices.matrix_a[coordinate.row][k] * matrices.matrix_b[coordinate.column][k];
  }
}

// Overload for a row of A with 32 bytes. `convert_element` converts an element of type T to an arithmetic value.
template <class T, class Accumulator, class Convert>
void emulate_mma(Accumulator (&accumulators)[4], const uint32_t (&fragment_a)[4], const uint32_t (&fragment_b)[2],
                 Convert convert_element) {
  emulate_mma<4 / sizeof(T), 4, 2>(accumulators, fragment_a, fragment_b, [&](const uint32_t* fragment, int index) {
    return convert_element(reinterpret_cast<const T*>(fragment)[index]);
  });
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait_for_block(); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return emulator::gather_lane_values(value)[emulator::get_lane_index() ^ distance];
}

inline float __shfl_sync(unsigned, float value, int source_lane) {
  return emulator::gather_lane_values(value)[source_lane % 32];
}

inline bool __any_sync(unsigned, bool predicate) {
  const auto predicates = emulator::gather_lane_values(static_cast<int>(predicate));
  for (int lane = 0; lane < 32; ++lane)
    if (predicates[lane]) return true;
  return false;
}

inline void __syncwarp() { emulator::wait_for_warp(); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = static_cast<uint64_t>(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

inline int __ffs(int value) { return __builtin_ffs(value); }
inline float __fmul_rn(float lhs, float rhs) { return lhs * rhs; }
inline float __fdividef(float lhs, float rhs) { return lhs * (1 / rhs); }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
#define __cosf cosf  // glibc declares the name, but does not export it.

namespace gpu {

inline int8_t* get_shared_memory() { return emulator::shared_memories[emulator::get_cluster_rank()]; }

// Shared memory is NaNs before a block starts and after it exits, and a write past its end fails the launch.
template <class Arguments>
cudaError_t launch_kernel(void (*kernel)(Arguments), LaunchDims grid, const LaunchContext&, Arguments arguments) {
  if (!grid.is_valid() || grid.cluster_size > kMaxClusterSize) return cudaErrorInvalidValue;
  auto& memories = emulator::shared_memories;
  std::memset(memories, -1, grid.cluster_size * sizeof(memories[0]));
  int64_t finished_thread_count = 0;
  const cudaError_t status = emulator::run_grid(grid.block_count, grid.thread_count, grid.cluster_size, [&] {
    emulator::get_copy_queue() = {};
    kernel(arguments);
    if (++finished_thread_count % grid.thread_count == 0) std::fill_n(get_shared_memory(), grid.shared_bytes, -1);
  });
  const bool has_overrun = std::any_of(memories, memories + grid.cluster_size, [&](const auto& memory) {
    return std::any_of(memory + grid.shared_bytes, std::end(memory), [](int8_t byte) { return byte != -1; });
  });
  return has_overrun ? cudaErrorIllegalAddress : status;
}

template <class Arguments>
int get_max_cluster_size(void (*)(Arguments)) {
  return kMaxClusterSize;
}

constexpr bool kCompilesInt4Mma = true;

template <class Arguments>
bool has_int4_mma(void (*)(Arguments)) {
  return true;
}

// The blocks of a cluster share the static __shared__ variables, so a kernel must not keep data in them across this
// barrier.
inline void synchronize_cluster() { emulator::wait_for_cluster(); }

template <class T>
T* map_to_cluster_rank(T* shared_pointer, int rank) {
  const auto offset = reinterpret_cast<const int8_t*>(shared_pointer) - get_shared_memory();
  return reinterpret_cast<T*>(emulator::shared_memories[rank] + offset);
}

inline void wait_for_inputs() {}
constexpr int kPrefetchBytes = 64;
inline void prefetch_l2(const void* global_pointer) {
  static_cast<void>(*static_cast<const volatile char*>(global_pointer));
}

inline void copy_async(void* shared_pointer, const void* global_pointer, bool is_in_bounds) {
  emulator::enqueue_copy(shared_pointer, global_pointer, 16, is_in_bounds);
}

inline void copy_word_async(void* shared_pointer, const void* global_pointer, bool is_in_bounds) {
  emulator::enqueue_copy(shared_pointer, global_pointer, 4, is_in_bounds);
}

inline void commit_copies() {
  emulator::CopyQueue& queue = emulator::get_copy_queue();
  queue.committed.emplace_back().swap(queue.uncommitted);
}

template <int kMaxPending>
void wait_for_copies() {
  for (auto& groups = emulator::get_copy_queue().committed; groups.size() > kMaxPending; groups.pop_front())
    for (const emulator::AsyncCopy& copy : groups.front())
      std::memcpy(std::memset(copy.destination, 0, copy.destination_bytes), copy.source, copy.source_bytes);
}

inline void load_matrices(uint32_t (&fragment)[4], const void* shared_row) {
  emulator::check_alignment(shared_row);
  const auto* rows = emulator::gather_lane_values(static_cast<const uint32_t*>(shared_row));
  for (int matrix_index = 0; matrix_index < 4; ++matrix_index) {
    const emulator::Coordinate source = emulator::get_ldmatrix_source(emulator::get_lane_index(), matrix_index);
    fragment[matrix_index] = rows[source.row][source.column];
  }
}

inline void load_matrices_transposed(uint32_t (&fragment)[4], const void* shared_row) {
  emulator::check_alignment(shared_row);
  const auto* rows = emulator::gather_lane_values(static_cast<const uint16_t*>(shared_row));
  for (int element_index = 0; element_index < 8; ++element_index) {
    const emulator::Coordinate source = emulator::get_ldmatrix_trans_source(emulator::get_lane_index(), element_index);
    reinterpret_cast<uint16_t*>(fragment)[element_index] = rows[source.row][source.column];
  }
}

inline void run_mma_int8(int32_t (&accumulators)[4], const uint32_t (&fragment_a)[4], const uint32_t (&fragment_b)[2]) {
  emulator::emulate_mma<int8_t>(accumulators, fragment_a, fragment_b, [](int8_t code) { return code; });
}

inline void run_mma_uint4(int32_t (&accumulators)[4], const uint32_t (&fragment_a)[2], uint32_t fragment_b) {
  emulator::emulate_mma<8, 2, 1>(accumulators, fragment_a, &fragment_b, [](const uint32_t* fragment, int index) {
    return fragment[index / 8] >> index % 8 * 4 & 0xf;
  });
}

inline void run_mma_f16(float (&accumulators)[4], const uint32_t (&fragment_a)[4], const uint32_t (&fragment_b)[2]) {
  emulator::emulate_mma<__half>(accumulators, fragment_a, fragment_b, [](__half value) { return __half2float(value); });
}

inline void run_mma_tf32(float (&accumulators)[4], const uint32_t (&fragment_a)[4], const uint32_t (&fragment_b)[2]) {
  emulator::emulate_mma<uint32_t>(accumulators, fragment_a, fragment_b,
                                  [](uint32_t bits) { return reinterpret_cast<float&>(bits &= 0xffffe000u); });
}

template <class T>
T* offset_pointer(T* pointer, int index, int stride_bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<intptr_t>(pointer) + static_cast<int64_t>(index) * stride_bytes);
}

inline int make_warp_uniform(int value) { return value; }
inline float compute_max_with_nan(float lhs, float rhs) {
  return std::isnan(lhs) || std::isnan(rhs) ? NAN : std::max(lhs, rhs);
}
inline float approximate_exp2(float exponent) { return std::exp2(exponent); }
inline float approximate_reciprocal(float value) { return 1 / value; }

}  // namespace gpu
}  // namespace camoquant
