// The IPluginV3 implementation that all nodes share.
#pragma once

#include <cstdio>
#include <new>
#include <numeric>

#include "expressions.h"
#include "kernels.h"
#include "registration.h"

namespace camoquant {

constexpr char kPluginVersion[] = "1";

// Returns 0 without an `error`. Otherwise logs it and returns -1. The log is stderr, because ILoggerFinder's vtable
// differs between TensorRT 10 and 11 and one library serves both.
inline int32_t report_error(const Error& error) {
  if (error) std::fprintf(stderr, "camoquant %s\n", error->c_str());
  return error ? -1 : 0;
}

class FieldCollection {
 public:
  FieldCollection(const Node& node, bool has_values) {
    for (const Attribute& attribute : node.list_attributes())
      fields_.emplace_back(attribute.name, has_values ? attribute.values : nullptr,
                           static_cast<trt::PluginFieldType>(attribute.type), attribute.length);
    collection = {static_cast<int32_t>(fields_.size()), fields_.data()};
  }
  FieldCollection(const FieldCollection&) = delete;

  trt::PluginFieldCollection collection;

 private:
  std::vector<trt::PluginField> fields_;
};

class Plugin final : public trt::IPluginV3,
                     public trt::IPluginV3OneCore,
                     public trt::IPluginV3OneBuild,
                     public trt::IPluginV3OneRuntime {
 public:
  explicit Plugin(const Node& node) : node_(node) {}

  trt::IPluginCapability* getCapabilityInterface(trt::PluginCapabilityType type) noexcept override {
    if (type == trt::PluginCapabilityType::kBUILD) return static_cast<trt::IPluginV3OneBuild*>(this);
    if (type == trt::PluginCapabilityType::kRUNTIME) return static_cast<trt::IPluginV3OneRuntime*>(this);
    return static_cast<trt::IPluginV3OneCore*>(this);
  }
  trt::IPluginV3* clone() noexcept override {
    Plugin* copy = new (std::nothrow) Plugin(node_);
    if (copy) copy->tactic_ = tactic_, copy->timed_batch_size_ = timed_batch_size_;
    return copy;
  }
  trt::IPluginV3* attachToContext(trt::IPluginResourceContext*) noexcept override { return clone(); }

  const char* getPluginName() const noexcept override { return node_.name.c_str(); }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kPluginNamespace; }
  const trt::PluginFieldCollection* getFieldsToSerialize() noexcept override { return &fields_.collection; }
  int32_t getNbOutputs() const noexcept override { return node_.get_output_count(); }

  int32_t getOutputDataTypes(trt::DataType* outputs, int32_t, const trt::DataType* inputs,
                             int32_t input_count) const noexcept override {
    if (const Error error = node_.check_input_count(input_count)) return report_error(error);
    for (int i = 0; i < node_.get_output_count(); ++i)
      outputs[i] = static_cast<trt::DataType>(node_.infer_data_type(
          input_count + i, [&](int input_index) { return static_cast<DataType>(inputs[input_index]); }));
    return 0;
  }

  int32_t getOutputShapes(const trt::DimsExprs* inputs, int32_t input_count, const trt::DimsExprs*, int32_t,
                          trt::DimsExprs* outputs, int32_t, trt::IExprBuilder& builder) noexcept override {
    if (const Error error = node_.check_input_count(input_count)) return report_error(error);
    return report_error(build_output_shapes(node_, inputs, outputs, builder));
  }

  bool supportsFormatCombination(int32_t index, const trt::DynamicPluginTensorDesc* tensors, int32_t,
                                 int32_t) noexcept override {
    const auto get_input_type = [&](int input_index) { return static_cast<DataType>(tensors[input_index].desc.type); };
    return tensors[index].desc.format == trt::TensorFormat::kLINEAR &&
           get_input_type(index) == node_.infer_data_type(index, get_input_type);
  }

  int32_t configurePlugin(const trt::DynamicPluginTensorDesc* inputs, int32_t, const trt::DynamicPluginTensorDesc*,
                          int32_t) noexcept override {
    timed_batch_size_ = std::clamp<int64_t>(inputs[0].opt.d[0], 1, INT32_MAX / kTacticStride - 1);
    return report_error(node_.check_input_shapes(make_max_inputs(inputs).data()));
  }

  int32_t onShapeChange(const trt::PluginTensorDesc* inputs, int32_t, const trt::PluginTensorDesc*,
                        int32_t) noexcept override {
    return report_error(node_.check_input_shapes(make_inputs(inputs).data()));
  }

  size_t getWorkspaceSize(const trt::DynamicPluginTensorDesc* inputs, int32_t, const trt::DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    const InputArray tensors = make_max_inputs(inputs);
    size_t byte_count = round_up_to_alignment(node_.get_workspace_size(tensors.data()));
    for (int i = 0; i < node_.get_input_count(); ++i)
      if (is_constant_input(i)) byte_count += round_up_to_alignment(tensors[i].get_byte_count());
    return byte_count;
  }

  // The builder times the tactics if it has a GPU. The first is the kernel's heuristic, for a builder without one. A
  // tactic id is timed_batch_size * kTacticStride + tactic; other batch sizes use the heuristic.
  int32_t getNbTactics() noexcept override {
    int sm_count = 0;
    return get_sm_count(&sm_count) == cudaSuccess ? 1 + node_.get_tactic_count() : 0;
  }
  int32_t getValidTactics(int32_t* tactics, int32_t tactic_count) noexcept override {
    std::iota(tactics, tactics + tactic_count, timed_batch_size_ * kTacticStride);
    return 0;
  }
  int32_t setTactic(int32_t tactic) noexcept override {
    tactic_ = tactic;
    return 0;
  }
  const char* getTimingCacheID() noexcept override { return timing_id_.c_str(); }

  int32_t enqueue(const trt::PluginTensorDesc* descriptors, const trt::PluginTensorDesc*, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    InputArray tensors = make_inputs(descriptors);
    for (int i = 0; i < node_.get_input_count(); ++i) tensors[i].data = const_cast<void*>(inputs[i]);
    const int tactic = tensors[0].dims[0] == tactic_ / kTacticStride ? tactic_ % kTacticStride : 0;
    if (const int status = align_constants(tensors, workspace, stream))
      return report_error(node_.add_error_context(format_error("copying a constant gave CUDA error {}", status)));
    return report_error(node_.enqueue_kernels(tensors.data(), outputs, workspace, tactic, stream));
  }

 private:
  static constexpr int kTacticStride = 64;
  using InputArray = std::array<Tensor, kOperandCount>;

  static size_t round_up_to_alignment(size_t byte_count) { return ceil_div(byte_count, kAlignment) * kAlignment; }

  bool is_constant_input(int index) const { return get_operand_schema(node_.operand_order[index]).is_constant; }

  // TensorRT documents no alignment for an engine's constants. One that is misaligned for the kernels' vector loads is
  // copied into the workspace, after the kernels' own workspace.
  cudaError_t align_constants(InputArray& tensors, void* workspace, cudaStream_t stream) const {
    size_t offset = round_up_to_alignment(node_.get_workspace_size(tensors.data()));
    for (int i = 0; i < node_.get_input_count(); ++i) {
      Tensor& tensor = tensors[i];
      if (!is_constant_input(i) || is_aligned(tensor.data)) continue;
      void* copy = static_cast<char*>(workspace) + offset;
      if (const cudaError_t status = copy_device_memory(copy, tensor.data, tensor.get_byte_count(), stream))
        return status;
      tensor.data = copy;
      offset += round_up_to_alignment(tensor.get_byte_count());
    }
    return cudaSuccess;
  }

  static Tensor make_tensor(const trt::Dims& dims, trt::DataType type) {
    Tensor tensor = {};
    tensor.rank = dims.nbDims, tensor.type = static_cast<DataType>(type);
    std::copy(dims.d, dims.d + dims.nbDims, tensor.dims);
    return tensor;
  }

  InputArray make_inputs(const trt::PluginTensorDesc* inputs) const {
    InputArray tensors;
    for (int i = 0; i < node_.get_input_count(); ++i) tensors[i] = make_tensor(inputs[i].dims, inputs[i].type);
    return tensors;
  }

  InputArray make_max_inputs(const trt::DynamicPluginTensorDesc* inputs) const {
    InputArray tensors;
    for (int i = 0; i < node_.get_input_count(); ++i) tensors[i] = make_tensor(inputs[i].max, inputs[i].desc.type);
    return tensors;
  }

  Node node_;
  FieldCollection fields_{node_, true};
  std::string timing_id_ = node_.format_signature();
  int32_t tactic_ = 0, timed_batch_size_ = 1;
};

class PluginCreator final : public trt::IPluginCreatorV3One {
 public:
  explicit PluginCreator(const FusedOp& fused_op) : prototype_(fused_op) {}

  const char* getPluginName() const noexcept override { return prototype_.name.c_str(); }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kPluginNamespace; }
  const trt::PluginFieldCollection* getFieldNames() noexcept override { return &fields_.collection; }

  // The ONNX attributes and the serialized fields are identical, so the build and runtime phases share this code.
  trt::IPluginV3* createPlugin(const char*, const trt::PluginFieldCollection* collection,
                               trt::TensorRTPhase) noexcept override {
    std::vector<Attribute> attributes;
    for (int i = 0; i < collection->nbFields; ++i) {
      const trt::PluginField& field = collection->fields[i];
      attributes.push_back({field.name, field.data, static_cast<AttributeType>(field.type), field.length});
    }
    Node node = prototype_;
    if (report_error(node.set_attributes(attributes.data(), attributes.size()))) return nullptr;
    return new (std::nothrow) Plugin(node);
  }

 private:
  Node prototype_;
  FieldCollection fields_{prototype_, false};
};

}  // namespace camoquant
