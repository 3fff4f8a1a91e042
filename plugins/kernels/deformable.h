// The host entry point of the CUDA kernel for DeformablePatches, with the conventions of kernels.h.
#pragma once

#include "deformable_params.h"
#include "kernels.h"

namespace camoquant {

// Writes the samples that `patches` describes to `output`, in FP16.
cudaError_t launch_deformable_patches(const DeformableParams& patches, void* output, const LaunchContext& context);

}  // namespace camoquant
