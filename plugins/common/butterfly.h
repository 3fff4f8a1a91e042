// The orthonormal 1-D DCT-II of a line in registers, and its inverse, with compile-time coefficients:
//
//   band[b] = sqrt((b ? 2 : 1) / extent) * sum over s of sample[s] * cos(pi * b * (2 * s + 1) / (2 * extent))
//
//   samples --+-- sums of mirrored samples --------> even bands      a DCT of half the length, if the length is even
//             +-- differences of mirrored samples --> odd bands      a matrix multiplication
//
// A line of 7 takes 31 operations instead of 49, and a line of 12 takes 70 instead of 144.
#pragma once

#include "real.h"

namespace camoquant {

enum class DctDirection { kForward, kInverse };

// Returns cos(pi * numerator / denominator) for numerator >= 0. std::cos is not constexpr.
constexpr double compute_cosine(int numerator, int denominator) {
  const double angle = M_PI * (numerator % (2 * denominator) - denominator) / denominator;
  double sum = 0., term = -1.;
  for (int power = 2; power <= 32; power += 2) sum += term, term *= -angle * angle / (power * (power - 1));
  return sum;
}

// Returns the square root of `value`, which is from 1 / 64 to 2, by Newton's method.
constexpr double compute_square_root(double value) {
  double root = 1.;
  for (int iteration = 0; iteration < 10; ++iteration) root = (root + value / root) / 2;
  return root;
}

// Multiplies `values` by the first kCount columns of the basis vectors kParity, kParity + 2, ... of length kExtent, or
// by the transpose for the inverse. The basis has the normalization of a line of kFullExtent.
template <DctDirection kDirection, int kFullExtent, int kExtent, int kParity, class Real, int kCount>
CAMOQUANT_INLINE void multiply_by_half_basis(Real (&values)[kCount]) {
  struct Matrix {
    float entries[kCount][kCount];
  };
  constexpr auto kMatrix = [] {
    Matrix matrix = {};
    for (int i = 0; i < kCount * kCount; ++i) {
      const int row = i / kCount, column = i % kCount, band_index = 2 * row + kParity;
      (kDirection == DctDirection::kForward ? matrix.entries[row][column] : matrix.entries[column][row]) =
          compute_square_root((band_index ? 2. : 1.) / kFullExtent) *
          compute_cosine(band_index * (2 * column + 1), 2 * kExtent);
    }
    return matrix;
  }();
  Real inputs[kCount];
  CAMOQUANT_UNROLL
  for (int i = 0; i < kCount; ++i) inputs[i] = values[i];
  CAMOQUANT_UNROLL
  for (int row = 0; row < kCount; ++row) {
    values[row] = kMatrix.entries[row][0] * inputs[0];
    CAMOQUANT_UNROLL
    for (int column = 1; column < kCount; ++column) values[row] += kMatrix.entries[row][column] * inputs[column];
  }
}

// Transforms `values` in place. kFullExtent is the length of the line, which the recursion halves.
template <DctDirection kDirection, int kFullExtent, class Real, int kExtent>
CAMOQUANT_INLINE void apply_line_dct(Real (&values)[kExtent]) {
  if constexpr (kExtent == 1) {
    multiply_by_half_basis<kDirection, kFullExtent, 1, 0>(values);
  } else {
    constexpr bool kIsForward = kDirection == DctDirection::kForward;
    constexpr int kPairCount = kExtent / 2;
    Real even[kExtent - kPairCount], odd[kPairCount];
    CAMOQUANT_UNROLL
    for (int i = 0; i < kPairCount; ++i) {
      even[i] = kIsForward ? values[i] + values[kExtent - 1 - i] : values[2 * i];
      odd[i] = kIsForward ? values[i] - values[kExtent - 1 - i] : values[2 * i + 1];
    }
    multiply_by_half_basis<kDirection, kFullExtent, kExtent, 1>(odd);
    if constexpr (kExtent % 2) {  // The middle sample has no mirror image, and contributes to the even bands only.
      even[kPairCount] = values[kIsForward ? kPairCount : kExtent - 1];
      multiply_by_half_basis<kDirection, kFullExtent, kExtent, 0>(even);
      values[kIsForward ? kExtent - 1 : kPairCount] = even[kPairCount];
    } else {
      apply_line_dct<kDirection, kFullExtent>(even);
    }
    CAMOQUANT_UNROLL
    for (int i = 0; i < kPairCount; ++i) {
      values[kIsForward ? 2 * i : i] = kIsForward ? even[i] : even[i] + odd[i];
      values[kIsForward ? 2 * i + 1 : kExtent - 1 - i] = kIsForward ? odd[i] : even[i] - odd[i];
    }
  }
}

}  // namespace camoquant
