// The host entry point of gather_rows.cu. kernels.h states the conventions.
#pragma once

#include "kernels.h"

namespace camoquant {

// Copies the rows that the map of `tokens` selects to `output`. Both are FP16, and a segment consists of whole vectors.
cudaError_t launch_gather_rows(const TokenInput& tokens, void* output, const LaunchContext& context);

}  // namespace camoquant
