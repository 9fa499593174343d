// Vector types, and what the compiler's vector extensions can do with them on any processor. An
// instruction set's header defines `kLanes` and then includes this one.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 32") for

namespace TAILRACE_SET {

typedef float f32v __attribute__((vector_size(4 * kLanes)));
typedef int32_t i32v __attribute__((vector_size(4 * kLanes)));
typedef uint32_t u32v __attribute__((vector_size(4 * kLanes)));
typedef int16_t i16v __attribute__((vector_size(4 * kLanes)));
typedef uint16_t u16v __attribute__((vector_size(4 * kLanes)));
typedef uint8_t u8v __attribute__((vector_size(4 * kLanes)));
typedef uint16_t halves __attribute__((vector_size(2 * kLanes)));

enum class f16 : uint16_t {};
enum class bf16 : uint16_t {};

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504089f;
constexpr float kLargestF16 = 65504.f;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class V = f32v>
ALWAYS_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
ALWAYS_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

ALWAYS_INLINE f32v splat(float x) { return x - f32v{}; }
ALWAYS_INLINE i32v splat(int32_t x) { return x - i32v{}; }
ALWAYS_INLINE f32v to_float(i32v v) { return __builtin_convertvector(v, f32v); }
ALWAYS_INLINE f32v abs(f32v v) { return (f32v)((i32v)v & 0x7fffffff); }

ALWAYS_INLINE i32v lane_indices() {
  i32v v = {};
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) v[i] = i;
  return v;
}

// These move the first `count` lanes, which are fewer than all. A set with masks overloads them.
template <class V>
ALWAYS_INLINE V load_first(const float* from, int count, V rest) {
  UNROLLED_FOR (int i = 0; i < kLanes - 1; ++i)
    if (i < count) rest[i] = from[i];
  return rest;
}

template <class V>
ALWAYS_INLINE void store_first(float* to, V v, int count) {
  UNROLLED_FOR (int i = 0; i < kLanes - 1; ++i)
    if (i < count) to[i] = v[i];
}

// Adding this to a float below 2^22 leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

ALWAYS_INLINE i32v round_to_int(f32v v) { return (i32v)(v + kRounder) - (i32v)splat(kRounder); }

}  // namespace TAILRACE_SET
