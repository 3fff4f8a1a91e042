// The shape of a tensor. `Size` is int64_t or a TensorRT dimension expression.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "generated/op_types.h"

namespace camoquant {

constexpr int kMaxRank = 8;

template <class Size>
struct Shape {
  int32_t rank;
  Size dims[kMaxRank];

  Shape() = default;

  // Copies `sizes`, which has one element per axis.
  template <int kRank>
  explicit Shape(const Size (&sizes)[kRank]) : rank(kRank) {
    std::copy_n(sizes, kRank, dims);
  }

  // Returns the channel count.
  Size get_last_dim() const { return dims[rank - 1]; }

  // Returns this shape with `size` as its last dimension.
  Shape replace_last_dim(Size size) const {
    Shape shape = *this;
    shape.dims[rank - 1] = size;
    return shape;
  }

  // Returns the product of the dimensions from `start_axis` on, excluding the last.
  Size get_token_count(int start_axis = 0) const {
    Size token_count = 1;
    for (int axis = start_axis; axis < rank - 1; ++axis) token_count *= dims[axis];
    return token_count;
  }

  // Returns whether the rank or a dimension differs from that of `rhs`.
  bool operator!=(const Shape& rhs) const { return !std::equal(dims, dims + rank, rhs.dims, rhs.dims + rhs.rank); }
};

// The shapes of a node's tensors, indexed by Operand.
template <class Size>
using OperandShapes = std::array<Shape<Size>, kOperandCount>;

}  // namespace camoquant
