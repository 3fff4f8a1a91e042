// The custom op library. It registers every fused op, once per combination of data types.
#include <set>

#include "kernel.h"
#include "pin_library.h"

namespace camoquant::ort {
namespace {

struct TypedOperator : Operator {
  Node prototype;
  std::vector<DataType> types;  // Input types, then output types.

  static const TypedOperator& downcast_operator(const Operator* base) {
    return *static_cast<const TypedOperator*>(base);
  }

  Type get_tensor_type(size_t index) const {
    constexpr Type kOnnxTypes[] = {kFloat32, kFloat16, kInt8, kInt32};
    return kOnnxTypes[static_cast<int>(types[index])];
  }

  TypedOperator(const Node& node, const std::vector<DataType>& types)
      : Operator{kOperatorVersion}, prototype(node), types(types) {
    get_name = [](const Operator* self) { return downcast_operator(self).prototype.name.c_str(); };
    get_execution_provider = [](const Operator*) { return get_provider().name; };
    get_input_count = [](const Operator* self) -> size_t {
      return downcast_operator(self).prototype.get_input_count();
    };
    get_output_count = [](const Operator* self) -> size_t {
      return downcast_operator(self).prototype.get_output_count();
    };
    get_input_type = [](const Operator* self, size_t index) { return downcast_operator(self).get_tensor_type(index); };
    get_output_type = [](const Operator* self, size_t index) {
      return downcast_operator(self).get_tensor_type(downcast_operator(self).prototype.get_input_count() + index);
    };
    // 0 is both INPUT_OUTPUT_REQUIRED and OrtMemTypeDefault.
    get_input_characteristic = get_output_characteristic =
        get_input_memory_type = [](const Operator*, size_t) { return 0; };
    create_kernel = [](const Operator* self, const Api* api, const Info* kernel_info, void** kernel) {
      return convert_exception_to_status(*api, downcast_operator(self).prototype.name, [&] {
        *kernel = ort::create_kernel(read_attributes(downcast_operator(self).prototype, *api, kernel_info),
                                     downcast_operator(self).types, *api, kernel_info);
      });
    };
    compute_outputs = [](void* kernel, Context* context) {
      return static_cast<Kernel*>(kernel)->compute_outputs(context);
    };
    destroy_kernel = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }
};

// The first input and the bias may each be FP16 or FP32. The other types follow from those.
std::set<std::vector<DataType>> list_type_combinations(const Node& node) {
  std::set<std::vector<DataType>> combinations;
  for (const DataType input_type : {DataType::kFloat16, DataType::kFloat32}) {
    for (const DataType bias_type : {DataType::kFloat16, DataType::kFloat32}) {
      std::vector<DataType> types(node.get_input_count() + node.get_output_count());
      for (size_t i = 0; i < types.size(); ++i)
        types[i] = node.infer_data_type(i, [&](int input_index) { return input_index ? bias_type : input_type; });
      combinations.insert(types);
    }
  }
  return combinations;
}

// The domain is never freed, because any session may still use it.
Domain* create_domain(const Api& api) {
  Domain* domain;
  throw_if_error(api[CreateCustomOpDomain]("camoquant", &domain));
  for (const FusedOp& fused_op : list_fused_ops()) {
    const Node node(fused_op);
    for (const std::vector<DataType>& types : list_type_combinations(node))
      throw_if_error(api[CustomOpDomain_Add](domain, new TypedOperator(node, types)));
  }
  return domain;
}

}  // namespace

CAMOQUANT_API Status* RegisterCustomOps(Options* options, const ApiBase* base) {
  const Api& base_api = *base->get_api(1);
  return convert_exception_to_status(base_api, "kernels", [&] {
    const uint32_t version = get_provider().api_version;
    const Api* api = base->get_api(version);
    if (!api) throw std::runtime_error("ONNX Runtime 1." + std::to_string(version) + " or later is required.");
    pin_library();
    static Domain* const domain = create_domain(*api);
    throw_if_error((*api)[AddCustomOpDomain](options, domain));
  });
}

}  // namespace camoquant::ort
