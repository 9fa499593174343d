// Measures this machine's peak rates per second with a given number of threads: bytes read from
// memory, and multiply-adds in float32 and in int8. loadtest/machine.py builds it.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512BW__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

typedef float floats __attribute__((vector_size(kBytes)));
typedef int64_t words __attribute__((vector_size(kBytes)));
typedef int16_t shorts __attribute__((vector_size(kBytes)));

#if defined(__aarch64__)
constexpr int kChains = 24;  // Neoverse V cores have four pipes to fill.
#else
constexpr int kChains = 12;
#endif
#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr int kByteProducts = 2 * kBytes;  // In one `dot_bytes`.
#else
constexpr int kByteProducts = kBytes;
#endif
constexpr int kRounds = 1 << 22;
constexpr int64_t kShare = 512 << 20;  // For each thread: far more than any cache holds.

template <class V>
void opaque(V& v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#else
  asm volatile("" : "+w"(v));
#endif
}

// The best of several runs, in units of `amount` a second over all threads.
template <class Work>
double rate(int threads, double amount, const Work& work) {
  double best = 0;
  for (int run = 0; run < 12; ++run) {
    const auto start = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> pool;
      for (int thread = 0; thread < threads; ++thread) pool.emplace_back(work, thread);
    }
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    best = std::max(best, threads * amount / took.count());
  }
  return best;
}

// Some processors fetch more with several streams than with one.
template <int Streams>
double bandwidth(int threads, const char* memory) {
  return rate(threads, kShare, [=](int thread) {
    const char* from = memory + thread * kShare;
    words sum = {};
    for (int64_t at = 0; at < kShare / Streams; at += 64)
      for (int stream = 0; stream < Streams; ++stream) {
        const char* line = from + stream * (kShare / Streams - 4160) + at;
        __builtin_prefetch(line + 2048 / Streams);
        sum += *reinterpret_cast<const words*>(line);
      }
    opaque(sum);
  });
}

template <class V, class Step>
double peak(int threads, int per_step, Step step) {
  return rate(threads, double{kRounds} * kChains * per_step, [=](int) {
    V sums[kChains] = {}, a = {}, b = {};
    for (int round = 0; round < kRounds; ++round)
#pragma GCC unroll 24
      for (V& sum : sums) opaque(a), opaque(b), sum = step(sum, a, b), opaque(sum);
  });
}

words dot_bytes(words sum, words a, words b) {
#if defined(__AVX512VNNI__)
  return (words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVX512BW__)
  return (words)((shorts)sum + (shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b));
#elif defined(__AVXVNNI__)
  return (words)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#elif defined(__AVX2__)
  return (words)((shorts)sum + (shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b));
#elif defined(__ARM_FEATURE_MATMUL_INT8)
  return (words)vmmlaq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
#elif defined(__ARM_FEATURE_DOTPROD)
  return (words)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
#else
  return (words)((shorts)sum + (shorts)a * (shorts)b + (shorts)a * (shorts)sum);
#endif
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  char* memory = static_cast<char*>(std::aligned_alloc(2 << 20, threads * kShare));
  madvise(memory, threads * kShare, MADV_HUGEPAGE);
  std::memset(memory, 1, threads * kShare);
  const double read = std::max({bandwidth<1>(threads, memory), bandwidth<2>(threads, memory),
                                bandwidth<4>(threads, memory), bandwidth<8>(threads, memory)});
  const auto fused = [](floats sum, floats a, floats b) { return sum + a * b; };
  const auto dot = [](words sum, words a, words b) { return dot_bytes(sum, a, b); };
  std::printf("%g %g %g\n", read, peak<floats>(threads, kBytes / 4, fused),
              peak<words>(threads, kByteProducts, dot));
}
