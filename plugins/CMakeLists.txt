cmake_minimum_required(VERSION 3.22)

set(TENSORRT_INCLUDE_DIR "" CACHE PATH "Directory with NvInferRuntime.h; without it the TensorRT plugins are not built")
set(CAMOQUANT_KERNELS_ARCHIVE "" CACHE FILEPATH "A libcamoquant_kernels.a with the same options, to reuse")
option(CAMOQUANT_EMULATOR "Compile the kernels for the CPU emulator instead of a GPU" OFF)

set(CMAKE_CUDA_ARCHITECTURES OFF)
project(camoquant_plugins LANGUAGES CXX CUDA)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(supported_architectures 80 86 87 89 90 100 120)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  list(APPEND supported_architectures 110)
endif()
set(CAMOQUANT_ARCHITECTURES "${supported_architectures}" CACHE STRING "Compute capabilities to compile for")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(common kernels)
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cu)
if(CAMOQUANT_EMULATOR)
  set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
  set(device_sources emulator/device.cpp emulator/scheduler.cpp)
  include_directories(emulator)
  # A misaligned vector access works on a CPU and faults on a GPU, so it must trap here too.
  add_compile_options(-O1 -fno-strict-aliasing -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error)
else()
  # Two PTX compilations serve all targets: compute_80, and compute_90 for programmatic dependent launch.
  set(nvcc_flags --expt-relaxed-constexpr -Xfatbin=-compress-all)
  foreach(architecture IN LISTS CAMOQUANT_ARCHITECTURES)
    if(architecture LESS 90)
      list(APPEND nvcc_flags --generate-code=arch=compute_80,code=sm_${architecture})
    else()
      list(APPEND nvcc_flags --generate-code=arch=compute_90,code=sm_${architecture})
    endif()
  endforeach()
  # At the default register usage level, ptxas spills a few registers in these files.
  set_source_files_properties(kernels/band_gemm.cu kernels/depthwise.cu
    PROPERTIES COMPILE_OPTIONS -Xptxas=--register-usage-level=3)
  set(device_sources kernels/device.cpp)
  set_source_files_properties(${device_sources} PROPERTIES LANGUAGE CUDA)  # So that CMake links the CUDA runtime.
  include_directories(kernels/cuda)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
endif()

# The kernels take most of the compile time, so the libraries with and without the TensorRT plugins share them.
if(CAMOQUANT_KERNELS_ARCHIVE)
  add_library(camoquant_kernels STATIC IMPORTED)
  set_target_properties(camoquant_kernels PROPERTIES IMPORTED_LOCATION "${CAMOQUANT_KERNELS_ARCHIVE}")
else()
  add_library(camoquant_kernels STATIC ${kernel_sources})
endif()

add_library(camoquant_plugins SHARED
  ${device_sources} kernels/enqueue.cpp kernels/tactics.cpp nodes/c_interface.cpp nodes/node.cpp
  nodes/generated/op_tables.cpp onnxruntime/cuda_kernel.cpp onnxruntime/operators.cpp)
target_include_directories(camoquant_plugins PRIVATE nodes)
target_link_libraries(camoquant_plugins PRIVATE camoquant_kernels ${CMAKE_DL_LIBS})
# The library is embedded in engines, so it links the CUDA runtime statically and hides its symbols.
target_link_options(camoquant_plugins PRIVATE LINKER:--exclude-libs,ALL)

if(TENSORRT_INCLUDE_DIR)
  target_sources(camoquant_plugins PRIVATE tensorrt/library.cpp)
  target_include_directories(camoquant_plugins SYSTEM PRIVATE ${TENSORRT_INCLUDE_DIR})
  if(CAMOQUANT_EMULATOR)
    target_sources(camoquant_plugins PRIVATE emulator/plugin_harness.cpp)
  else()
    target_sources(camoquant_plugins PRIVATE tensorrt/registration.cpp)
  endif()
endif()
