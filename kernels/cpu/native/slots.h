// Caches of float16 vectors: one for each token, laid out [slot][width], and the rings and entries
// of kernels/compressed.py.
#pragma once

#include "rowwise.h"

namespace TAILRACE_SET {

// Clamps to finite values, because a stale value is later multiplied by a weight of zero.
ALWAYS_INLINE halves to_cache(f32v v) {
  return narrow(min(max(v, splat(-kLargestF16)), splat(kLargestF16)));
}

// Converts a row to float32. Also prefetches the row at `later`, since a cache's rows are
// scattered.
ALWAYS_INLINE void widen_row(float* to, const f16* from, int width, const f16* later) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    __builtin_prefetch(later + i, 0, 2);
    store(to + i, widen(from + i));
  }
  if (i == width) return;
  f16 lanes[kLanes] = {};
  std::copy(from + i, from + width, lanes);
  store_some(to + i, widen(lanes), width - i);
}

inline void narrow_row(f16* to, const float* from, int width) {
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) store(to + i, to_cache(load(from + i)));
  if (i == width) return;
  f16 lanes[kLanes];
  store(lanes, to_cache(load_some(from + i, width - i)));
  std::copy_n(lanes, width - i, to + i);
}

inline void scatter(Pool& pool, f16* cache, const float* x, const int32_t* slots, int rows,
                    int width) {
  pool.run_rows(rows, 8 * kRowsPerTile, [&](int row) {
    narrow_row(cache + int64_t{slots[row]} * width, x + int64_t{row} * width, width);
  });
}

inline void gather(Pool& pool, float* out, const f16* cache, const int32_t* slots, int rows,
                   int width) {
  pool.run_rows(rows, 8 * kRowsPerTile, [&](int row) {
    const auto at = [&](int i) { return cache + int64_t{slots[std::min(i, rows - 1)]} * width; };
    widen_row(out + int64_t{row} * width, at(row), width, at(row + 1));
  });
}

// A paged cache of one vector for every `stride` tokens.
struct Entries {
  f16* memory;  // Null for a layer that has none.
  int64_t block_stride;
  int width, stride;
  uint8_t places[kBlockSize];  // By a group's last position in its block. It saves a division.

  Entries(f16* memory, int64_t block_stride, int width, int stride)
      : memory(memory), block_stride(block_stride), width(width), stride(stride) {
    for (int i = 0; i < kBlockSize; ++i) places[i] = static_cast<uint8_t>(i / stride);
  }

  int seen_from(int position) const { return memory ? (position + 1) / stride : 0; }

  ALWAYS_INLINE f16* at(const int32_t* blocks, int entry) const {
    const unsigned last = (entry + 1) * stride - 1;
    return memory + blocks[last / kBlockSize] * block_stride + places[last % kBlockSize] * width;
  }
};

// Each row's vectors for its last `size` positions.
struct Ring {
  f16* memory;
  int64_t row_stride;
  int size, width;

  f16* at(int row, int position) const {
    return memory + row * row_stride + int64_t{position % size} * width;
  }
};

inline void store_recent(Pool& pool, Ring ring, const float* x, int tokens, const int32_t* rows,
                         const int32_t* positions, const int32_t* lengths) {
  pool.run_rows(tokens, ceil_div(kTaskFloats, ring.width), [&](int t) {
    if (rows[t] != kPaddingRow && positions[t] >= lengths[rows[t]] - ring.size)
      narrow_row(ring.at(rows[t], positions[t]), x + int64_t{t} * ring.width, ring.width);
  });
}

inline void load_recent(Pool& pool, float* out, Ring ring, int tokens, const int32_t* rows,
                        const int32_t* positions) {
  const auto at = [&](int t) { return ring.at(rows[t], positions[t]); };
  pool.run_rows(tokens, ceil_div(kTaskFloats, ring.width), [&](int t) {
    widen_row(out + int64_t{t} * ring.width, at(t), ring.width, at(std::min(t + 1, tokens - 1)));
  });
}

}  // namespace TAILRACE_SET
