// The primitives of simd.h, quad.h and pair.h for AVX-512, with VNNI or without.
#pragma once

#include <immintrin.h>

namespace TAILRACE_SET {
constexpr int kLanes = 16;
}

#include "vectors.h"

namespace TAILRACE_SET {

constexpr int kFloatRows = 12, kInt8Rows = 6, kQuantizedRows = 6;

ALWAYS_INLINE f32v fma(f32v a, f32v b, f32v c) { return _mm512_fmadd_ps(a, b, c); }
// The masked forms with every lane set are the plain instructions; GCC 12 warns about the others.
ALWAYS_INLINE f32v max(f32v a, f32v b) { return _mm512_maskz_max_ps(0xffff, a, b); }
ALWAYS_INLINE f32v min(f32v a, f32v b) { return _mm512_maskz_min_ps(0xffff, a, b); }
ALWAYS_INLINE f32v sqrt(f32v a) { return _mm512_maskz_sqrt_ps(0xffff, a); }
ALWAYS_INLINE uint32_t lanes_at_least(f32v a, f32v b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}
ALWAYS_INLINE f32v widen(const f16* from) {
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
}
ALWAYS_INLINE halves narrow(f32v v) {
  return (halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
}

ALWAYS_INLINE uint16_t first_lanes(int count) { return (1 << std::max(count, 0)) - 1; }
ALWAYS_INLINE f32v load_first(const float* from, int count, f32v rest) {
  return _mm512_mask_loadu_ps(rest, first_lanes(count), from);
}
ALWAYS_INLINE void store_first(float* to, f32v v, int count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), v);
}

ALWAYS_INLINE i32v extend(const uint8_t* from) {
  return (i32v)_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(from));
}
ALWAYS_INLINE i32v extend(const uint16_t* from) {
  return (i32v)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from));
}
ALWAYS_INLINE void store_low_bytes(void* to, i32v v) {
  store(to, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)v));
}

ALWAYS_INLINE u8v look_up(u8v table, u8v indices) {
  return (u8v)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

using Multiplier = int16_t;
using PairSum = i32v;
using Pairs = i32v;
ALWAYS_INLINE Pairs load_pairs(const int8_t* from) {
  return (i32v)_mm512_cvtepi8_epi16(load<__m256i>(from));
}

#if defined(TAILRACE_AVX512)

constexpr bool kWideSums = true;
ALWAYS_INLINE i32v quad_dot(i32v sum, i32v weights, i32v x) {
  return (i32v)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)x);
}

ALWAYS_INLINE PairSum pair_dot(PairSum sum, Pairs codes, const Multiplier* x) {
  return (i32v)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)codes, (__m512i)splat(load<int32_t>(x)));
}

#else

constexpr bool kWideSums = false;
using QuadScale = i32v;
ALWAYS_INLINE i32v quad_dot(i32v sum, i32v weights, i32v x) {
  sum = (i32v)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)weights, (__m512i)x));
  // Without this barrier, the compiler regroups the sums into a tree and spills every product.
  asm("" : "+v"(sum));
  return sum;
}
ALWAYS_INLINE QuadScale quad_scale(i32v scale) {
  return (i32v)look_up((u8v)scale, (u8v)((lane_indices() & 3) * 0x04040404 + 0x01000100));
}
ALWAYS_INLINE QuadScale quad_scale(const uint16_t* from) { return quad_scale(extend(from)); }
ALWAYS_INLINE f32v quad_total(i32v sum, QuadScale scale) {
  return to_float((i32v)_mm512_madd_epi16((__m512i)sum, (__m512i)scale));
}
ALWAYS_INLINE f32v quad_sum(i32v sum) { return quad_total(sum, splat(0x10001)); }

ALWAYS_INLINE PairSum pair_dot(PairSum sum, Pairs codes, const Multiplier* x) {
  return sum + (i32v)_mm512_madd_epi16((__m512i)codes, (__m512i)splat(load<int32_t>(x)));
}

#endif

}  // namespace TAILRACE_SET
