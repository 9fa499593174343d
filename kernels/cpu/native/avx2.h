// The primitives of simd.h, quad.h and pair.h for AVX2, with AVX-VNNI or without.
#pragma once

#include <immintrin.h>

namespace TAILRACE_SET {
constexpr int kLanes = 8;
}

#include "vectors.h"

namespace TAILRACE_SET {

constexpr int kFloatRows = 6, kInt8Rows = 4, kQuantizedRows = 4;

ALWAYS_INLINE f32v fma(f32v a, f32v b, f32v c) { return _mm256_fmadd_ps(a, b, c); }
ALWAYS_INLINE f32v max(f32v a, f32v b) { return _mm256_max_ps(a, b); }
ALWAYS_INLINE f32v min(f32v a, f32v b) { return _mm256_min_ps(a, b); }
ALWAYS_INLINE f32v sqrt(f32v a) { return _mm256_sqrt_ps(a); }
ALWAYS_INLINE uint32_t lanes_at_least(f32v a, f32v b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
}
ALWAYS_INLINE f32v widen(const f16* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
ALWAYS_INLINE halves narrow(f32v v) {
  return (halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

ALWAYS_INLINE f32v load_first(const float* from, int count, f32v rest) {
  const i32v mask = lane_indices() < count;
  return _mm256_blendv_ps(rest, _mm256_maskload_ps(from, (__m256i)mask), (__m256)mask);
}
ALWAYS_INLINE void store_first(float* to, f32v v, int count) {
  _mm256_maskstore_ps(to, (__m256i)(lane_indices() < count), v);
}

ALWAYS_INLINE i32v extend(const uint8_t* from) {
  return (i32v)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}
ALWAYS_INLINE i32v extend(const uint16_t* from) {
  return (i32v)_mm256_cvtepu16_epi32(load<__m128i>(from));
}
ALWAYS_INLINE void store_low_bytes(void* to, i32v v) {
  const __m256i quads = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  store(to,
        _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256(quads, 1))[0]);
}

ALWAYS_INLINE u8v look_up(u8v table, u8v indices) {
  return (u8v)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

using Multiplier = int16_t;
using PairSum = i32v;
using Pairs = i32v;
ALWAYS_INLINE Pairs load_pairs(const int8_t* from) {
  return (i32v)_mm256_cvtepi8_epi16(load<__m128i>(from));
}

#if defined(TAILRACE_AVXVNNI)

constexpr bool kWideSums = true;
ALWAYS_INLINE i32v quad_dot(i32v sum, i32v weights, i32v x) {
  return (i32v)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)x);
}

ALWAYS_INLINE PairSum pair_dot(PairSum sum, Pairs codes, const Multiplier* x) {
  const i32v both = splat(load<int32_t>(x));
  return (i32v)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)codes, (__m256i)both);
}

#else

constexpr bool kWideSums = false;
using QuadScale = i32v;
ALWAYS_INLINE i32v quad_dot(i32v sum, i32v weights, i32v x) {
  sum = (i32v)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, (__m256i)x));
  // Without this barrier, the compiler regroups the sums into a tree and spills every product.
  asm("" : "+x"(sum));
  return sum;
}
ALWAYS_INLINE QuadScale quad_scale(const uint16_t* from) {
  const u32v both_halves = (u32v)lane_indices() * 0x02020202 + 0x01000100;
  return (i32v)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)),
                                   (__m256i)both_halves);
}
ALWAYS_INLINE QuadScale quad_scale(i32v scale) {
  return (i32v)look_up((u8v)scale, (u8v)((lane_indices() & 3) * 0x04040404 + 0x01000100));
}
ALWAYS_INLINE f32v quad_total(i32v sum, QuadScale scale) {
  return to_float((i32v)_mm256_madd_epi16((__m256i)sum, (__m256i)scale));
}
ALWAYS_INLINE f32v quad_sum(i32v sum) { return quad_total(sum, splat(0x10001)); }

ALWAYS_INLINE PairSum pair_dot(PairSum sum, Pairs codes, const Multiplier* x) {
  return sum + (i32v)_mm256_madd_epi16((__m256i)codes, (__m256i)splat(load<int32_t>(x)));
}

#endif

}  // namespace TAILRACE_SET
