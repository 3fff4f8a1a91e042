// The provider-independent part of a custom op kernel: it reads attributes and tensors from ONNX Runtime. A subclass
// runs the node on one execution provider.
#pragma once

#include <deque>
#include <memory>
#include <stdexcept>

#include "api.h"
#include "node.h"

namespace camoquant::ort {

// Throws a non-null `status`, which convert_exception_to_status returns to ONNX Runtime.
inline void throw_if_error(Status* status) {
  if (status) throw status;
}

// Throws a status with the message of a node's `error`, if there is one.
inline void throw_if_error(const Api& api, const Error& error) {
  if (error) throw api[CreateStatus](kFailure, ("camoquant " + *error).c_str());
}

template <class Function>
Status* convert_exception_to_status(const Api& api, const std::string& message_prefix, Function function) {
  try {
    return function(), nullptr;
  } catch (Status* status) {
    return status;
  } catch (const std::exception& error) {
    return api[CreateStatus](kFailure, ("camoquant " + message_prefix + ": " + error.what()).c_str());
  }
}

inline Node read_attributes(Node node, const Api& api, const Info* kernel_info) {
  const auto is_success = [&](Status* status) { return api[ReleaseStatus](status), !status; };
  std::vector<Attribute> attributes;
  std::deque<std::vector<int32_t>> storage;
  for (Attribute attribute : node.list_attributes()) {
    std::vector<int32_t>& words = storage.emplace_back(attribute.length);
    std::vector<int64_t> int64_values(attribute.length);
    size_t length = attribute.length;
    if (attribute.type == AttributeType::kFloat32) {
      float* values = reinterpret_cast<float*>(words.data());
      if (!is_success(length == 1
                          ? api[KernelInfoGetAttribute_float](kernel_info, attribute.name, values)
                          : api[KernelInfoGetAttributeArray_float](kernel_info, attribute.name, values, &length)))
        continue;
    } else {
      if (!is_success(length == 1 ? api[KernelInfoGetAttribute_int64](kernel_info, attribute.name, int64_values.data())
                                  : api[KernelInfoGetAttributeArray_int64](kernel_info, attribute.name,
                                                                           int64_values.data(), &length)))
        continue;
      words.assign(int64_values.begin(), int64_values.end());
    }
    attributes.push_back({attribute.name, words.data(), attribute.type, static_cast<int32_t>(length)});
  }
  throw_if_error(api, node.set_attributes(attributes.data(), attributes.size()));
  return node;
}

class Kernel {
 public:
  Kernel(const Node& node, const std::vector<DataType>& types, const Api& api)
      : api_(api), node_(node), types_(types) {}
  virtual ~Kernel() = default;

  Status* compute_outputs(Context* context) {
    return convert_exception_to_status(api_, node_.name, [&] {
      std::array<Tensor, kOperandCount> inputs;
      for (int i = 0; i < node_.get_input_count(); ++i) inputs[i] = get_input(context, i);
      camoquant::Shape<int64_t> shapes[2];
      throw_if_error(api_, node_.check_input_shapes(inputs.data(), shapes));
      void* outputs[2] = {};
      for (int i = 0; i < node_.get_output_count(); ++i) {
        Value* value;
        throw_if_error(api_[KernelContext_GetOutput](context, i, shapes[i].dims, shapes[i].rank, &value));
        throw_if_error(api_[GetTensorMutableData](value, &outputs[i]));
      }
      run_node(context, inputs.data(), outputs);
    });
  }

 protected:
  virtual void run_node(const Context* context, const Tensor* inputs, void* const* outputs) = 0;

  const Api& api_;
  const Node node_;

 private:
  Tensor get_input(const Context* context, int index) const {
    Value* value;
    Shape* shape;
    size_t rank;
    throw_if_error(api_[KernelContext_GetInput](context, index, &value));
    throw_if_error(api_[GetTensorTypeAndShape](value, &shape));
    const std::unique_ptr<Shape, void (*)(Shape*)> owner(shape, api_[ReleaseTensorTypeAndShapeInfo]);
    throw_if_error(api_[GetDimensionsCount](shape, &rank));
    Tensor tensor = {};
    tensor.rank = rank, tensor.type = types_[index];
    if (rank > kMaxRank)
      throw_if_error(api_, node_.add_error_context(format_error("input {} has rank {}, but must have at most rank {}",
                                                                index, rank, kMaxRank)));
    throw_if_error(api_[GetDimensions](shape, tensor.dims, rank));
    throw_if_error(api_[GetTensorMutableData](value, &tensor.data));
    return tensor;
  }

  std::vector<DataType> types_;
};

struct Provider {
  const char* name;
  uint32_t api_version;  // The minimum C API version that has every function that the provider's kernel calls.
};

// Each library defines these two: in cuda_kernel.cpp, or in cpu/onnxruntime_kernel.cpp.
// get_provider throws if this machine cannot run the library.
Provider get_provider();
Kernel* create_kernel(const Node& node, const std::vector<DataType>& types, const Api& api, const Info* kernel_info);

}  // namespace camoquant::ort
