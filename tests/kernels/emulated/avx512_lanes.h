// The AVX-512 instructions that the kernels use.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <initializer_list>

typedef float __m512 __attribute__((vector_size(64)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m128i __attribute__((vector_size(16)));
typedef short __m512bh __attribute__((vector_size(64)));
typedef uint8_t emulated_bytes __attribute__((vector_size(16)));
typedef int32_t emulated_i32 __attribute__((vector_size(64)));
typedef int8_t emulated_i8 __attribute__((vector_size(64)));
typedef uint8_t emulated_u8 __attribute__((vector_size(64)));
typedef int8_t emulated_half_i8 __attribute__((vector_size(32)));
typedef int16_t emulated_i16 __attribute__((vector_size(64)));
typedef uint16_t emulated_words __attribute__((vector_size(64)));
typedef uint16_t emulated_u16 __attribute__((vector_size(32)));
typedef _Float16 emulated_f16 __attribute__((vector_size(32)));

constexpr int _CMP_GE_OQ = 0x1d, _MM_FROUND_TO_NEAREST_INT = 0;

#define EMULATE(signature, Result, Lanes, lane)                       \
  __attribute__((noinline)) inline Result signature {                 \
    Lanes out = {};                                                   \
    for (int i = 0; i < 16; ++i) out[i] = mask >> i & 1 ? (lane) : 0; \
    return (Result)out;                                               \
  }

EMULATE(_mm512_maskz_max_ps(uint16_t mask, __m512 a, __m512 b), __m512, __m512,
        a[i] > b[i] ? a[i] : b[i])
EMULATE(_mm512_maskz_min_ps(uint16_t mask, __m512 a, __m512 b), __m512, __m512,
        a[i] < b[i] ? a[i] : b[i])
EMULATE(_mm512_maskz_sqrt_ps(uint16_t mask, __m512 a), __m512, __m512, std::sqrt(a[i]))
EMULATE(_mm512_maskz_cvtph_ps(uint16_t mask, __m256i a), __m512, __m512,
        static_cast<float>(((emulated_f16)a)[i]))
EMULATE(_mm512_maskz_cvtps_ph(uint16_t mask, __m512 a, int), __m256i, emulated_f16,
        static_cast<_Float16>(a[i]))
EMULATE(_mm512_maskz_cvtepu16_epi32(uint16_t mask, __m256i a), __m512i, emulated_i32,
        ((emulated_u16)a)[i])
EMULATE(_mm512_maskz_cvtepu8_epi32(uint16_t mask, __m128i a), __m512i, emulated_i32,
        ((emulated_bytes)a)[i])
EMULATE(_mm512_maskz_cvtepi32_epi8(uint16_t mask, __m512i a), __m128i, emulated_bytes,
        static_cast<uint8_t>(((emulated_i32)a)[i]))

__attribute__((noinline)) inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

__attribute__((noinline)) inline __m512 _mm512_mask_loadu_ps(__m512 rest, uint16_t mask,
                                                             const float* from) {
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) rest[i] = from[i];
  return rest;
}

__attribute__((noinline)) inline void _mm512_mask_storeu_ps(float* to, uint16_t mask, __m512 a) {
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) to[i] = a[i];
}

inline uint16_t _mm512_cmp_ps_mask(__m512 a, __m512 b, int predicate) {
  if (predicate != _CMP_GE_OQ) __builtin_trap();
  uint16_t mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (a[i] >= b[i]) << i;
  return mask;
}

__attribute__((noinline)) inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  emulated_i32 out = (emulated_i32)sum;
  for (int i = 0; i < 64; ++i) out[i / 4] += ((emulated_u8)a)[i] * ((emulated_i8)b)[i];
  return (__m512i)out;
}

__attribute__((noinline)) inline __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
  emulated_i32 out = (emulated_i32)sum;
  for (int i = 0; i < 32; ++i) out[i / 2] += ((emulated_i16)a)[i] * ((emulated_i16)b)[i];
  return (__m512i)out;
}

__attribute__((noinline)) inline __m512i _mm512_cvtepi8_epi16(__m256i a) {
  return (__m512i) __builtin_convertvector((emulated_half_i8)a, emulated_i16);
}

__attribute__((noinline)) inline __m512i _mm512_shuffle_epi8(__m512i table, __m512i indices) {
  emulated_u8 out = (emulated_u8)indices;
  for (int i = 0; i < 64; ++i)
    out[i] = out[i] & 0x80 ? 0 : ((emulated_u8)table)[i / 16 * 16 + out[i] % 16];
  return (__m512i)out;
}

__attribute__((noinline)) inline __m512i _mm512_mulhi_epu16(__m512i a, __m512i b) {
  emulated_words out = {};
  for (int i = 0; i < 32; ++i)
    out[i] = uint32_t{((emulated_words)a)[i]} * ((emulated_words)b)[i] >> 16;
  return (__m512i)out;
}

__attribute__((noinline)) inline __m512i _mm512_permutex2var_epi16(__m512i low, __m512i indices,
                                                                   __m512i high) {
  emulated_words out = (emulated_words)indices;
  for (int i = 0; i < 32; ++i) out[i] = ((emulated_words)(out[i] & 32 ? high : low))[out[i] % 32];
  return (__m512i)out;
}

inline __m512i _mm512_permutexvar_epi16(__m512i indices, __m512i table) {
  return _mm512_permutex2var_epi16(table, indices, table);
}

// The bfloat16 instructions take subnormals for zeros, both coming in and going out.
inline float emulated_flush(float x) { return std::abs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }

inline float emulated_bf16_fma(uint16_t a, uint16_t b, float sum) {
  const auto wide = [](uint32_t x) { return emulated_flush(std::bit_cast<float>(x << 16)); };
  return emulated_flush(std::fma(wide(a), wide(b), emulated_flush(sum)));
}

__attribute__((noinline)) inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int i = 0; i < 16; ++i)
    for (int j : {2 * i + 1, 2 * i}) sum[i] = emulated_bf16_fma(a[j], b[j], sum[i]);
  return sum;
}
