// The primitives of simd.h, quad.h and pair.h for any processor.
#pragma once

namespace TAILRACE_SET {
constexpr int kLanes = 4;
}

#include "vectors.h"

namespace TAILRACE_SET {

constexpr int kFloatRows = 4, kInt8Rows = 4, kQuantizedRows = 4;

ALWAYS_INLINE f32v fma(f32v a, f32v b, f32v c) { return a * b + c; }
ALWAYS_INLINE f32v max(f32v a, f32v b) { return a > b ? a : b; }
ALWAYS_INLINE f32v min(f32v a, f32v b) { return a < b ? a : b; }
ALWAYS_INLINE f32v sqrt(f32v a) {
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) a[i] = std::sqrt(a[i]);
  return a;
}
ALWAYS_INLINE uint32_t lanes_at_least(f32v a, f32v b) {
  const i32v bits = (a >= b) & i32v{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}
// Finite values only. Subnormals go through an integer, since float subnormals are slow.
ALWAYS_INLINE f32v widen(const f16* from) {
  const u32v bits = __builtin_convertvector(load<halves>(from), u32v);
  const i32v size = (i32v)bits & 0x7fff;
  const i32v wide = size < 0x400 ? (i32v)(to_float(size) * 0x1p-24f) : (size << 13) + (112 << 23);
  return (f32v)((u32v)wide | (bits & 0x8000) << 16);
}
// Values within float16's range only. Rounds to nearest even, as the instructions do.
ALWAYS_INLINE halves narrow(f32v v) {
  const i32v size = (i32v)abs(v);
  const i32v normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const i32v subnormal = (i32v)(abs(v) + 0.5f) - (i32v)splat(0.5f);
  const i32v bits = (size < (113 << 23) ? subnormal : normal) | ((i32v)v >> 16 & 0x8000);
  return __builtin_convertvector(bits, halves);
}

ALWAYS_INLINE i32v extend(const uint8_t* from) { return i32v{from[0], from[1], from[2], from[3]}; }
ALWAYS_INLINE i32v extend(const uint16_t* from) {
  return __builtin_convertvector(load<halves>(from), i32v);
}
ALWAYS_INLINE void store_low_bytes(void* to, i32v v) {
  UNROLLED_FOR (int i = 0; i < kLanes; ++i)
    static_cast<uint8_t*>(to)[i] = static_cast<uint8_t>(v[i]);
}

ALWAYS_INLINE u8v look_up(u8v table, u8v indices) {
#if __has_builtin(__builtin_shuffle)
  return __builtin_shuffle(table, indices);
#else
  for (int i = 0; i < 16; ++i) indices[i] = table[indices[i] & 15];
  return indices;
#endif
}

constexpr bool kWideSums = false;
using QuadScale = i32v;
ALWAYS_INLINE i32v quad_dot(i32v sum, i32v weights, i32v x) {
  const u16v even = (u16v)((i16v)((u16v)x << 8) >> 8), odd = (u16v)((i16v)x >> 8);
  return (i32v)((u16v)sum + ((u16v)weights & 0xff) * even + ((u16v)weights >> 8) * odd);
}
ALWAYS_INLINE QuadScale quad_scale(i32v scale) { return scale; }
ALWAYS_INLINE QuadScale quad_scale(const uint16_t* from) {
  return __builtin_convertvector(load<halves>(from), i32v);
}
ALWAYS_INLINE f32v quad_sum(i32v sum) {
  return to_float(((i32v)((u32v)sum << 16) >> 16) + (sum >> 16));
}
ALWAYS_INLINE f32v quad_total(i32v sum, QuadScale scale) { return quad_sum(sum) * to_float(scale); }

// There is no portable instruction for pairs of integers, so multipliers stay floats.
using Multiplier = float;
using PairSum = f32v;
struct Pairs {
  f32v first, second;
};

ALWAYS_INLINE Pairs load_pairs(const int8_t* from) {
  const u32v both = __builtin_convertvector(load<halves>(from), u32v);
  return {to_float((i32v)(both << 24) >> 24), to_float((i32v)(both << 16) >> 24)};
}
ALWAYS_INLINE PairSum pair_dot(PairSum sum, Pairs codes, const Multiplier* x) {
  return sum + (codes.first * x[0] + codes.second * x[1]);
}

}  // namespace TAILRACE_SET
