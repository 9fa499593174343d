cmake_minimum_required(VERSION 3.18...3.31)
project(tailrace_cpu LANGUAGES CXX)

set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(TAILRACE_AVX512_FLAGS "${avx512};-mavx512vnni"
  CACHE STRING "Empty when the tests emulate these instructions")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(sources "${CMAKE_CURRENT_SOURCE_DIR}/native")

# ccache's keys include the paths of sources and headers, and pip builds in a new folder each time.
# Reached through links in the build folder, they have the same relative paths in every build.
find_program(CCACHE ccache)
if(CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  file(CREATE_LINK "${sources}" "${CMAKE_BINARY_DIR}/native" SYMBOLIC)
  file(CREATE_LINK "${NB_DIR}" "${CMAKE_BINARY_DIR}/nanobind" SYMBOLIC)
  set(sources "${CMAKE_BINARY_DIR}/native")
  set(NB_DIR "${CMAKE_BINARY_DIR}/nanobind")
  set(CMAKE_CXX_COMPILER_LAUNCHER
    "${CMAKE_COMMAND}" -E env "CCACHE_BASEDIR=${CMAKE_BINARY_DIR}" "${CCACHE}")
endif()

# One source, built once for each instruction set. The remaining arguments are its compiler flags.
function(add_kernel_set name)
  string(TOUPPER ${name} upper)
  nanobind_add_module(_${name} NOMINSIZE NB_SUPPRESS_WARNINGS "${sources}/module.cpp")
  target_compile_definitions(_${name} PRIVATE
    TAILRACE_${upper} TAILRACE_SET=tailrace_${name} TAILRACE_MODULE=_${name})
  target_compile_options(_${name} PRIVATE
    -O2 -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_link_libraries(_${name} PRIVATE Threads::Threads)
  install(TARGETS _${name} LIBRARY DESTINATION tailrace/kernels/cpu)
endfunction()

add_kernel_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  add_kernel_set(avx2 ${avx2})
  add_kernel_set(avx512bw ${avx2} ${avx512})
  add_kernel_set(avx512 ${avx2} ${TAILRACE_AVX512_FLAGS})
endif()
