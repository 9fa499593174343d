// The int8 KV cache's product. It works on pairs, two codes to a lane.
//
// Each instruction set's header defines `load_pairs`, and `pair_dot`, which adds to each lane its
// two codes times two multipliers that all lanes share. Where a Multiplier is a 16-bit integer, a
// sum is exact and takes half the multiplications of floats.
#pragma once

#include "simd.h"

namespace TAILRACE_SET {

// `kPairRows` is how many neighbouring rows of pairs a `pair_dot` takes at once.
#if defined(TAILRACE_NEON)
constexpr float kLargestMultiplier = 127 * 256 + 127;
constexpr int kPairRows = 2;
#else
constexpr float kLargestMultiplier = 32767;
constexpr int kPairRows = 1;
#endif

ALWAYS_INLINE void store_multipliers(float* to, f32v v) { store(to, v); }
ALWAYS_INLINE void store_multipliers(int16_t* to, f32v v) {
  store(to, __builtin_convertvector(round_to_int(v), halves));
}
ALWAYS_INLINE f32v pair_total(f32v sum) { return sum; }
ALWAYS_INLINE f32v pair_total(i32v sum) { return to_float(sum); }

}  // namespace TAILRACE_SET
