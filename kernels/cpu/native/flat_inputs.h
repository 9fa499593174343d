// A second form of a product's inputs, row after row, for the sets that extend `avx512`.
//
// A paired matrix multiplies rows of bfloat16. For an int8 matrix, AMX needs each group's codes
// side by side, so they are copied out of their chunks.
#pragma once

#include "panel.h"

namespace TAILRACE_SET {

// An odd number of cache lines, or a tile's rows would all map to one cache set. It is 0 for a
// matrix that needs no such rows.
inline int64_t flat_row_bytes(const Matrix& matrix) {
  const bool codes = matrix.on_tiles() && matrix.format == Format::int8;
  if (!matrix.paired() && !codes) return 0;
  return (ceil_div(codes ? round_up(matrix.k, kGroup) : 2 * matrix.depth(), kCacheLine) | 1) *
         kCacheLine;
}

// Rounds to nearest even, and fills the padding with zeros.
inline void write_bf16_row(char* to, const float* x, const Matrix& matrix) {
  for (int i = 0, k = matrix.k, depth = matrix.depth(); i < depth; i += kLanes) {
    const f32v v = load_some(x + i, k - i);
    const u32v bits = (u32v)v, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    store(to + 2 * i, __builtin_convertvector(v == v ? rounded : 0x7fc0, halves));
  }
}

inline void write_code_row(char* to, const Int8Chunk* from, const Matrix& matrix) {
  for (int g = 0, groups = group_count(matrix.k); g < groups; ++g, to += kGroup) {
    const Int8Chunk& chunk = from[g / kLanes * kInt8Rows];
    UNROLLED_FOR (int q = 0; q < kQuads; ++q) store(to + 4 * q, chunk.quad(q, g % kLanes));
  }
}

}  // namespace TAILRACE_SET
