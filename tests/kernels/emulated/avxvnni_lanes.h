// The two AVX-VNNI instructions that the kernels use.
#pragma once

#include <cstdint>

// Adds to each 32-bit lane the products of the narrower lanes within it.
template <class A, class B>
__attribute__((noinline)) __m256i emulated_dot(__m256i sum, __m256i a, __m256i b) {
  typedef A As __attribute__((vector_size(32)));
  typedef B Bs __attribute__((vector_size(32)));
  typedef uint32_t Sums __attribute__((vector_size(32)));
  Sums out = (Sums)sum;
  for (unsigned i = 0; i < 32 / sizeof(A); ++i) out[i * sizeof(A) / 4] += ((As)a)[i] * ((Bs)b)[i];
  return (__m256i)out;
}

#define _mm256_dpbusd_avx_epi32 emulated_dot<uint8_t, int8_t>
#define _mm256_dpwssd_avx_epi32 emulated_dot<int16_t, int16_t>
