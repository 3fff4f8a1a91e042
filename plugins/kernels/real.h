// GPU definitions for the arithmetic in plugins/common, where `Real` is one float per thread.
#pragma once

#include "gpu.cuh"

#define CAMOQUANT_INLINE __device__ __forceinline__
#define CAMOQUANT_UNROLL _Pragma("unroll")

namespace camoquant {

using gpu::approximate_exp2;
using gpu::approximate_reciprocal;

CAMOQUANT_INLINE float multiply_unfused(float lhs, float rhs) { return __fmul_rn(lhs, rhs); }

}  // namespace camoquant
