// Compares the emulator's fragment layouts with CuTe's.
#include <cstdio>
#include <cute/tensor.hpp>
// The traits need tensor.hpp first.
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "fragments.h"

using namespace camoquant::emulator;

int comparison_count = 0, mismatch_count = 0;

void compare_indices(int actual, int expected) {
  ++comparison_count;
  mismatch_count += actual != expected;
}

// CuTe maps (lane, value) to a column-major index.
template <class Instruction, class InstructionB = Instruction>
void compare_mma_layouts(int lane, int elements_per_register, int b_register_count = 2) {
  using Mma = cute::MMA_Traits<Instruction>;
  const auto get_linear_index = [](Coordinate coordinate, int row_count) {
    return coordinate.row + coordinate.column * row_count;
  };
  for (int element_index = 0; element_index < 2 * b_register_count * elements_per_register; ++element_index)
    compare_indices(get_linear_index(get_a_coordinate(lane, element_index, elements_per_register), 16),
                    typename Mma::ALayout{}(lane, element_index));
  for (int element_index = 0; element_index < b_register_count * elements_per_register; ++element_index)
    compare_indices(get_linear_index(get_b_coordinate(lane, element_index, elements_per_register), 8),
                    typename cute::MMA_Traits<InstructionB>::BLayout{}(lane, element_index));
  for (int element_index = 0; element_index < 4; ++element_index)
    compare_indices(get_linear_index(get_accumulator_coordinate(lane, element_index), 16),
                    typename Mma::CLayout{}(lane, element_index));
}

// For a copy, CuTe maps (lane, bit) to a bit offset.
template <class Instruction>
void compare_ldmatrix_layouts(int lane, int bit_width, Coordinate (*get_source)(int, int)) {
  using Load = cute::Copy_Traits<Instruction>;
  for (int element_index = 0; element_index < 128 / bit_width; ++element_index) {
    const Coordinate source = get_source(lane, element_index);
    compare_indices(typename Load::SrcLayout{}(source.row, source.column * bit_width),
                    typename Load::DstLayout{}(lane, element_index * bit_width));
  }
}

int main() {
  for (int lane = 0; lane < 32; ++lane) {
    compare_mma_layouts<cute::SM80_16x8x32_S32S8S8S32_TN>(lane, 4);
    // CuTe's B layout of the 4-bit m16n8k32 maps several values to one element. m8n8k32 has the same 8 x 32 matrix.
    compare_mma_layouts<cute::SM80_16x8x32_S32U4U4S32_TN, cute::SM80_8x8x32_S32U4U4S32_TN>(lane, 8, 1);
    compare_mma_layouts<cute::SM80_16x8x16_F32F16F16F32_TN>(lane, 2);
    compare_mma_layouts<cute::SM80_16x8x8_F32TF32TF32F32_TN>(lane, 1);
    compare_ldmatrix_layouts<cute::SM75_U32x4_LDSM_N>(lane, 32, get_ldmatrix_source);
    compare_ldmatrix_layouts<cute::SM75_U16x8_LDSM_T>(lane, 16, get_ldmatrix_trans_source);
  }
  std::printf("%d compared, %d different\n", comparison_count, mismatch_count);
  return mismatch_count != 0;
}
