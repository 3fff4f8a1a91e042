// Registers the creators in TensorRT's global registry when a program opens this library with dlopen, as Polygraphy's
// --plugins, ONNX Runtime's trt_extra_plugin_lib_paths and Triton's plugins= do. Without that, TensorRT's parser
// would silently take the function bodies.
#include "registration.h"

#include <execinfo.h>

#include <algorithm>
#include <cstdio>

#include "pin_library.h"

namespace camoquant {
namespace {

constexpr const char* kRuntimeNames[] = {"libnvinfer.so.11", "libnvinfer.so.10", "libtensorrt_rtx.so.1",
                                         "libnvinfer_lean.so.11", "libnvinfer_lean.so.10"};

template <class Function>
Function* find_function(void* library, const char* name) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

// Whether the shared object that contains `address` defines TensorRT's registry, and does not merely link to it.
bool is_in_tensorrt(void* address) {
  Dl_info address_info, symbol_info;
  void* library = dladdr(address, &address_info) ? dlopen(address_info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (!library) return false;
  void* symbol = dlsym(library, "getPluginRegistry");
  dlclose(library);
  return symbol && dladdr(symbol, &symbol_info) && symbol_info.dli_fbase == address_info.dli_fbase;
}

// IPluginRegistry::loadLibrary, which also loads an engine's embedded library, registers the creators itself and
// rejects any that are registered already.
bool is_opened_by_tensorrt() {
  void* frames[32];
  return std::any_of(frames, frames + backtrace(frames, std::size(frames)), is_in_tensorrt);
}

// The vtable index of IPluginRegistry::registerCreator(IPluginCreatorInterface&, const char*), or -1 if unknown.
// TensorRT 11 removed four methods before it. TensorRT-RTX has major version 1.
int get_register_creator_index(int major, int minor) {
  if (major == 10) return 12;
  return major == 11 || (major == 1 && minor == 7) ? 8 : -1;
}

// Returns false if `runtime` has a version whose vtable is unknown.
bool register_creators(void* runtime) {
  const int major = find_function<int32_t()>(runtime, "getInferLibMajorVersion")();
  const int minor = find_function<int32_t()>(runtime, "getInferLibMinorVersion")();
  const int index = get_register_creator_index(major, minor);
  if (index < 0) return false;
  using RegisterCreator = bool(void* registry, nvinfer1::IPluginCreatorInterface&, const char*);
  void* registry = find_function<void*()>(runtime, "getPluginRegistry")();
  RegisterCreator* const* vtable = *static_cast<RegisterCreator* const* const*>(registry);
  pin_library();
  for (nvinfer1::IPluginCreatorInterface* creator : list_creators())
    vtable[index](registry, *creator, kPluginNamespace);
  return true;
}

bool register_with_loaded_runtimes() {
  bool is_registered = false;
  for (const char* name : kRuntimeNames)
    if (void* runtime = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) is_registered |= register_creators(runtime);
  return is_registered;
}

void report_no_runtime() {
  std::fputs(
      "camoquant: no plugin is registered, because no known version of TensorRT is loaded. "
      "Load TensorRT before this library, or call the plugin registry's loadLibrary.\n",
      stderr);
}

// Polygraphy opens plugin libraries before it imports TensorRT, and only Python can locate the wheels' libraries.
int import_tensorrt_and_register(void*) {
  for (const char* module : {"tensorrt", "tensorrt_rtx"})
    if (!find_function<void*(const char*)>(RTLD_DEFAULT, "PyImport_ImportModule")(module))
      find_function<void()>(RTLD_DEFAULT, "PyErr_Clear")();
  if (!register_with_loaded_runtimes()) report_no_runtime();
  return 0;
}

// Returns false outside a Python process. The call runs as soon as dlopen returns, so not under the loader's lock.
bool schedule_python_import() {
  const auto is_initialized = find_function<int()>(RTLD_DEFAULT, "Py_IsInitialized");
  if (!is_initialized || !is_initialized()) return false;
  pin_library();
  return !find_function<int(int (*)(void*), void*)>(RTLD_DEFAULT, "Py_AddPendingCall")(import_tensorrt_and_register,
                                                                                       nullptr);
}

__attribute__((constructor)) void register_creators_on_open() {
  if (!is_opened_by_tensorrt() && !register_with_loaded_runtimes() && !schedule_python_import()) report_no_runtime();
}

}  // namespace
}  // namespace camoquant
