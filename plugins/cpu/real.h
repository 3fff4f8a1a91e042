// CPU definitions for the arithmetic in plugins/common. kernels/float_vector.h defines the `Real` type.
#pragma once

#include <algorithm>
#include <cmath>

#define CAMOQUANT_INLINE __attribute__((always_inline)) inline
#define CAMOQUANT_UNROLL _Pragma("GCC unroll 32")

namespace camoquant {

using std::max;
using std::min;

}  // namespace camoquant
