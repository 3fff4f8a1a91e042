// The control flow of a pointwise program. A value is one thread's vector on the GPU, and a block of rows on the CPU.
#pragma once

#include "parametric_function.h"
#include "pointwise_program.h"

namespace camoquant {

// Calls `callback` with the ParametricFunction at `function_index` in `program`.
template <class Callback>
CAMOQUANT_INLINE void dispatch_program_function(const PointwiseProgram& program, int function_index,
                                                Callback callback) {
  const float* coefficients = program.coefficients + function_index * kCoefficientCount;
  switch (static_cast<Gate>(program.gates[function_index])) {
    case Gate::kNone:
      return callback(ParametricFunction<Gate::kNone>(coefficients));
    case Gate::kClamp:
      return callback(ParametricFunction<Gate::kClamp>(coefficients));
    case Gate::kSigmoid:
      return callback(ParametricFunction<Gate::kSigmoid>(coefficients));
    case Gate::kNormalCdf:
      return callback(ParametricFunction<Gate::kNormalCdf>(coefficients));
  }
}

// Runs `program` and returns its result.
// @param load_term Takes an operand index and a function index, and returns that function of the operand.
// @param combine_values Takes two values, is_product and a function index, and returns that function of their sum or
//                       product.
template <class LoadTerm, class CombineValues>
CAMOQUANT_INLINE auto interpret_program(const PointwiseProgram& program, LoadTerm load_term,
                                        CombineValues combine_values) {
  auto result = load_term(0, 0);
  if (program.operand_count == 1) return result;
  result = combine_values(result, load_term(1, 1), program.is_product[0], 2);
  if (program.operand_count == 2) return result;
  auto outer_term = program.operand_count == 4 ? load_term(3, 5) : result;
  if (program.is_balanced) {
    const auto first_pair = result;
    result = outer_term, outer_term = first_pair;
  }
  result = combine_values(result, load_term(2, 3), program.is_product[1], 4);
  if (program.operand_count == 3) return result;
  return combine_values(result, outer_term, program.is_product[2], 6);
}

}  // namespace camoquant
