// The parts of Node that interpret the generated tables.
#include <cstring>
#include <set>

#include "shape_inference.h"

namespace camoquant {
namespace {

std::string join_op_names(const FusedOp& fused_op) {
  std::string name;
  for (const OpType op_type : fused_op.ops)
    name += (name.empty() ? "" : "_") + std::string(get_op_schema(op_type).name);
  return name;
}

// Returns the operands of each op that no earlier op outputs.
std::vector<Operand> list_operands(const FusedOp& fused_op) {
  std::vector<Operand> operands;
  std::set<Operand> intermediates;
  for (const OpType op_type : fused_op.ops) {
    const OpSchema& op = get_op_schema(op_type);
    for (const RankedOperand& entry : op.operands)
      if (!intermediates.count(entry.operand)) operands.push_back(entry.operand);
    intermediates.insert(op.outputs.begin(), op.outputs.end());
  }
  return operands;
}

const Attribute* find_attribute(const Attribute* attributes, int attribute_count, const char* name) {
  for (const Attribute* attribute = attributes; attribute != attributes + attribute_count; ++attribute)
    if (attribute->values && std::strcmp(attribute->name, name) == 0) return attribute;
  return nullptr;
}

// `attribute` is null if the node lacks it.
Error copy_attribute(const AttributeSchema& schema, const Attribute* attribute, NodeConfig& config) {
  const char* type_name = schema.type == AttributeType::kFloat32 ? "float32" : "int32";
  if (!attribute && !schema.default_value)
    return format_error("the attribute {} is missing, or is not {}[{}]", schema.name, type_name, schema.length);
  if (attribute && attribute->type != schema.type)
    return format_error("the attribute {} must have the type {}", schema.name, type_name);
  if (attribute && attribute->length != schema.length)
    return format_error("the attribute {} has {} values, but must have {}", schema.name, attribute->length,
                        schema.length);
  std::memcpy(reinterpret_cast<char*>(&config) + schema.offset, attribute ? attribute->values : &*schema.default_value,
              schema.length * sizeof(int32_t));
  return std::nullopt;
}

// The kernels index rows and channels in int32.
Error check_size_limits(const char* tensor_name, const Shape<int64_t>& shape) {
  if (shape.rank < 1 || shape.get_last_dim() < 1 || shape.get_last_dim() > kMaxChannelCount)
    return format_error("{} has shape {}, but its last axis must have 1 to {} elements", tensor_name, shape,
                        kMaxChannelCount);
  if (shape.get_token_count() > kMaxRowCount)
    return format_error("{} has shape {}, but must have at most {} rows", tensor_name, shape, kMaxRowCount);
  return std::nullopt;
}

const char* get_type_name(DataType type) {
  constexpr const char* kNames[] = {"float32", "float16", "int8", "int32"};
  return static_cast<size_t>(type) < std::size(kNames) ? kNames[static_cast<size_t>(type)] : "unknown";
}

}  // namespace

Node::Node(const FusedOp& fused_op)
    : fused_op(fused_op),
      name(join_op_names(fused_op)),
      operand_order(list_operands(fused_op)),
      output_order(get_op_schema(fused_op.ops.back()).outputs) {
  for (const OpType op_type : fused_op.ops) kind_mask_ |= 1 << static_cast<int>(get_op_schema(op_type).kind);
}

std::vector<Attribute> Node::list_attributes() const {
  std::vector<Attribute> attributes;
  for (const OpType op_type : fused_op.ops)
    for (const AttributeSchema& schema : get_op_schema(op_type).attributes)
      if (!find_attribute(attributes.data(), attributes.size(), schema.name))
        attributes.push_back(
            {schema.name, reinterpret_cast<const char*>(&config) + schema.offset, schema.type, schema.length});
  return attributes;
}

std::string Node::format_signature() const {
  std::string signature = name;
  for (const Attribute& attribute : list_attributes()) {
    std::vector<int32_t> words(attribute.length);
    std::memcpy(words.data(), attribute.values, words.size() * sizeof(int32_t));
    for (const int32_t word : words) signature += ',' + std::to_string(word);
  }
  return signature;
}

Error Node::set_attributes(const Attribute* attributes, int attribute_count) {
  for (const OpType op_type : fused_op.ops) {
    const OpSchema& op = get_op_schema(op_type);
    for (const AttributeSchema& schema : op.attributes)
      if (const Error error = copy_attribute(schema, find_attribute(attributes, attribute_count, schema.name), config))
        return add_error_context(error, &op);
    if (const Error error = op.configure_op(config)) return add_error_context(error, &op);
  }
  return fused_op.check_fusion ? add_error_context(fused_op.check_fusion(config)) : std::nullopt;
}

DataType Node::infer_data_type(int index, const std::function<DataType(int)>& get_input_type) const {
  const auto get_float_type = [&](int input_index) {
    return get_input_type(input_index) == DataType::kFloat32 ? DataType::kFloat32 : DataType::kFloat16;
  };
  const bool is_output = index >= get_input_count();
  const Operand operand = is_output ? output_order[index - get_input_count()] : operand_order[index];
  const TypeRule rule = operand != kInput ? get_operand_schema(operand).type_rule
                        : is_output       ? TypeRule::kResult
                                          : fused_op.input_type_rule;
  switch (rule) {
    case TypeRule::kInt8:
      return DataType::kInt8;
    case TypeRule::kInt32:
      return DataType::kInt32;
    case TypeRule::kFloat16:
      return DataType::kFloat16;
    case TypeRule::kFloat32:
      return DataType::kFloat32;
    case TypeRule::kAnyFloat:
      return get_float_type(index);
    case TypeRule::kResult:
      break;
  }
  if (fused_op.input_type_rule == TypeRule::kFloat16) return DataType::kFloat16;
  // The first operand with this rule sets the type of the others and of the output.
  for (int i = 0; i < get_input_count(); ++i)
    if (get_operand_schema(operand_order[i]).type_rule == TypeRule::kResult) return get_float_type(i);
  return DataType::kFloat16;
}

Error Node::check_input_count(int input_count) const {
  if (input_count == get_input_count()) return std::nullopt;
  return add_error_context(format_error("the node has {} inputs, but must have {}", input_count, get_input_count()));
}

Error Node::check_input_types(const Tensor* inputs) const {
  for (int i = 0; i < get_input_count(); ++i) {
    const DataType expected_type = infer_data_type(i, [&](int input_index) { return inputs[input_index].type; });
    if (inputs[i].type != expected_type)
      return add_error_context(format_error("{} has the type {}, but expected {}",
                                            get_operand_schema(operand_order[i]).name, get_type_name(inputs[i].type),
                                            get_type_name(expected_type)));
  }
  return std::nullopt;
}

Error Node::check_input_shapes(const Tensor* inputs, Shape<int64_t>* output_shapes) const {
  OperandShapes<int64_t> shapes;
  for (int i = 0; i < get_input_count(); ++i) {
    if (const Error error = check_size_limits(get_operand_schema(operand_order[i]).name, inputs[i]))
      return add_error_context(error);
    shapes[operand_order[i]] = inputs[i];
  }
  if (Error error = propagate_shapes(*this, shapes, [&](const OpSchema& op) { return op.check_op(config, shapes); }))
    return error;
  if (const Error error = check_size_limits("the output", shapes[output_order[0]])) return add_error_context(error);
  for (int i = 0; output_shapes && i < get_output_count(); ++i) output_shapes[i] = shapes[output_order[i]];
  return std::nullopt;
}

Error Node::add_error_context(const Error& error, const OpSchema* op) const {
  if (!error) return std::nullopt;
  return (op && fused_op.ops.size() > 1 ? op->name + (" in " + name) : name) + ": " + *error + ".";
}

Error Node::check_tactic(int tactic) const {
  if (tactic >= 0 && tactic <= get_tactic_count()) return std::nullopt;
  return add_error_context(format_error("tactic={} must be from 0 to {}", tactic, get_tactic_count()));
}

}  // namespace camoquant
