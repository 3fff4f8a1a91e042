cmake_minimum_required(VERSION 3.22)
project(camoquant_cpu LANGUAGES CXX)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-mavxvnni supports_avx_vnni)
if(NOT supports_avx_vnni)
  message(FATAL_ERROR "The compiler does not support AVX-VNNI. Set CXX to g++ 11 or later.")
endif()

set(CMAKE_CXX_FLAGS_RELEASE -O2)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(. ../common ../nodes ../onnxruntime)
add_compile_options(-fno-strict-aliasing -fno-math-errno -ffp-contract=fast)

add_library(camoquant_cpu SHARED
  enqueue.cpp instruction_sets.cpp layer.cpp memory.cpp onnxruntime_kernel.cpp weight_panels.cpp
  ../onnxruntime/operators.cpp ../nodes/c_interface.cpp ../nodes/node.cpp ../nodes/generated/op_tables.cpp)
target_link_libraries(camoquant_cpu PRIVATE ${CMAKE_DL_LIBS})

function(add_instruction_set name)
  add_library(${name} OBJECT kernels/run.cpp)
  target_compile_definitions(${name} PRIVATE CAMOQUANT_INSTRUCTION_SET=${name})
  target_compile_options(${name} PRIVATE -mavx2 -mfma -mf16c -mprfchw ${ARGN})
  target_link_libraries(camoquant_cpu PRIVATE ${name})
endfunction()

# The linker keeps the first definition of an inline function, so the baseline instruction set must come first.
add_instruction_set(avx2 -mtune=haswell)
add_instruction_set(avx_vnni -mtune=haswell -mavxvnni)
add_instruction_set(avx512 -mtune=skylake-avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
add_instruction_set(avx512_vnni -mtune=icelake-server -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
