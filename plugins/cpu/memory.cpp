#include "memory.h"

#include <cstring>

namespace camoquant::cpu {

Buffer allocate_buffer(size_t byte_count) {
  constexpr int kPaddingLineCount = 5;
  byte_count = (byte_count / kCacheLineBytes + kPaddingLineCount) * kCacheLineBytes;
  Buffer buffer(static_cast<char*>(std::aligned_alloc(kCacheLineBytes, byte_count)));
  if (!buffer) throw std::bad_alloc();
  std::memset(buffer.get(), 0, byte_count);
  return buffer;
}

void* get_scratch_bytes(ScratchSlot slot, size_t byte_count) {
  thread_local struct {
    Buffer buffer;
    size_t capacity_bytes = 0;
  } entries[static_cast<int>(ScratchSlot::kSlotCount)];
  auto& entry = entries[static_cast<int>(slot)];
  if (!entry.buffer || entry.capacity_bytes < byte_count) entry = {allocate_buffer(byte_count), byte_count};
  return entry.buffer.get();
}

}  // namespace camoquant::cpu
