// The int8 format of both weights and activations. kernels/reference/int8.py is its reference.
//
// A row of K values has G = ceil(K / 32) groups, and group g holds values g, g + G, g + 2G...
// Neighbouring groups then sit in neighbouring lanes, and nothing here crosses lanes.
//
// Each group is rotated by a Hadamard matrix, which spreads its outliers and leaves products
// unchanged. Its scale then keeps the sums of AVX2's byte multiply within 16 bits:
// - Each half of the group (bytes 0-1 of every quad, or bytes 2-3) has an L2 norm of at most 181
//   after rounding, so by Cauchy-Schwarz a half's dot product is at most 181^2 = 32,761.
// - Two neighbouring activations sum to at most 128 in magnitude, so their product with two
// unsigned
//   weights, at most 255 * 128, never saturates.
#pragma once

#include "simd.h"

namespace TAILRACE_SET {

constexpr int kGroup = 32;
constexpr int kQuads = kGroup / 4;
constexpr float kLargestCode = 127;
constexpr float kLongestHalf = 179;  // Rounding 16 values adds at most 2.

constexpr int group_count(int k) { return ceil_div(k, kGroup); }

// One group in each lane.
struct Groups {
  f32v values[kGroup];

  // Loads the groups of `row` from `first` on. Lanes past the last group hold unused values.
  ALWAYS_INLINE void gather(const float* row, int k, int first) {
    const int groups = group_count(k);
    for (int i = 0, at = first; i < kGroup; ++i, at += groups)
      values[i] = load_some(row + at, k - at);
  }

  // Unnormalized, so doing it twice multiplies by kGroup.
  ALWAYS_INLINE void rotate() {
    for (int i = 0; i < kGroup; i += 8) butterflies<8, 1>(values + i);
    for (int i = 0; i < 8; ++i) butterflies<4, 8>(values + i);
  }

  // The smallest scale that keeps the bounds above.
  template <bool Activations>
  ALWAYS_INLINE f32v scale() const {
    f32v largest[2] = {}, squares[2] = {};
    UNROLLED_FOR (int i = 0; i < kGroup; i += 2) {
      const f32v a = values[i], b = values[i + 1];
      f32v size = max(abs(a), abs(b));
      if constexpr (Activations) size = max(size, abs(a + b));
      largest[i / 2 % 2] = max(largest[i / 2 % 2], size);
      squares[i / 2 % 2] += fma(a, a, b * b);
    }
    // The floor keeps the inverse finite, and the order of arguments lets a NaN through.
    return max(max(max(largest[0], largest[1]) * (1 / kLargestCode), splat(1e-18f)),
               sqrt(max(squares[0], squares[1])) * (1 / kLongestHalf));
  }

  // Quad q of each group as four signed bytes. Adds the codes to the sums of their halves.
  ALWAYS_INLINE u32v quad(int q, f32v inverse_scale, i32v (&sums)[2]) const {
    u32v bytes = {};
    UNROLLED_FOR (int i = 0; i < 4; ++i) {
      const i32v code = round_to_int(values[4 * q + i] * inverse_scale);
      sums[i / 2] += code;
      bytes |= ((u32v)code & 0xff) << 8 * i;
    }
    return bytes;
  }

 private:
  template <int Count, int Stride>
  static ALWAYS_INLINE void butterflies(f32v* at) {
    f32v v[Count];
    UNROLLED_FOR (int i = 0; i < Count; ++i) v[i] = at[i * Stride];
    UNROLLED_FOR (int distance : {1, 2, 4}) {
      UNROLLED_FOR (int i = 0; i + distance < Count; ++i) {
        if (i & distance) continue;
        const f32v a = v[i], b = v[i + distance];
        v[i] = a + b, v[i + distance] = a - b;
      }
    }
    UNROLLED_FOR (int i = 0; i < Count; ++i) at[i * Stride] = v[i];
  }
};

}  // namespace TAILRACE_SET
