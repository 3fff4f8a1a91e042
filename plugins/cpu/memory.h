// Cache-line-aligned buffers and per-thread scratch memory.
#pragma once

#include <cstdlib>
#include <memory>

namespace camoquant::cpu {

constexpr int kCacheLineBytes = 64;

struct FreeDeleter {
  void operator()(char* pointer) const { std::free(pointer); }
};
using Buffer = std::unique_ptr<char, FreeDeleter>;

// Returns zeroed memory, padded so that vector accesses may run past `byte_count`.
Buffer allocate_buffer(size_t byte_count);

// The kShared and kConv slots belong to the thread that runs the node, and its tasks access them from other
// threads. The slots from kRowCodes on are the GEMM's.
enum class ScratchSlot {
  kSharedPrimary,
  kSharedSecondary,
  kSharedResult,
  kValuesPrimary,
  kValuesSecondary,
  kTablesPrimary,
  kTablesSecondary,
  kConvCodes,
  kConvFactors,
  kRowCodes,
  kRowInfos,
  kRowFactors,
  kUnpackedLevels,
  kAccumulators,
  kSlotCount
};

// Returns the calling thread's buffer for `slot`. It is reused across nodes to stay in the cache, and is not cleared.
void* get_scratch_bytes(ScratchSlot slot, size_t byte_count);

template <class T = float>
T* get_scratch(ScratchSlot slot, size_t element_count) {
  return static_cast<T*>(get_scratch_bytes(slot, element_count * sizeof(T)));
}

}  // namespace camoquant::cpu
