// Which kernel sets this processor and its operating system can run.
#pragma once

#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace TAILRACE_SET {

struct KernelSet {
  const char* name;
  bool runs;
};

// This architecture's sets, best first. CMakeLists.txt builds them.
inline std::vector<KernelSet> kernel_sets() {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512bw = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
  const bool avx512 = avx512bw && __builtin_cpu_supports("avx512vnni");
  // Not every compiler's __builtin_cpu_supports knows the newer features.
  unsigned tiles = 0, vectors = 0;
#if !defined(TAILRACE_OLD_ASSEMBLER)  // Such a build lacks the sets that use them.
  unsigned other;
  __get_cpuid_count(7, 0, &other, &other, &other, &tiles);
  __get_cpuid_count(7, 1, &vectors, &other, &other, &other);
#endif
  constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25;  // bfloat16, tiles and int8.
  const bool bf16 = avx512 && (vectors & bit_AVX512BF16);
  // The bfloat16 dot product has twice the throughput of float32's on AMD, and half on Intel.
  const bool amd = __builtin_cpu_is("amd");
  return {{"amx", avx512 && (tiles & kAmx) == kAmx},
          {"avx512bf16", bf16 && amd},
          {"avx512", avx512},
          {"avx512bf16", bf16 && !amd},
          {"avx512bw", avx512bw},
          {"avxvnni", avx2 && (vectors & bit_AVXVNNI)},
          {"avx2", avx2},
          {"portable", true}};
#elif defined(__aarch64__) && defined(__linux__)
  // Compilers may use the rest of Armv8.2 too. Every chip with dot products has it.
  const bool dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  return {{"i8mm", dotprod && (getauxval(AT_HWCAP2) & HWCAP2_I8MM)},
          {"dotprod", dotprod},
          {"portable", true}};
#else
  return {{"portable", true}};
#endif
}

}  // namespace TAILRACE_SET
