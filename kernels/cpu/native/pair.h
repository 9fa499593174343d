// The int8 KV cache's product, for each kernel set. It works on pairs, two codes to a lane.
//
// `pair_dot` adds to each lane its two codes times two multipliers that all lanes share.
// Multipliers are 16-bit integers, so a sum is exact and takes half the multiplications of floats.
// The portable set has no such instruction, and uses floats.
#pragma once

#include "simd.h"

namespace TAILRACE_SET {

constexpr float kLargestMultiplier = 32767;

#if defined(TAILRACE_PORTABLE)

using Multiplier = float;
using PairSum = f32v;
struct Pairs {
  f32v first, second;
};

ALWAYS_INLINE void store_multipliers(Multiplier* to, f32v v) { store(to, v); }
ALWAYS_INLINE Pairs load_pairs(const int8_t* from) {
  const u32v both = __builtin_convertvector(load<halves>(from), u32v);
  return {to_float((i32v)(both << 24) >> 24), to_float((i32v)(both << 16) >> 24)};
}
ALWAYS_INLINE PairSum pair_dot(PairSum sum, Pairs codes, const Multiplier* x) {
  return sum + (codes.first * x[0] + codes.second * x[1]);
}
ALWAYS_INLINE f32v pair_total(PairSum sum) { return sum; }

#else

using Multiplier = int16_t;
using PairSum = i32v;
using Pairs = i32v;

ALWAYS_INLINE void store_multipliers(Multiplier* to, f32v v) {
  store(to, __builtin_convertvector(round_to_int(v), halves));
}
ALWAYS_INLINE f32v pair_total(PairSum sum) { return to_float(sum); }

#if defined(TAILRACE_AVX2)
ALWAYS_INLINE Pairs load_pairs(const int8_t* from) {
  return (i32v)_mm256_cvtepi8_epi16(load<__m128i>(from));
}
#else
ALWAYS_INLINE Pairs load_pairs(const int8_t* from) {
  return (i32v)_mm512_cvtepi8_epi16(load<__m256i>(from));
}
#endif

ALWAYS_INLINE PairSum pair_dot(PairSum sum, Pairs codes, const Multiplier* x) {
  const i32v both = splat(load<int32_t>(x));
#if defined(TAILRACE_AVX512)
  return (i32v)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)codes, (__m512i)both);
#elif defined(TAILRACE_AVX512BW)
  return sum + (i32v)_mm512_madd_epi16((__m512i)codes, (__m512i)both);
#else
  return sum + (i32v)_mm256_madd_epi16((__m256i)codes, (__m256i)both);
#endif
}

#endif

}  // namespace TAILRACE_SET
