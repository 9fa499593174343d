// The int8 product's primitives for each kernel set. They work on quads, four bytes to a lane.
//
// A sum starts at `quad_bias`, which cancels the `zero` that is added to make the weights unsigned;
// `quad_dot` adds a quad of weights times a quad of activations; `quad_total` multiplies by the
// weights' scale, and `quad_sum` does not. Without VNNI a lane holds two 16-bit sums, one for bytes
// 0-1 and one for bytes 2-3, and quantize.h keeps both in range. With it, sums are `kWideSums`.
#pragma once

#include "simd.h"

namespace TAILRACE_SET {

#if defined(TAILRACE_AVX512)

constexpr bool kWideSums = true;
using QuadScale = f32v;
ALWAYS_INLINE i32v quad_bias(i32v low_sum, i32v high_sum, int zero = 128) {
  return (low_sum + high_sum) * -zero;
}
ALWAYS_INLINE i32v quad_dot(i32v sum, i32v weights, i32v x) {
  return (i32v)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)x);
}
ALWAYS_INLINE QuadScale quad_scale(const uint16_t* from) {
  return to_float((i32v)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from)));
}
ALWAYS_INLINE f32v quad_total(i32v sum, QuadScale scale) { return to_float(sum) * scale; }
ALWAYS_INLINE f32v quad_sum(i32v sum) { return to_float(sum); }

#else

constexpr bool kWideSums = false;
using QuadScale = i32v;
ALWAYS_INLINE i32v quad_bias(i32v low_sum, i32v high_sum, int zero = 128) {
  return (i32v)(((u32v)(low_sum * -zero) & 0xffff) | (u32v)(high_sum * -zero) << 16);
}

#if defined(TAILRACE_AVX512BW)

ALWAYS_INLINE i32v quad_dot(i32v sum, i32v weights, i32v x) {
  sum = (i32v)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)weights, (__m512i)x));
  // Without this barrier, the compiler regroups the sums into a tree and spills every product.
  asm("" : "+v"(sum));
  return sum;
}
ALWAYS_INLINE QuadScale quad_scale(const uint16_t* from) {
  const i32v scale = (i32v)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from));
  return scale | scale << 16;
}
ALWAYS_INLINE f32v quad_total(i32v sum, QuadScale scale) {
  return to_float((i32v)_mm512_madd_epi16((__m512i)sum, (__m512i)scale));
}
ALWAYS_INLINE f32v quad_sum(i32v sum) { return quad_total(sum, splat(0x10001)); }

#elif defined(TAILRACE_AVX2)

ALWAYS_INLINE i32v quad_dot(i32v sum, i32v weights, i32v x) {
  sum = (i32v)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, (__m256i)x));
  asm("" : "+x"(sum));  // As above.
  return sum;
}
ALWAYS_INLINE QuadScale quad_scale(const uint16_t* from) {
  const u32v both_halves = (u32v)lane_indices() * 0x02020202 + 0x01000100;
  return (i32v)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)),
                                   (__m256i)both_halves);
}
ALWAYS_INLINE f32v quad_total(i32v sum, QuadScale scale) {
  return to_float((i32v)_mm256_madd_epi16((__m256i)sum, (__m256i)scale));
}
ALWAYS_INLINE f32v quad_sum(i32v sum) { return quad_total(sum, splat(0x10001)); }

#else

ALWAYS_INLINE i32v quad_dot(i32v sum, i32v weights, i32v x) {
  const u16v even = (u16v)((i16v)((u16v)x << 8) >> 8), odd = (u16v)((i16v)x >> 8);
  return (i32v)((u16v)sum + ((u16v)weights & 0xff) * even + ((u16v)weights >> 8) * odd);
}
ALWAYS_INLINE QuadScale quad_scale(const uint16_t* from) {
  return __builtin_convertvector(load<halves>(from), i32v);
}
ALWAYS_INLINE f32v quad_sum(i32v sum) {
  return to_float(((i32v)((u32v)sum << 16) >> 16) + (sum >> 16));
}
ALWAYS_INLINE f32v quad_total(i32v sum, QuadScale scale) { return quad_sum(sum) * to_float(scale); }

#endif
#endif

}  // namespace TAILRACE_SET
