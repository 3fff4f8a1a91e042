// Compiles only if plugins/onnxruntime/api.h agrees with ONNX Runtime's own header.
// CHECK_ENTRIES is a CHECK_ENTRY for each function that api.h declares.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "api.h"

using namespace camoquant::ort;

// Maps an ONNX Runtime type to its counterpart in api.h. Constness does not affect the ABI, so it is dropped.
template <class T>
struct Canonical {
  using type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <class T>
using canonical_t = typename Canonical<std::remove_const_t<T>>::type;
template <class T>
struct Canonical<T*> {
  using type = canonical_t<T>*;
};
template <class Result, class... Parameters>
struct Canonical<Result(Parameters...)> {
  using type = canonical_t<Result>(canonical_t<Parameters>...);
};
template <class Result, class... Parameters>
struct Canonical<Result(Parameters...) noexcept> : Canonical<Result(Parameters...)> {};

#define MAP_TYPE(original, counterpart) \
  template <>                           \
  struct Canonical<original> {          \
    using type = counterpart;           \
  };
MAP_TYPE(OrtAllocator, Allocator)
MAP_TYPE(OrtApi, Api)
MAP_TYPE(OrtCustomOp, Operator)
MAP_TYPE(OrtCustomOpDomain, Domain)
MAP_TYPE(OrtKernelContext, Context)
MAP_TYPE(OrtKernelInfo, Info)
MAP_TYPE(OrtMemoryInfo, MemoryInfo)
MAP_TYPE(OrtSessionOptions, Options)
MAP_TYPE(OrtStatus, Status)
MAP_TYPE(OrtTensorTypeAndShapeInfo, Shape)
MAP_TYPE(OrtValue, Value)

template <class Expected, class Function>
constexpr bool has_signature(Entry<Function>) {
  return std::is_same_v<canonical_t<Expected>, canonical_t<Function*>>;
}

#define CHECK_ENTRY(name)                                              \
  static_assert(offsetof(OrtApi, name) == name.index * sizeof(void*)); \
  static_assert(has_signature<decltype(OrtApi::name)>(name));
CHECK_ENTRIES

#define CHECK_FIELD(original, counterpart)                                           \
  static_assert(offsetof(OrtCustomOp, original) == offsetof(Operator, counterpart)); \
  static_assert(                                                                     \
      std::is_same_v<canonical_t<decltype(OrtCustomOp::original)>, canonical_t<decltype(Operator::counterpart)>>);
CHECK_FIELD(version, version)
CHECK_FIELD(GetName, get_name)
CHECK_FIELD(GetExecutionProviderType, get_execution_provider)
CHECK_FIELD(GetInputType, get_input_type)
CHECK_FIELD(GetInputTypeCount, get_input_count)
CHECK_FIELD(GetOutputType, get_output_type)
CHECK_FIELD(GetOutputTypeCount, get_output_count)
CHECK_FIELD(KernelDestroy, destroy_kernel)
CHECK_FIELD(GetInputCharacteristic, get_input_characteristic)
CHECK_FIELD(GetOutputCharacteristic, get_output_characteristic)
CHECK_FIELD(GetInputMemoryType, get_input_memory_type)
CHECK_FIELD(CreateKernelV2, create_kernel)
CHECK_FIELD(KernelComputeV2, compute_outputs)

static_assert(offsetof(OrtCustomOp, GetMayInplace) == sizeof(Operator));  // The first field of version 18.
static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ApiBase, get_api));
static_assert(kFailure == ORT_FAIL && INPUT_OUTPUT_REQUIRED == 0 && OrtMemTypeDefault == 0);
static_assert(+kFloat32 == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT && +kFloat16 == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
static_assert(+kInt8 == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8 && +kInt32 == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32);
