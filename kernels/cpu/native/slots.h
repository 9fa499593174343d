// Caches of one float16 vector for each token, laid out [slot][width].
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

inline void scatter(Pool& pool, f16* cache, const float* x, const int32_t* slots, int rows,
                    int width) {
  pool.run_rows(rows, 8 * kRowsPerTile, [&](int row) {
    for (int i = 0; i < width; i += kLanes) {
      f16 lanes[kLanes];
      store(lanes, to_cache(load_some(x + int64_t{row} * width + i, width - i)));
      std::copy_n(lanes, std::min(kLanes, width - i), cache + int64_t{slots[row]} * width + i);
    }
  });
}

inline void gather(Pool& pool, float* out, const f16* cache, const int32_t* slots, int rows,
                   int width) {
  pool.run_rows(rows, 8 * kRowsPerTile, [&](int row) {
    const auto at = [&](int i) { return cache + int64_t{slots[std::min(i, rows - 1)]} * width; };
    widen_row(out + int64_t{row} * width, at(row), width, at(row + 1));
  });
}

}  // namespace TAILRACE_SET
