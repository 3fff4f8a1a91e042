// The subset of ONNX Runtime's C API that the operators use. No wheel contains its header, and the API is append-only,
// so these declarations let the libraries build offline. tests/integration/plugins/check_onnxruntime_api.cpp checks
// them against ONNX Runtime's header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace camoquant::ort {

constexpr uint32_t kOperatorVersion = 17;  // The version of the OrtCustomOp layout below.
constexpr int kFailure = 1;                // An OrtErrorCode.

enum Type : int { kFloat32 = 1, kInt8 = 3, kInt32 = 6, kFloat16 = 10 };

struct Status {};  // Only a pointer to a complete type can be thrown.
struct Options;
struct Domain;
struct Info;
struct Context;
struct Value;
struct Shape;
struct MemoryInfo;
struct Allocator;
struct Operator;

// The signature and index of one function in the OrtApi table.
template <class Function>
struct Entry {
  int index;
};

struct Api {
  template <class Function>
  Function* operator[](Entry<Function> entry) const {
    return reinterpret_cast<Function* const*>(this)[entry.index];
  }
};

constexpr Entry<Status*(int code, const char* message)> CreateStatus = {0};
constexpr Entry<Status*(const char* name, Domain**)> CreateCustomOpDomain = {26};
constexpr Entry<Status*(Domain*, const Operator*)> CustomOpDomain_Add = {27};
constexpr Entry<Status*(Options*, Domain*)> AddCustomOpDomain = {28};
constexpr Entry<Status*(Value*, void**)> GetTensorMutableData = {51};
constexpr Entry<Status*(const Shape*, size_t*)> GetDimensionsCount = {61};
constexpr Entry<Status*(const Shape*, int64_t*, size_t)> GetDimensions = {62};
constexpr Entry<Status*(const Value*, Shape**)> GetTensorTypeAndShape = {65};
constexpr Entry<Status*(Allocator*, void*)> AllocatorFree = {76};
constexpr Entry<Status*(const Info*, const char* name, float*)> KernelInfoGetAttribute_float = {85};
constexpr Entry<Status*(const Info*, const char* name, int64_t*)> KernelInfoGetAttribute_int64 = {86};
constexpr Entry<Status*(const Context*, size_t, Value**)> KernelContext_GetInput = {90};
constexpr Entry<Status*(Context*, size_t, const int64_t* dims, size_t rank, Value**)> KernelContext_GetOutput = {91};
constexpr Entry<void(Status*)> ReleaseStatus = {93};
constexpr Entry<void(Shape*)> ReleaseTensorTypeAndShapeInfo = {99};
constexpr Entry<void(Allocator*)> ReleaseAllocator = {132};
constexpr Entry<Status*(const Info*, const char* name, float*, size_t*)> KernelInfoGetAttributeArray_float = {162};
constexpr Entry<Status*(const Info*, const char* name, int64_t*, size_t*)> KernelInfoGetAttributeArray_int64 = {163};
constexpr Entry<Status*(const Context*, void**)> KernelContext_GetGPUComputeStream = {193};
constexpr Entry<Status*(const Value*, const MemoryInfo**)> GetTensorMemoryInfo = {194};
constexpr Entry<Status*(const Info*, size_t, int* is_constant, Value**)> KernelInfoGetConstantInput_tensor = {249};
constexpr Entry<Status*(const Context*, const MemoryInfo*, Allocator**)> KernelContext_GetAllocator = {253};
constexpr Entry<Status*(const Context*, void (*)(void*, size_t), size_t task_count, size_t batch_count, void*)>
    KernelContext_ParallelFor = {274};
// From API version 18.
constexpr Entry<Status*(const Context*, const MemoryInfo*, size_t, void**)> KernelContext_GetScratchBuffer = {277};

struct ApiBase {
  const Api* (*get_api)(uint32_t version);
};

// OrtCustomOp. Fields that stay null have defaults, or apply only to variadic operators.
struct Operator {
  uint32_t version;
  void* legacy_create;
  const char* (*get_name)(const Operator*);
  const char* (*get_execution_provider)(const Operator*);
  Type (*get_input_type)(const Operator*, size_t);
  size_t (*get_input_count)(const Operator*);
  Type (*get_output_type)(const Operator*, size_t);
  size_t (*get_output_count)(const Operator*);
  void* legacy_compute;
  void (*destroy_kernel)(void* kernel);
  int (*get_input_characteristic)(const Operator*, size_t);
  int (*get_output_characteristic)(const Operator*, size_t);
  int (*get_input_memory_type)(const Operator*, size_t);
  void* variadic_callbacks[4];
  Status* (*create_kernel)(const Operator*, const Api*, const Info*, void** kernel);
  Status* (*compute_outputs)(void* kernel, Context*);
  void* infer_shapes;
  void* version_callbacks[2];
};

}  // namespace camoquant::ort
