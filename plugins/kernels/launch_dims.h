// Grid size, block size and dynamic shared memory of a kernel launch.
#pragma once

#include <cstdint>

#include "generated/constants.h"

namespace camoquant {

constexpr int kMaxSharedBytes =
    98 * 1024;  // The per-block limit on every supported GPU, minus a reserve for static arrays.

struct LaunchDims {
  int64_t block_count;
  int thread_count;
  int shared_bytes = 0;
  int cluster_size = 1;  // Consecutive blocks that run concurrently. It must divide block_count.

  constexpr bool is_valid() const {
    return block_count > 0 && block_count <= INT32_MAX && shared_bytes <= kMaxSharedBytes;
  }
};

}  // namespace camoquant
