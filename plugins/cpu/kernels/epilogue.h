// The epilogue of the CPU GEMM: output[m, n] = activation(value[m, n] + bias[n] + residual[m, n]), or the same
// with the residual added after the activation.
//
//            n_start
//   row m    | register 0 | ... | register kVectorCount - 1 |      `element_count` valid columns, one per lane
#pragma once

#include "activation.h"
#include "microkernel.h"

namespace camoquant::cpu {
namespace {

// Finishes and stores the rows of one panel. The bias stays in registers.
template <class T, int kVectorCount, class ElementCount>
class Epilogue {
 public:
  CAMOQUANT_INLINE Epilogue(const MatmulParams& matmul, int n_start, ElementCount element_count)
      : bias_(load_floats<kVectorCount>(static_cast<const T*>(matmul.bias) + n_start, element_count)),
        residual_(matmul.residual ? static_cast<const T*>(matmul.residual) + n_start : nullptr),
        output_(static_cast<T*>(matmul.output) + n_start),
        pitch_(matmul.n),
        activation_(matmul.activation),
        element_count_(element_count) {}

  CAMOQUANT_INLINE void operator()(int64_t row, FloatVector<kVectorCount> values) const {
    // A partial panel rounds `values` before it adds the bias. Contraction into a fused multiply-add would flip
    // roundings, and so change the outputs of stored models.
    if constexpr (std::is_integral_v<ElementCount>) {
      CAMOQUANT_UNROLL
      for (int i = 0; i < kVectorCount; ++i) asm("" : "+v"(values[i]));
    }
    values += bias_;
    if (residual_ && !activation_.precedes_residual) values += load_residual(row);
    values = apply_activation(values, activation_);
    if (activation_.precedes_residual) values += load_residual(row);
    store_floats(output_ + row * pitch_, values, element_count_);
  }

 private:
  CAMOQUANT_INLINE FloatVector<kVectorCount> load_residual(int64_t row) const {
    return load_floats<kVectorCount>(residual_ + row * pitch_, element_count_);
  }

  FloatVector<kVectorCount> bias_;
  const T* residual_;
  T* output_;
  int pitch_;
  const ActivationParams& activation_;
  ElementCount element_count_;
};

// Calls callback(vector_count, element_count, epilogue). Only full panels get code without bounds checks.
template <class Callback>
CAMOQUANT_INLINE void dispatch_panel(const MatmulParams& matmul, int panel_index, Callback callback) {
  const int n_start = panel_index * kPanelN, column_count = min(matmul.n - n_start, kPanelN);
  dispatch_data_type(matmul.data_type, [&](auto* type_tag) {
    const auto invoke_callback = [&](auto vector_count, auto element_count) {
      callback(vector_count, element_count,
               Epilogue<std::remove_pointer_t<decltype(type_tag)>, vector_count, decltype(element_count)>(
                   matmul, n_start, element_count));
    };
    if (column_count == kPanelN) return invoke_callback(Constant<kPanelVectors>(), kFullCount);
    dispatch_count<kPanelVectors>(ceil_div(column_count, kLaneCount),
                                  [&](auto vector_count) { invoke_callback(vector_count, column_count); });
  });
}

}  // namespace
}  // namespace camoquant::cpu
