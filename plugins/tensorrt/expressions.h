// Output shape inference with TensorRT's dimension expressions.
#pragma once

#include <NvInferRuntime.h>

#include "shape_inference.h"

namespace camoquant {

namespace trt = nvinfer1;

// A dimension of a tensor, or an integer that has not been passed to the builder yet.
class Expression {
 public:
  // Holds the integer `value`.
  Expression(int64_t value = 0) : value_(value) {}

  // Holds `dimension`, which `builder` owns.
  Expression(const trt::IDimensionExpr* dimension, trt::IExprBuilder* builder)
      : dimension_(dimension), builder_(builder) {}

  // Returns the expression as an object of `builder`.
  const trt::IDimensionExpr* build_dimension(trt::IExprBuilder& builder) const {
    return dimension_ ? dimension_ : builder.constant(value_);
  }

  friend Expression operator+(Expression left, int64_t right) { return left - -right; }
  friend Expression operator-(Expression left, int64_t right) {
    return left.apply_operation(trt::DimensionOperation::kSUB, right, left.value_ - right);
  }
  friend Expression operator*(Expression left, int64_t right) {
    return left.apply_operation(trt::DimensionOperation::kPROD, right, left.value_ * right);
  }
  friend Expression ceil_div(Expression dividend, int divisor) {
    return dividend.apply_operation(trt::DimensionOperation::kCEIL_DIV, divisor, ceil_div(dividend.value_, divisor));
  }

 private:
  // `integer_result` is the result if this expression is an integer.
  Expression apply_operation(trt::DimensionOperation operation, int64_t operand, int64_t integer_result) const {
    if (!dimension_) return integer_result;
    return {builder_->operation(operation, *dimension_, *builder_->constant(operand)), builder_};
  }

  int64_t value_ = 0;
  const trt::IDimensionExpr* dimension_ = nullptr;
  trt::IExprBuilder* builder_ = nullptr;
};

// Checks the ranks of the `inputs` of `node`, and writes the shapes of its `outputs` with `builder`.
inline Error build_output_shapes(const Node& node, const trt::DimsExprs* inputs, trt::DimsExprs* outputs,
                                 trt::IExprBuilder& builder) {
  OperandShapes<Expression> shapes;
  for (int i = 0; i < node.get_input_count(); ++i) {
    Shape<Expression>& shape = shapes[node.operand_order[i]];
    shape.rank = inputs[i].nbDims;
    for (int axis = 0; axis < shape.rank; ++axis) shape.dims[axis] = {inputs[i].d[axis], &builder};
  }
  if (Error error = propagate_shapes(node, shapes, [](const OpSchema&) { return Error(); })) return error;
  for (int i = 0; i < node.get_output_count(); ++i) {
    const Shape<Expression>& shape = shapes[node.output_order[i]];
    outputs[i].nbDims = shape.rank;
    for (int axis = 0; axis < shape.rank; ++axis) outputs[i].d[axis] = shape.dims[axis].build_dimension(builder);
  }
  return std::nullopt;
}

}  // namespace camoquant
