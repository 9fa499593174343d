cmake_minimum_required(VERSION 3.18...3.31)
project(tailrace_cpu LANGUAGES CXX)

option(TAILRACE_EVERY_SET "Build every kernel set, even in an editable install" OFF)
option(TAILRACE_EMULATED "The tests emulate the instructions beyond AVX2" OFF)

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
  # RHEL 9 pairs a GCC that emits AVX-VNNI and AMX with binutils 2.35, which predates them.
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[
    asm("{vex} vpdpbusd %ymm0, %ymm0, %ymm0");
    asm("tilerelease");
    int main() {}]] TAILRACE_NEW_ASSEMBLER)
  if(NOT TAILRACE_NEW_ASSEMBLER)
    message(WARNING "avxvnni, avx512bf16 and amx are left out: they need binutils 2.36 or later")
    add_compile_definitions(TAILRACE_OLD_ASSEMBLER)
  endif()

  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  if(NOT TAILRACE_EMULATED)
    set(avxvnni -mavxvnni)
    set(avx512bw -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    set(avx512 ${avx512bw} -mavx512vnni)
    if(TAILRACE_NEW_ASSEMBLER)
      # Only intrinsics produce these instructions, in the tiles of `avx512bf16` and `amx`.
      list(APPEND avx512 -mavx512bf16 -mamx-tile -mamx-int8 -mamx-bf16)
    endif()
  endif()

  # An editable install serves the host that builds it. With AVX-512, that host needs no `avxvnni`.
  set(host "avx_vnni avx512bw avx512_vnni")
  if(SKBUILD_STATE STREQUAL "editable" AND NOT TAILRACE_EVERY_SET AND EXISTS /proc/cpuinfo)
    file(STRINGS /proc/cpuinfo host REGEX "^flags" LIMIT_COUNT 1)
    if(host MATCHES "avx512bw")
      string(REPLACE "avx_vnni" "" host "${host}")
    endif()
  endif()

  add_kernel_set(avx2 ${avx2})
  if(host MATCHES "avx_vnni" AND TAILRACE_NEW_ASSEMBLER)
    add_kernel_set(avxvnni ${avx2} ${avxvnni} -DTAILRACE_AVX2)
  endif()
  if(host MATCHES "avx512bw")
    add_kernel_set(avx512bw ${avx2} ${avx512bw})
  endif()
  if(host MATCHES "avx512_vnni")
    add_kernel_set(avx512 ${avx2} ${avx512})
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  # GCC's scheduling before register allocation spills the tiles' sums. Its forwarding of
  # expressions adds copies to the dot products' tile, but removes some from the patches'.
  set(gcc "$<CXX_COMPILER_ID:GNU>")
  set(neon "$<${gcc}:-fno-schedule-insns>")
  add_kernel_set(dotprod -march=armv8.2-a+dotprod -mtune=neoverse-n1 ${neon}
    $<${gcc}:-fno-tree-ter>)
  add_kernel_set(i8mm -march=armv8.2-a+dotprod+i8mm -mtune=neoverse-v1 ${neon})
endif()
