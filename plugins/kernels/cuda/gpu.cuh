// Kernel launch and all inline PTX. The emulator replaces this header.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "kernels.h"
#include "launch_dims.h"

namespace camoquant::gpu {

// From sm_90 on, `kernel` may start before the previous kernel ends, so it must call wait_for_inputs().
template <class Arguments>
cudaError_t launch_kernel(void (*kernel)(Arguments), LaunchDims grid, const LaunchContext& context,
                          Arguments arguments) {
  if (!grid.is_valid()) return cudaErrorInvalidValue;
  cudaFuncAttributes attributes;
  cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  if (status == cudaSuccess && grid.shared_bytes > attributes.maxDynamicSharedSizeBytes)
    status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes);
  if (status != cudaSuccess) return status;
  cudaLaunchAttribute launch_attributes[2] = {};
  unsigned attribute_count = 0;
  if (context.allow_overlap && attributes.ptxVersion >= 90) {
    launch_attributes[attribute_count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    launch_attributes[attribute_count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_size > 1) {
    launch_attributes[attribute_count].id = cudaLaunchAttributeClusterDimension;
    launch_attributes[attribute_count++].val.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  }
  const cudaLaunchConfig_t config = {
      dim3(grid.block_count), dim3(grid.thread_count), static_cast<size_t>(grid.shared_bytes),
      context.stream,         launch_attributes,       attribute_count};
  return cudaLaunchKernelEx(&config, kernel, arguments);
}

// Returns the maximum LaunchDims::cluster_size of `kernel` on the current device. A failed query recurs at launch.
template <class Arguments>
int get_max_cluster_size(void (*kernel)(Arguments)) {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess && attributes.ptxVersion >= 90 ? kMaxClusterSize : 1;
}

// From sm_90 on, the 4-bit mma is emulated with int8 instructions, so kernels that use it compile to nothing.
#if __CUDA_ARCH__ >= 900
constexpr bool kCompilesInt4Mma = false;
#else
constexpr bool kCompilesInt4Mma = true;
#endif

// Returns whether `kernel` runs on tensor cores with a native 4-bit mma on the current device.
template <class Arguments>
bool has_int4_mma(void (*kernel)(Arguments)) {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess && attributes.binaryVersion < 90;
}

// A barrier for all threads of the cluster, which also orders their accesses to each other's shared memory.
__device__ __forceinline__ void synchronize_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

// Returns the address that corresponds to `shared_pointer` in the dynamic shared memory of the cluster's block `rank`.
template <class T>
__device__ __forceinline__ T* map_to_cluster_rank(T* shared_pointer, int rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared_pointer) : "r"(rank));
#endif
  return shared_pointer;
}

// Waits for the previous kernel. Before this call a kernel may only prefetch, because an engine's other kernels may
// still be writing even its constant operands.
__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

constexpr int kPrefetchBytes = 64;

// The L2 cache is coherent, so this is safe before wait_for_inputs().
__device__ __forceinline__ void prefetch_l2(const void* global_pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global_pointer));
}

__device__ __forceinline__ int8_t* get_shared_memory() {
  extern __shared__ __align__(128) int8_t dynamic_bytes[];
  return dynamic_bytes;
}

__device__ __forceinline__ uint32_t get_shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a 16-byte copy. If `is_in_bounds` is false, it reads nothing and writes zeros.
__device__ __forceinline__ void copy_async(void* shared_pointer, const void* global_pointer, bool is_in_bounds) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(get_shared_address(shared_pointer)), "l"(global_pointer), "r"(is_in_bounds ? 16 : 0)
               : "memory");
}

// Like copy_async, for 4 bytes.
__device__ __forceinline__ void copy_word_async(void* shared_pointer, const void* global_pointer, bool is_in_bounds) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(get_shared_address(shared_pointer)), "l"(global_pointer), "r"(is_in_bounds ? 4 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kMaxPending of this thread's committed groups are incomplete.
template <int kMaxPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kMaxPending) : "memory");
}

// Loads four matrices of eight 16-byte rows. Each lane supplies the address of one row.
__device__ __forceinline__ void load_matrices(uint32_t (&fragment)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(get_shared_address(shared_row))
               : "memory");
}

// Like load_matrices, but transposes each 8 x 8 FP16 matrix.
__device__ __forceinline__ void load_matrices_transposed(uint32_t (&fragment)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(get_shared_address(shared_row))
               : "memory");
}

#define CAMOQUANT_MMA(shape, types, constraint)                                                                      \
  asm("mma.sync.aligned." shape ".row.col." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+" constraint(accumulators[0]), "+" constraint(accumulators[1]), "+" constraint(accumulators[2]),           \
        "+" constraint(accumulators[3])                                                                              \
      : "r"(fragment_a[0]), "r"(fragment_a[1]), "r"(fragment_a[2]), "r"(fragment_a[3]), "r"(fragment_b[0]),          \
        "r"(fragment_b[1]))

// accumulators[16 x 8] += A[16 x k] * B[k x 8] on tensor cores, where a row of A has 32 bytes.
__device__ __forceinline__ void run_mma_int8(int32_t (&accumulators)[4], const uint32_t (&fragment_a)[4],
                                             const uint32_t (&fragment_b)[2]) {
  CAMOQUANT_MMA("m16n8k32", "s32.s8.s8.s32", "r");
}

__device__ __forceinline__ void run_mma_f16(float (&accumulators)[4], const uint32_t (&fragment_a)[4],
                                            const uint32_t (&fragment_b)[2]) {
  CAMOQUANT_MMA("m16n8k16", "f32.f16.f16.f32", "f");
}

__device__ __forceinline__ void run_mma_tf32(float (&accumulators)[4], const uint32_t (&fragment_a)[4],
                                             const uint32_t (&fragment_b)[2]) {
  CAMOQUANT_MMA("m16n8k8", "f32.tf32.tf32.f32", "f");
}

#undef CAMOQUANT_MMA

// accumulators[16 x 8] += A[16 x 32] * B[32 x 8], for unsigned nibbles.
__device__ __forceinline__ void run_mma_uint4(int32_t (&accumulators)[4], const uint32_t (&fragment_a)[2],
                                              uint32_t fragment_b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u4.u4.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(accumulators[0]), "+r"(accumulators[1]), "+r"(accumulators[2]), "+r"(accumulators[3])
      : "r"(fragment_a[0]), "r"(fragment_a[1]), "r"(fragment_b));
}

// Broadcasts lane 0's value, so the compiler can use a uniform register and omit code for divergence.
__device__ __forceinline__ int make_warp_uniform(int value) { return __shfl_sync(0xffffffffu, value, 0); }

// Returns pointer + index * stride_bytes in one instruction. The compiler would emit a 64-bit multiplication.
template <class T>
__device__ __forceinline__ T* offset_pointer(T* pointer, int index, int stride_bytes) {
  asm volatile("mad.wide.s32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(index), "r"(stride_bytes));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// fmaxf would drop a NaN.
__device__ __forceinline__ float compute_max_with_nan(float lhs, float rhs) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(lhs) : "f"(rhs));
  return lhs;
}

// These approximations are one instruction each, and accurate to about 1 ulp.
__device__ __forceinline__ float approximate_exp2(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

__device__ __forceinline__ float approximate_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace camoquant::gpu
