cmake_minimum_required(VERSION 3.20)
project(lockstep_kernels LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "Lockstep's kernels need a C++20 compiler: install g++ 11 or clang++ 14, or later.")
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# These come after the user's CXXFLAGS. Every rounding must be one that the source spells out.
add_compile_options(-O3 -fno-fast-math -ffp-contract=off -fno-math-errno -Wall -Wextra)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_kernels NOMINSIZE NB_SUPPRESS_WARNINGS
  module.cpp dispatch.cpp shared_memory.cpp counter.cpp thread_pool.cpp)
target_link_libraries(_kernels PRIVATE Threads::Threads)

# The same source, compiled once for each instruction set. dispatch.cpp picks one at run time.
function(add_kernels name)
  add_library(${name} OBJECT kernels.cpp)
  target_compile_definitions(${name} PRIVATE KERNELS=${name}_kernels)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_kernels PRIVATE ${name})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_bf16 ${avx512} -mavx512bf16)
endif()

install(TARGETS _kernels LIBRARY DESTINATION lockstep_shard/backends/cpu)
