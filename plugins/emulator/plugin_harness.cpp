// Drives one plugin through TensorRT's life cycle: create, configure, serialize, destroy, recreate from the serialized
// fields, attach, enqueue. It accesses the plugin only through getCreators.
#include <NvInferRuntime.h>

#include <deque>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "node.h"

namespace trt = nvinfer1;

extern "C" trt::IPluginCreatorInterface* const* getCreators(int32_t& creator_count);

namespace {

struct Tensor {
  trt::Dims dims;
  trt::DataType type;
  void* data;
};

using Plugin = std::unique_ptr<trt::IPluginV3>;

void check_call(bool is_success, const char* method_name) {
  if (!is_success) throw std::runtime_error(method_name);
}

template <class Capability>
Capability& get_capability(const Plugin& plugin, trt::PluginCapabilityType type) {
  return *static_cast<Capability*>(plugin->getCapabilityInterface(type));
}

struct ConstantDimension final : trt::IDimensionExpr {
  struct Implementation final : trt::apiv::VDimensionExpr {
    int64_t value;
    bool isConstant() const override { return true; }
    int64_t getConstantValue() const override { return value; }
    bool isSizeTensor() const override { return false; }
  } implementation;

  explicit ConstantDimension(int64_t value) {
    implementation.value = value;
    mImpl = &implementation;
  }
};

struct ConstantExprBuilder final : trt::IExprBuilder {
  struct Implementation final : trt::apiv::VExprBuilder {
    using Expression = trt::IDimensionExpr;
    std::deque<ConstantDimension> dimensions;

    const Expression* constant(int64_t value) override { return &dimensions.emplace_back(value); }
    const Expression* declareSizeTensor(int32_t, const Expression&, const Expression&) override { return nullptr; }
    const Expression* operation(trt::DimensionOperation kind, const Expression& lhs, const Expression& rhs) override {
      const int64_t lhs_value = lhs.getConstantValue(), rhs_value = rhs.getConstantValue();
      if (kind == trt::DimensionOperation::kSUB) return constant(lhs_value - rhs_value);
      if (kind == trt::DimensionOperation::kPROD) return constant(lhs_value * rhs_value);
      return kind == trt::DimensionOperation::kCEIL_DIV ? constant((lhs_value + rhs_value - 1) / rhs_value) : nullptr;
    }
  } implementation;

  ConstantExprBuilder() { mImpl = &implementation; }
};

// Owns copies of the fields, as an engine file does, so that nothing can point into the destroyed plugin.
struct SerializedFields {
  std::deque<std::string> storage;
  std::vector<trt::PluginField> fields;

  explicit SerializedFields(const trt::PluginFieldCollection& collection) {
    for (int i = 0; i < collection.nbFields; ++i) {
      const trt::PluginField& field = collection.fields[i];
      const char* name = storage.emplace_back(field.name).c_str();
      const char* data = storage.emplace_back(static_cast<const char*>(field.data), field.length * 4).data();
      fields.emplace_back(name, data, field.type, field.length);
    }
  }
};

trt::IPluginCreatorV3One& find_creator(const std::string& name, const std::string& plugin_namespace,
                                       const std::string& version) {
  int32_t creator_count = 0;
  trt::IPluginCreatorInterface* const* creators = getCreators(creator_count);
  for (int i = 0; i < creator_count; ++i) {
    auto& creator = *static_cast<trt::IPluginCreatorV3One*>(creators[i]);
    if (name == creator.getPluginName() && plugin_namespace == creator.getPluginNamespace() &&
        version == creator.getPluginVersion())
      return creator;
  }
  throw std::runtime_error("getCreators");
}

Plugin create_plugin(trt::IPluginCreatorV3One& creator, const std::vector<trt::PluginField>& fields,
                     trt::TensorRTPhase phase) {
  const trt::PluginFieldCollection collection = {static_cast<int32_t>(fields.size()), fields.data()};
  Plugin plugin(creator.createPlugin("layer", &collection, phase));
  check_call(plugin != nullptr, "createPlugin");
  return plugin;
}

// The ONNX parser passes on only the attributes that the creator lists.
std::vector<trt::PluginField> filter_attributes(trt::IPluginCreatorV3One& creator, const trt::PluginField* attributes,
                                                int attribute_count) {
  const trt::PluginFieldCollection& names = *creator.getFieldNames();
  std::vector<trt::PluginField> fields;
  for (int i = 0; i < attribute_count; ++i)
    for (int j = 0; j < names.nbFields; ++j)
      if (std::string(attributes[i].name) == names.fields[j].name) fields.push_back(attributes[i]);
  return fields;
}

// Checks that the plugin reports the output types and shapes in `tensors`, and returns its workspace size.
size_t configure_plugin(trt::IPluginV3OneBuild& build, const std::vector<trt::PluginTensorDesc>& tensors,
                        int input_count) {
  const int output_count = tensors.size() - input_count;
  check_call(build.getNbOutputs() == output_count, "getNbOutputs");
  ConstantExprBuilder builder;
  std::vector<trt::DimsExprs> shapes(tensors.size());
  std::vector<trt::DataType> types(tensors.size());
  std::vector<trt::DynamicPluginTensorDesc> ranges;
  for (int i = 0; i < input_count; ++i) {
    types[i] = tensors[i].type;
    shapes[i].nbDims = tensors[i].dims.nbDims;
    for (int axis = 0; axis < shapes[i].nbDims; ++axis) shapes[i].d[axis] = builder.constant(tensors[i].dims.d[axis]);
  }
  check_call(build.getOutputDataTypes(&types[input_count], output_count, types.data(), input_count) == 0,
             "getOutputDataTypes");
  check_call(
      build.getOutputShapes(shapes.data(), input_count, nullptr, 0, &shapes[input_count], output_count, builder) == 0,
      "getOutputShapes");
  for (size_t i = 0; i < tensors.size(); ++i) {
    const trt::Dims& dims = tensors[i].dims;
    check_call(types[i] == tensors[i].type, "getOutputDataTypes");
    check_call(shapes[i].nbDims == dims.nbDims, "getOutputShapes");
    for (int axis = 0; axis < dims.nbDims; ++axis)
      check_call(shapes[i].d[axis]->getConstantValue() == dims.d[axis], "getOutputShapes");
    ranges.push_back({tensors[i], dims, dims, dims});
  }
  ranges[0].desc.dims.d[0] = -1;  // The batch size is dynamic at build time.
  ranges[0].min.d[0] = 1;
  for (size_t i = 0; i < tensors.size(); ++i)
    check_call(build.supportsFormatCombination(i, ranges.data(), input_count, output_count),
               "supportsFormatCombination");
  check_call(build.configurePlugin(ranges.data(), input_count, &ranges[input_count], output_count) == 0,
             "configurePlugin");
  return build.getWorkspaceSize(ranges.data(), input_count, &ranges[input_count], output_count);
}

void run_plugin(trt::IPluginCreatorV3One& creator, const std::vector<trt::PluginField>& attributes,
                const Tensor* tensors, int input_count, int output_count) {
  using trt::PluginCapabilityType;
  std::vector<trt::PluginTensorDesc> descriptors;
  std::vector<void*> data;
  for (int i = 0; i < input_count + output_count; ++i) {
    descriptors.push_back({tensors[i].dims, tensors[i].type, trt::TensorFormat::kLINEAR, 1.f});
    data.push_back(tensors[i].data);
  }
  Plugin plugin(create_plugin(creator, attributes, trt::TensorRTPhase::kBUILD)->clone());
  const size_t workspace_bytes = configure_plugin(
      get_capability<trt::IPluginV3OneBuild>(plugin, PluginCapabilityType::kBUILD), descriptors, input_count);
  std::vector<int32_t> tactics(
      get_capability<trt::IPluginV3OneBuild>(plugin, PluginCapabilityType::kBUILD).getNbTactics());
  get_capability<trt::IPluginV3OneBuild>(plugin, PluginCapabilityType::kBUILD)
      .getValidTactics(tactics.data(), tactics.size());
  check_call(!tactics.empty() && tactics[0] > 0, "getValidTactics");
  const SerializedFields serialized(
      *get_capability<trt::IPluginV3OneRuntime>(plugin, PluginCapabilityType::kRUNTIME).getFieldsToSerialize());
  auto& core = get_capability<trt::IPluginV3OneCore>(plugin, PluginCapabilityType::kCORE);
  auto& runtime_creator = find_creator(core.getPluginName(), core.getPluginNamespace(), core.getPluginVersion());
  plugin.reset();

  plugin = create_plugin(runtime_creator, serialized.fields, trt::TensorRTPhase::kRUNTIME);
  plugin.reset(
      get_capability<trt::IPluginV3OneRuntime>(plugin, PluginCapabilityType::kRUNTIME).attachToContext(nullptr));
  auto& runtime = get_capability<trt::IPluginV3OneRuntime>(plugin, PluginCapabilityType::kRUNTIME);
  check_call(runtime.setTactic(tactics.back()) == 0, "setTactic");
  check_call(runtime.onShapeChange(descriptors.data(), input_count, &descriptors[input_count], output_count) == 0,
             "onShapeChange");
  const std::string guard_bytes(4096, '\x7f');
  std::string workspace = std::string(workspace_bytes, '\x7f') + guard_bytes;
  check_call(runtime.enqueue(descriptors.data(), &descriptors[input_count], data.data(), &data[input_count],
                             workspace.data(), nullptr) == 0,
             "enqueue");
  check_call(workspace.substr(workspace_bytes) == guard_bytes, "getWorkspaceSize");
}

}  // namespace

// Returns null, or the name of the method that failed. `tensors` holds the inputs and then the outputs.
CAMOQUANT_API const char* camoquant_run_plugin(const char* name, const char* plugin_namespace, const char* version,
                                               const trt::PluginField* attributes, int32_t attribute_count,
                                               const Tensor* tensors, int32_t input_count, int32_t output_count) {
  static std::string failed_method;
  try {
    trt::IPluginCreatorV3One& creator = find_creator(name, plugin_namespace, version);
    run_plugin(creator, filter_attributes(creator, attributes, attribute_count), tensors, input_count, output_count);
    return nullptr;
  } catch (const std::runtime_error& error) {
    return (failed_method = error.what()).c_str();
  }
}
