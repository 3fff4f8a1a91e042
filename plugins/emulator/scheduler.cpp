#include "scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <vector>

namespace camoquant::emulator {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr size_t kStackBytes = 64 * 1024;

enum class YieldReason { kAtWarpOperation, kAtBarrier, kAtClusterBarrier, kFinished, kDiverged };

struct Fiber {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  YieldReason yield_reason;
};

ucontext_t scheduler_context;
std::vector<Fiber> fibers;  // The threads of each block of the running cluster.
unsigned cluster_rank;
const std::function<void()>* running_kernel;
int exchange_buffer_index;

Fiber& get_fiber(unsigned thread_index) { return fibers[cluster_rank * blockDim.x + thread_index]; }

void yield_to_scheduler(YieldReason yield_reason) {
  get_fiber(threadIdx.x).yield_reason = yield_reason;
  swapcontext(&get_fiber(threadIdx.x).context, &scheduler_context);
}

void start_fibers() {
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
    makecontext(&fiber.context, [] { (*running_kernel)(), yield_to_scheduler(YieldReason::kFinished); }, 0);
  }
}

// Runs one warp up to the next block barrier. Maximum skew between warps exposes missing barriers.
YieldReason run_warp(unsigned warp) {
  for (;; exchange_buffer_index ^= 1) {
    const Fiber* lane0 = &get_fiber(warp * kWarpSize);
    for (threadIdx.x = warp * kWarpSize; threadIdx.x < (warp + 1) * kWarpSize; ++threadIdx.x)
      swapcontext(&scheduler_context, &get_fiber(threadIdx.x).context);
    if (std::any_of(lane0, lane0 + kWarpSize,
                    [&](const Fiber& lane) { return lane.yield_reason != lane0->yield_reason; }))
      return YieldReason::kDiverged;
    if (lane0->yield_reason != YieldReason::kAtWarpOperation) return lane0->yield_reason;
  }
}

// Calls run_member(index) for each of `member_count` warps or blocks, and repeats that while all of them stop at
// `barrier`. Returns the reason that they share in the end, or kDiverged.
template <class RunMember>
YieldReason run_members(unsigned member_count, bool is_reversed, YieldReason barrier, RunMember run_member) {
  for (;;) {
    YieldReason common_reason = barrier;
    for (unsigned i = 0; i < member_count; ++i) {
      const YieldReason yield_reason = run_member(is_reversed ? member_count - 1 - i : i);
      if (yield_reason == YieldReason::kDiverged || (i && yield_reason != common_reason)) return YieldReason::kDiverged;
      common_reason = yield_reason;
    }
    if (common_reason != barrier) return common_reason;
  }
}

// Each block runs ahead to the next cluster barrier. The order of blocks and of warps alternates, to test both.
bool run_cluster(unsigned cluster_index, unsigned cluster_size) {
  const auto run_block = [&](unsigned rank) {
    cluster_rank = rank, blockIdx.x = cluster_index * cluster_size + rank;
    return run_members(blockDim.x / kWarpSize, blockIdx.x % 2, YieldReason::kAtBarrier, run_warp);
  };
  start_fibers();
  return run_members(cluster_size, cluster_index % 2, YieldReason::kAtClusterBarrier, run_block) ==
         YieldReason::kFinished;
}

}  // namespace

cudaError_t run_grid(unsigned block_count, unsigned thread_count, unsigned cluster_size,
                     const std::function<void()>& kernel) {
  if (block_count == 0 || thread_count == 0 || thread_count > 1024 || thread_count % kWarpSize ||
      block_count % cluster_size)
    return cudaErrorInvalidConfiguration;
  blockDim.x = thread_count;
  fibers.resize(cluster_size * thread_count);
  gridDim.x = block_count;
  running_kernel = &kernel;
  for (unsigned cluster_index = 0; cluster_index < block_count / cluster_size; ++cluster_index) {
    if (run_cluster(cluster_index, cluster_size)) continue;
    std::fprintf(stderr, "emulator: the threads of block %u diverged at a collective operation\n", blockIdx.x);
    return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

int get_exchange_buffer_index() { return exchange_buffer_index; }
void wait_for_warp() { yield_to_scheduler(YieldReason::kAtWarpOperation); }
int get_cluster_rank() { return cluster_rank; }
void wait_for_cluster() { yield_to_scheduler(YieldReason::kAtClusterBarrier); }
void wait_for_block() { yield_to_scheduler(YieldReason::kAtBarrier); }

}  // namespace camoquant::emulator
