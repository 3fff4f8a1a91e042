// A camoquant ONNX node, independent of the runtime: its attributes, operand types and shapes, and kernel dispatch.
#pragma once

#include <functional>

#include "op_schema.h"

#define CAMOQUANT_API extern "C" __attribute__((visibility("default")))

namespace camoquant {

// A contiguous channels-last tensor. The layout of this struct is part of the C interface.
struct Tensor : Shape<int64_t> {
  DataType type;
  void* data;

  // Returns the size of the data in bytes.
  size_t get_byte_count() const {
    return get_token_count() * get_last_dim() * (type == DataType::kInt8 ? 1 : type == DataType::kFloat16 ? 2 : 4);
  }
};

// A named array of `length` values. The layout of this struct is part of the C interface.
struct Attribute {
  const char* name;
  const void* values;
  AttributeType type;
  int32_t length;
};

// A node's input tensors, indexed by Operand.
class OperandMap {
 public:
  // `inputs[i]` is the tensor for `operand_order[i]`. The tensors must outlive the map.
  OperandMap(const std::vector<Operand>& operand_order, const Tensor* inputs) : primary_input(inputs[0]) {
    for (const Operand operand : operand_order) tensors_[operand] = inputs++;
  }

  const Tensor& primary_input;

  // Returns whether the node takes `operand`.
  bool has_operand(Operand operand) const { return tensors_[operand]; }

  // Returns the tensor for `operand`, which must be present.
  const Tensor& operator[](Operand operand) const { return *tensors_[operand]; }

  // Returns the data of `operand`, or null if the node does not take it.
  template <class T = void>
  T* get_data(Operand operand) const {
    return has_operand(operand) ? static_cast<T*>(tensors_[operand]->data) : nullptr;
  }

 private:
  std::array<const Tensor*, kOperandCount> tensors_ = {};
};

// Each Error that a method returns is a sentence that starts with the name of the operator.
class Node {
 public:
  const FusedOp& fused_op;
  const std::string name;  // The names of the ops, joined by underscores.
  const std::vector<Operand> operand_order;
  const std::vector<Operand>& output_order;
  NodeConfig config = {};

  // Creates a node without attribute values for `fused_op`, an element of list_fused_ops().
  explicit Node(const FusedOp& fused_op);

  // Returns whether the node contains any of `op_types`.
  template <class... OpTypes>
  bool has_op(OpTypes... op_types) const {
    return (std::count(fused_op.ops.begin(), fused_op.ops.end(), op_types) || ...);
  }

  // Returns whether the node contains an op of `kind`.
  bool has_kind(OpKind kind) const { return kind_mask_ >> static_cast<int>(kind) & 1; }
  bool has_quantizer() const { return has_kind(OpKind::kTokenQuantizer) || has_kind(OpKind::kBandQuantizer); }
  bool has_matmul() const { return has_kind(OpKind::kMatmul); }
  bool is_gemm_depthwise() const { return has_matmul() && has_op(kDepthwise); }
  bool is_attention() const { return has_kind(OpKind::kAttention); }

  // Returns whether the outputs are codes and row scales.
  bool has_quantized_output() const { return output_order[0] == kCodes; }
  int get_input_count() const { return operand_order.size(); }
  int get_output_count() const { return output_order.size(); }

  // Returns the input index of `operand`, or get_input_count() if the node does not take it.
  int get_operand_index(Operand operand) const {
    return std::find(operand_order.begin(), operand_order.end(), operand) - operand_order.begin();
  }

  // Returns the node's attributes. Their values point into `config`.
  std::vector<Attribute> list_attributes() const;

  // Returns the name and the attribute values as a string. Nodes with equal signatures compute the same function.
  std::string format_signature() const;

  // Copies the node's attributes from the `attribute_count` entries of `attributes` into `config`, and checks them.
  Error set_attributes(const Attribute* attributes, int attribute_count);

  // Returns the required data type of a tensor.
  // @param index Counts the inputs and then the outputs.
  // @param get_input_type Returns the actual type of an input. It is only called with indices up to `index`.
  DataType infer_data_type(int index, const std::function<DataType(int)>& get_input_type) const;

  // Checks that the node takes `input_count` inputs.
  Error check_input_count(int input_count) const;

  // Checks the data types of `inputs` (get_input_count() tensors).
  Error check_input_types(const Tensor* inputs) const;

  // Checks the shapes of `inputs` (get_input_count() tensors) against each other, the attributes and the kernels'
  // limits. If `output_shapes` is not null, it receives get_output_count() shapes.
  Error check_input_shapes(const Tensor* inputs, Shape<int64_t>* output_shapes = nullptr) const;

  // Returns `error` prefixed with the names of this node and of `op` (if not null), or nullopt if `error` is empty.
  Error add_error_context(const Error& error, const OpSchema* op = nullptr) const;

  // The following are defined in kernels/enqueue.cpp for the GPU and in cpu/enqueue.cpp for the CPU.
  //
  // Returns the number of tactics, excluding the heuristic (tactic 0).
  int get_tactic_count() const;

  // Returns the workspace size in bytes for the shapes of `inputs`.
  size_t get_workspace_size(const Tensor* inputs) const;

  // Runs the node's kernels.
  // @param inputs Tensors that pass check_input_shapes.
  // @param outputs get_output_count() buffers, with the shapes from check_input_shapes.
  // @param workspace At least get_workspace_size(inputs) bytes.
  // @param tactic 1 to get_tactic_count(), or 0 for the heuristic.
  // @param stream A cudaStream_t. For the CPU library, a cpu::ThreadPool*, or null to run on the calling thread.
  Error enqueue_kernels(const Tensor* inputs, void* const* outputs, void* workspace, int tactic, void* stream) const;

  // GPU only. Times all tactics, once per signature and input shapes in a process, which overwrites `outputs`.
  // `inputs`, `outputs`, `workspace` and `stream` are as for enqueue_kernels.
  // @param tactic Receives the fastest tactic, or 0 if timing is impossible, as during stream capture.
  Error select_tactic(const Tensor* inputs, void* const* outputs, void* workspace, void* stream, int* tactic) const;

 private:
  unsigned kind_mask_ = 0;

  Error check_tactic(int tactic) const;
};

}  // namespace camoquant
