// The primitives of simd.h, quad.h and pair.h for aarch64 with the dot-product instructions, which
// is the `dotprod` set. The `i8mm` set adds the int8 matrix instructions.
#pragma once

#include <arm_neon.h>

namespace TAILRACE_SET {
constexpr int kLanes = 4;
}

#include "vectors.h"

namespace TAILRACE_SET {

// Of the 32 registers, 24 hold sums: 6 x 4 for floats, and 6 x 2 of both integers and floats for
// bytes. A float tile of 12 x 2 would take 14 loads for a step, where this one takes 10.
constexpr int kFloatRows = 6, kInt8Rows = 6, kQuantizedRows = 6;

ALWAYS_INLINE f32v fma(f32v a, f32v b, f32v c) { return vfmaq_f32(c, a, b); }
// Callers rely on getting `b` for a NaN. FMAX always returns the NaN, and FMAXNM never does.
ALWAYS_INLINE f32v max(f32v a, f32v b) { return a > b ? a : b; }
ALWAYS_INLINE f32v min(f32v a, f32v b) { return a < b ? a : b; }
ALWAYS_INLINE f32v sqrt(f32v a) { return vsqrtq_f32(a); }
ALWAYS_INLINE uint32_t lanes_at_least(f32v a, f32v b) {
  return vaddvq_u32((u32v)(a >= b) & u32v{1, 2, 4, 8});
}
ALWAYS_INLINE f32v widen(const f16* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
ALWAYS_INLINE halves narrow(f32v v) { return (halves)vcvt_f16_f32(v); }

ALWAYS_INLINE i32v extend(const uint8_t* from) {
  const uint8x8_t bytes = (uint8x8_t)vdup_n_u32(load<uint32_t>(from));
  return (i32v)vmovl_u16(vget_low_u16(vmovl_u8(bytes)));
}
ALWAYS_INLINE i32v extend(const uint16_t* from) { return (i32v)vmovl_u16(load<uint16x4_t>(from)); }
ALWAYS_INLINE void store_low_bytes(void* to, i32v v) {
  store(to, ((u32v)vqtbl1q_u8((u8v)v, (u8v)splat(0x0c080400)))[0]);
}

ALWAYS_INLINE u8v look_up(u8v table, u8v indices) { return vqtbl1q_u8(table, indices & 15); }

constexpr bool kWideSums = true;

// These multiply by one lane of `x`. With intrinsics, GCC would first copy it to the other lanes,
// which takes a slot of the pipes that multiply.
ALWAYS_INLINE i32v quad_dot(i32v sum, i32v weights, i32v x) {
#if defined(TAILRACE_I8MM)
  asm("usdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(weights), "w"(x[0]));
#else
  // Only i8mm multiplies unsigned by signed bytes, so this subtracts 128 from the weights.
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"((u8v)weights ^ 128), "w"(x[0]));
#endif
  return sum;
}

// An instruction sums 16 products of bytes, but only 4 of 16-bit integers. So a multiplier is split
// into two signed bytes, 256 * high + low, and a lane takes four codes at once. Four multipliers
// are stored as their high bytes and then their low ones.
enum class Multiplier : int16_t {};
struct PairSum {
  i32v high, low;
};
using Pairs = int8x16_t;

ALWAYS_INLINE void store_multipliers(Multiplier* to, f32v v) {
  const u8v biased = (u8v)(round_to_int(v) + 128);
  const uint8x8_t bytes = vqtbl1_u8(biased, uint8x8_t{1, 5, 9, 13, 0, 4, 8, 12});
  store(to, bytes ^ uint8x8_t{0, 0, 0, 0, 128, 128, 128, 128});
}
// Reads the same columns of two neighbouring rows of a panel, which has 32 pairs in each.
ALWAYS_INLINE Pairs load_pairs(const int8_t* from) {
  int8x16_t both;
  asm("zip1 %0.8h, %1.8h, %2.8h" : "=w"(both) : "w"(vld1_s8(from)), "w"(vld1_s8(from + 64)));
  return both;
}
ALWAYS_INLINE PairSum pair_dot(PairSum sum, Pairs codes, const Multiplier* x) {
  const int8x8_t bytes = load<int8x8_t>(x);
  return {vdotq_lane_s32(sum.high, codes, bytes, 0), vdotq_lane_s32(sum.low, codes, bytes, 1)};
}
ALWAYS_INLINE f32v pair_total(PairSum sum) {
  return to_float((i32v)(((u32v)sum.high << 8) + (u32v)sum.low));
}

}  // namespace TAILRACE_SET
