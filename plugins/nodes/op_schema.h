// The native form of the schemas in camoquant/ir/schemas. The tables are in generated/op_tables.cpp.
#pragma once

#include <vector>

#include "error.h"
#include "node_config.h"

namespace camoquant {

// Whether the constraints that only the CUDA kernels have apply. Each library's enqueue.cpp defines it.
extern const bool kHasCudaLimits;

enum class AttributeType : int32_t { kFloat32 = 1, kInt32 = 5 };  // The values match nvinfer1::PluginFieldType.

struct AttributeSchema {
  const char* name;
  AttributeType type;
  int32_t length;
  size_t offset;                         // Byte offset of the attribute's member in NodeConfig.
  std::optional<int32_t> default_value;  // For files that lack the attribute.
};

struct OperandSchema {
  const char* name;
  TypeRule type_rule;
  bool is_constant;  // Whether the operand is an initializer of the graph, as opposed to an activation.
};

constexpr int kAnyRank = 0;  // At least 2.

struct RankedOperand {
  Operand operand;
  int rank;
};

struct OpSchema {
  const char* name;
  OpKind kind;
  std::vector<RankedOperand> operands;
  std::vector<Operand> outputs;  // In a fused op, each replaces that operand for the following ops.
  std::vector<AttributeSchema> attributes;

  // Checks the range of each attribute in `config`, then sets the members that the op implies.
  Error (*configure_op)(NodeConfig& config);

  // Checks the op's constraints and the `shapes` of its operands, which must have valid ranks.
  Error (*check_op)(const NodeConfig& config, const OperandShapes<int64_t>& shapes);
};

// A sequence of ops that one kernel runs.
struct FusedOp {
  std::vector<OpType> ops;
  TypeRule input_type_rule;

  // Checks the constraints between the attributes of several ops. May be null.
  Error (*check_fusion)(const NodeConfig& config);
};

// Returns the table entry of `operand`.
const OperandSchema& get_operand_schema(Operand operand);

// Returns the table entry of `op_type`.
const OpSchema& get_op_schema(OpType op_type);

// Returns every fused op that has a kernel.
const std::vector<FusedOp>& list_fused_ops();

// Each declare_* function returns the entry of the attribute `name`, whose `member` belongs to kPrototype. The compiler
// thereby checks the member's type against the schema.
inline constexpr NodeConfig kPrototype = {};

inline size_t get_member_offset(const void* member) {
  return static_cast<const char*>(member) - reinterpret_cast<const char*>(&kPrototype);
}

template <class T>
AttributeSchema declare_int_attribute(const char* name, const T& member, std::optional<int32_t> default_value = {}) {
  static_assert(std::is_same_v<T, int32_t> || (std::is_enum_v<T> && sizeof(T) == sizeof(int32_t)));
  return {name, AttributeType::kInt32, 1, get_member_offset(&member), default_value};
}

template <int kLength>
AttributeSchema declare_int_attribute(const char* name, const int32_t (&member)[kLength]) {
  return {name, AttributeType::kInt32, kLength, get_member_offset(&member), {}};
}

template <class T>
AttributeSchema declare_float_attribute(const char* name, const T& member) {
  static_assert(std::is_same_v<T, float>);
  return {name, AttributeType::kFloat32, 1, get_member_offset(&member), {}};
}

template <int kLength>
AttributeSchema declare_float_attribute(const char* name, const float (&member)[kLength]) {
  return {name, AttributeType::kFloat32, kLength, get_member_offset(&member), {}};
}

}  // namespace camoquant
