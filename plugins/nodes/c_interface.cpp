// The C interface through which the Python package runs nodes without TensorRT or ONNX Runtime. The methods of Node
// document the parameters.
#include "c_interface.h"

namespace camoquant {
namespace {

thread_local std::string last_error;

}  // namespace

int32_t record_error(Error error) {
  if (error) last_error = std::move(*error);
  return error.has_value();
}

Error check_inputs(const Node& node, const Tensor* inputs, int input_count) {
  if (Error error = node.check_input_count(input_count)) return error;
  if (Error error = node.check_input_types(inputs)) return error;
  return node.check_input_shapes(inputs);
}

// Returns the message of the last call on this thread that failed.
CAMOQUANT_API const char* camoquant_get_last_error() { return last_error.c_str(); }

// Returns null if no fused op is called `name`, or if an attribute is invalid.
CAMOQUANT_API Node* camoquant_create_node(const char* name, const Attribute* attributes, int32_t attribute_count) {
  static const std::vector<Node> prototypes(list_fused_ops().begin(), list_fused_ops().end());
  for (const Node& prototype : prototypes) {
    if (prototype.name != name) continue;
    Node node = prototype;
    return record_error(node.set_attributes(attributes, attribute_count)) ? nullptr : new Node(node);
  }
  record_error(format_error("{}: no kernel runs this sequence of ops.", name));
  return nullptr;
}

CAMOQUANT_API void camoquant_destroy_node(Node* node) { delete node; }
CAMOQUANT_API int32_t camoquant_get_tactic_count(const Node* node) { return node->get_tactic_count(); }
CAMOQUANT_API size_t camoquant_get_workspace_size(const Node* node, const Tensor* inputs) {
  return node->get_workspace_size(inputs);
}

// Returns 0 on success.
CAMOQUANT_API int32_t camoquant_enqueue_node(const Node* node, const Tensor* inputs, int32_t input_count,
                                             void* const* outputs, void* workspace, int32_t tactic, void* stream) {
  return record_error(check_inputs(*node, inputs, input_count)) ||
         record_error(node->enqueue_kernels(inputs, outputs, workspace, tactic, stream));
}

}  // namespace camoquant
