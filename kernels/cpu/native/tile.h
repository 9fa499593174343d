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
  return std::min<int>(kPanel / kLanes, std::bit_floor<unsigned>(2 * kFloatRows / rows));
}

ALWAYS_INLINE void widen_pair(const float* from, f32v* to) {
  to[0] = load(from), to[1] = load(from + kLanes);
}

ALWAYS_INLINE void widen_pair(const f16* from, f32v* to) {
  to[0] = widen(from), to[1] = widen(from + kLanes);
}

// Two vectors of bf16 are stored interleaved, so that each widens in one instruction.
ALWAYS_INLINE void widen_pair(const bf16* from, f32v* to) {
  const u32v both = load<u32v>(from);
  to[0] = (f32v)(both << 16), to[1] = (f32v)(both & 0xffff0000);
}

// Where a column lies within one row of a panel.
template <class W>
constexpr int panel_slot(int column) {
  if constexpr (!std::is_same_v<W, bf16>) return column;
  return column / (2 * kLanes) * (2 * kLanes) + column % kLanes * 2 + column / kLanes % 2;
}

// Requests memory that a later tile will read, a little with each step of this one.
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
  for (int k = 0; k < depth; ++k, panel += kPanel) {
    ahead.template step<kPanel * sizeof(W) / kCacheLine>();
    f32v w[V];
    UNROLLED_FOR (int v = 0; v < V; v += 2) widen_pair(panel + v * kLanes, w + v);
    UNROLLED_FOR (int r = 0; r < R; ++r) {
      const f32v factor = splat(x[r * x_stride + k * Step]);
      UNROLLED_FOR (int v = 0; v < V; ++v) sums[r][v] = fma(factor, w[v], sums[r][v]);
    }
  }
}

}  // namespace TAILRACE_SET
