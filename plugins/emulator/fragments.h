// The matrix elements that each lane holds in mma and ldmatrix. check_fragments.cpp compares these with CuTe's layouts.
#pragma once

namespace camoquant::emulator {

struct Coordinate {
  int row, column;
};

// mma.m16n8, where `elements_per_register` is 8 for nibbles, 4 for int8, 2 for FP16 and 1 for TF32. `element_index`
// counts a lane's elements across its registers.
constexpr Coordinate get_a_coordinate(int lane, int element_index, int elements_per_register) {  // (m, k)
  return {lane / 4 + element_index / elements_per_register % 2 * 8,
          (lane % 4 + element_index / elements_per_register / 2 * 4) * elements_per_register +
              element_index % elements_per_register};
}
constexpr Coordinate get_b_coordinate(int lane, int element_index, int elements_per_register) {  // (n, k)
  return {lane / 4, (lane % 4 + element_index / elements_per_register * 4) * elements_per_register +
                        element_index % elements_per_register};
}
constexpr Coordinate get_accumulator_coordinate(int lane, int element_index) {  // (m, n)
  return {lane / 4 + element_index / 2 * 8, lane % 4 * 2 + element_index % 2};
}

// ldmatrix.x4: for a lane's register `matrix_index`, returns (lane that supplied the row address, word in that row).
constexpr Coordinate get_ldmatrix_source(int lane, int matrix_index) { return {matrix_index * 8 + lane / 4, lane % 4}; }

// ldmatrix.x4.trans: for a lane's FP16 element, returns (lane that supplied the row address, element in that row).
constexpr Coordinate get_ldmatrix_trans_source(int lane, int element_index) {
  return {element_index / 2 * 8 + lane % 4 * 2 + element_index % 2, lane / 4};
}

}  // namespace camoquant::emulator
