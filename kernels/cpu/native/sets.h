// Which kernel sets this processor and its operating system can run.
#pragma once

#include <vector>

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
  return {{"avx512", avx512bw && __builtin_cpu_supports("avx512vnni")},
          {"avx512bw", avx512bw},
          {"avx2", avx2},
          {"portable", true}};
#else
  return {{"portable", true}};
#endif
}

}  // namespace TAILRACE_SET
