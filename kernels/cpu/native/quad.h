// The int8 product's primitives, which each instruction set's header defines. They work on
// quads, four bytes to a lane.
//
// A sum starts at `quad_bias`, which cancels the `zero` that is added to make the weights unsigned;
// `quad_dot` adds a quad of weights times a quad of activations; `quad_total` multiplies by the
// weights' `quad_scale`, an integer of 16 bits, and `quad_sum` does not. Without VNNI a lane holds
// two 16-bit sums, one for bytes 0-1 and one for bytes 2-3, and quantize.h keeps both in range.
// With it, sums are `kWideSums`.
#pragma once

#include "simd.h"

namespace TAILRACE_SET {

#if defined(TAILRACE_AVX512) || defined(TAILRACE_AVXVNNI) || defined(TAILRACE_NEON)
static_assert(kWideSums);
using QuadScale = f32v;
ALWAYS_INLINE QuadScale quad_scale(i32v scale) { return to_float(scale); }
ALWAYS_INLINE QuadScale quad_scale(const uint16_t* from) { return quad_scale(extend(from)); }
ALWAYS_INLINE f32v quad_sum(i32v sum) { return to_float(sum); }
ALWAYS_INLINE f32v quad_total(i32v sum, QuadScale scale) { return to_float(sum) * scale; }
#endif

ALWAYS_INLINE i32v quad_bias(i32v low_sum, i32v high_sum, int zero = 128) {
#if defined(TAILRACE_DOTPROD)
  zero -= 128;  // Its `quad_dot` has subtracted that much.
#endif
  if constexpr (kWideSums) return (low_sum + high_sum) * -zero;
  return (i32v)(((u32v)(low_sum * -zero) & 0xffff) | (u32v)(high_sum * -zero) << 16);
}

}  // namespace TAILRACE_SET
