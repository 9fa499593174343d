// The vector primitives. One header for each instruction set holds what differs between kernel
// sets. The rest is written once, with the compiler's vector extensions, and built with contraction
// off, so that a multiply and an add fuse only where `fma` says so.
//
// Besides the primitives of quad.h and pair.h, such a header defines:
// - kLanes, the floats in a vector;
// - kFloatRows, kInt8Rows and kQuantizedRows, the heights of tiles that are two vectors wide, by
//   format. Taller ones spill their registers;
// - fma, sqrt, max and min. The last two return `b` when either argument is NaN;
// - lanes_at_least, a mask with one bit for each lane;
// - widen and narrow, from and to float16;
// - extend, which reads kLanes unsigned integers, and store_low_bytes, which writes each lane's
//   lowest byte;
// - look_up, which finds each index, below 128, by its low four bits. The table repeats every 16
//   bytes.
#pragma once

#if defined(TAILRACE_AVX512) || defined(TAILRACE_AVX512BW)
#include "avx512.h"
#elif defined(TAILRACE_AVX2)
#include "avx2.h"
#elif defined(TAILRACE_I8MM) || defined(TAILRACE_DOTPROD)
#define TAILRACE_NEON
#include "neon.h"
#else
#include "portable.h"
#endif

namespace TAILRACE_SET {

// The vectors of sums in a float tile that may be as wide as it likes.
#if defined(TAILRACE_NEON)
constexpr int kTileSums = 4 * kFloatRows;
#else
constexpr int kTileSums = 2 * kFloatRows;
#endif

// Reads up to `count` floats and fills the other lanes, so a row's tail needs no scalar loop.
ALWAYS_INLINE f32v load_some(const float* from, int count, float fill = 0) {
  if (count >= kLanes) [[likely]]
    return load(from);
  return load_first(from, count, splat(fill));
}

ALWAYS_INLINE void store_some(float* to, f32v v, int count) {
  if (count >= kLanes) [[likely]]
    return store(to, v);
  store_first(to, v, count);
}

// Lane i of the result is lane i ^ Distance of `v`.
template <int Distance>
ALWAYS_INLINE f32v swap_lanes(f32v v) {
  f32v swapped = {};
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) swapped[i] = v[i ^ Distance];
  return swapped;
}

template <int Distance = kLanes / 2>
ALWAYS_INLINE float sum_lanes(f32v v) {
  if constexpr (Distance == 0) return v[0];
  else return sum_lanes<Distance / 2>(v + swap_lanes<Distance>(v));
}

// Lane i of the result has the bits of sum_lanes(v[i]), at a fraction of the cost. Overwrites `v`.
template <int Distance = kLanes / 2>
ALWAYS_INLINE f32v sum_each(f32v (&v)[kLanes]) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    const i32v upper = (lane_indices() & Distance) != 0;
    UNROLLED_FOR (int i = 0; i < Distance; ++i) {
      const f32v a = v[i], b = v[i + Distance];
      v[i] = (upper ? b : a) + swap_lanes<Distance>(upper ? a : b);
    }
    return sum_each<Distance / 2>(v);
  }
}

// Exchanges lane j of v[i] with lane i of v[j].
template <int Distance = kLanes / 2>
ALWAYS_INLINE void transpose(f32v (&v)[kLanes]) {
  if constexpr (Distance > 0) {
    const i32v upper = (lane_indices() & Distance) != 0;
    UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
      if (i & Distance) continue;
      const f32v a = v[i], b = v[i + Distance], crossed = swap_lanes<Distance>(upper ? a : b);
      v[i] = upper ? crossed : a, v[i + Distance] = upper ? b : crossed;
    }
    transpose<Distance / 2>(v);
  }
}

template <int Distance = kLanes / 2>
ALWAYS_INLINE float max_lanes(f32v v) {
  if constexpr (Distance == 0) return v[0];
  else return max_lanes<Distance / 2>(max(v, swap_lanes<Distance>(v)));
}

// 2^x to 2e-7, for x below 127. Exactly 1 at 0, and exactly 0 from -100 down.
ALWAYS_INLINE f32v exp2(f32v x) {
  const f32v shifted = x + kRounder, f = x - (shifted - kRounder);
  f32v p = splat(1.3264727e-3f);
  UNROLLED_FOR (float c : {9.6715126e-3f, 5.5507337e-2f, 2.4022242e-1f, 6.9314698e-1f, 1.f})
    p = fma(p, f, splat(c));
  return (f32v)(((u32v)p + ((u32v)shifted << 23)) & (u32v)(x > -100.f));
}

// 2 atanh(s) = log((1 + s) / (1 - s)), for |s| up to 0.18.
ALWAYS_INLINE f32v twice_atanh(f32v s) {
  f32v p = splat(2.f / 9);
  UNROLLED_FOR (float c : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) p = fma(p, s * s, splat(c));
  return p * s;
}

// The natural logarithm of positive normal floats.
ALWAYS_INLINE f32v log(f32v x) {
  const i32v exponent = ((i32v)x - (i32v)splat(0.70710678f)) >> 23;
  const f32v m = (f32v)((u32v)x - ((u32v)exponent << 23));
  return fma(to_float(exponent), splat(0.69314718f), twice_atanh((m - 1.f) / (m + 1.f)));
}

// Calls f.operator()<n>() for a run-time n in 1..Most.
template <int Most, class F>
ALWAYS_INLINE void with_rows(int n, F&& f) {
  if constexpr (Most > 1) {
    if (n < Most) return with_rows<Most - 1>(n, f);
  }
  f.template operator()<Most>();
}

// A Hadamard rotation's stages that lie within a vector, for runs of `run` values.
template <int Distance = 1>
ALWAYS_INLINE f32v mix_lanes(f32v v, int run) {
  if constexpr (Distance < kLanes) {
    if (Distance < run) {
      const f32v signed_v = (lane_indices() & Distance) != 0 ? -v : v;
      return mix_lanes<2 * Distance>(swap_lanes<Distance>(v) + signed_v, run);
    }
  }
  return v;
}

}  // namespace TAILRACE_SET
