// The float tile, shared by matrix products and attention.
//
// A panel is [depth][kPanel] with outputs along the lanes. Every output is one chain of
// multiply-adds in order of depth, so its bits don't depend on the shape of the tile around it.
#pragma once

#include "simd.h"

namespace TAILRACE_SET {

constexpr int kPanel = 32;
constexpr int kCacheLine = 64;

// Short tiles are wider, to have enough independent sums in flight.
constexpr int tile_vectors(int rows) {
  return std::min<int>(kPanel / kLanes, std::bit_floor<unsigned>(kTileSums / rows));
}

// Vector `v` of a panel's row.
ALWAYS_INLINE f32v widen_at(const float* row, int v) { return load(row + v * kLanes); }
ALWAYS_INLINE f32v widen_at(const f16* row, int v) { return widen(row + v * kLanes); }

// Two vectors of bf16 are stored interleaved, so that each widens in one instruction.
ALWAYS_INLINE f32v widen_at(const bf16* row, int v) {
  const u32v both = load<u32v>(row + v / 2 * 2 * kLanes);
  return (f32v)(v % 2 ? both & 0xffff0000 : both << 16);
}

// Where a column lies within one row of a panel.
template <class W>
constexpr int panel_slot(int column) {
  if constexpr (!std::is_same_v<W, bf16>) return column;
  return column / (2 * kLanes) * (2 * kLanes) + column % kLanes * 2 + column / kLanes % 2;
}

// Prefetches memory that a later tile will read, a little at each step of the current tile.
struct Lookahead {
  const char* next;
  int stride;

  template <int Lines>
  ALWAYS_INLINE void step() {
    UNROLLED_FOR (int line = 0; line < Lines; ++line)
      __builtin_prefetch(next + line * kCacheLine, 0, 2);
    next += stride;
  }
};

// For strides of less than a cache line.
struct ShortLookahead : Lookahead {
  template <int Lines>
  ALWAYS_INLINE void step() {
    Lookahead::step<1>();
  }
};

// For operands that are in the cache already.
struct NoLookahead {
  template <int Lines>
  ALWAYS_INLINE void step() {}
};

// sums[r] += x[r][0:depth] times V vectors' worth of the panel's columns. A row's values lie
// `Step` apart.
template <int Step = 1, int R, int V, class W, class Ahead>
ALWAYS_INLINE void accumulate(f32v (&sums)[R][V], const float* x, int64_t x_stride, const W* panel,
                              int depth, Ahead ahead) {
  // Unrolling twice is about 6% faster on a busy Zen 3 host. Unrolling four times gains no more.
#pragma GCC unroll 2
  for (int k = 0; k < depth; ++k, panel += kPanel) {
    ahead.template step<kPanel * sizeof(W) / kCacheLine>();
    // The operands of the tile's shorter side stay in registers. Keeping those of the longer side
    // would spill a sum to memory.
    UNROLLED_FOR (int i = 0; i < R * V; ++i) {
      const int r = R < V ? i % R : i / V, v = R < V ? i / R : i % V;
      sums[r][v] = fma(splat(x[r * x_stride + k * Step]), widen_at(panel, v), sums[r][v]);
    }
  }
}

}  // namespace TAILRACE_SET
