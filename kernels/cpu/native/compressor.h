// The compressor, which pools each group of tokens into an entry. kernels/compressed.py has its
// rules.
//
// Only a run's first entry, or first two if groups overlap, continue from the row's state. So each
// entry is a task of its own, and the state is advanced once they have all read it.
#pragma once

#include "runs.h"
#include "slots.h"
#include "softmax.h"

namespace TAILRACE_SET {

// Each channel's running softmax over the tokens of one entry.
struct PooledEntry {
  enum Part { kTop, kTotal, kSum, kParts };

  alignas(64) float parts[kParts][kMaxHeadDim];
  int width;

  // Starts from `stored`, or empty if that is null.
  PooledEntry(Strided stored, int width) : width(width) {
    for (int part = 0; part < kParts; ++part)
      for (int i = 0; i < width; i += kLanes)
        store(parts[part] + i, stored.data ? load_some(stored[part] + i, width - i)
                                           : splat(part == kTop ? -kInfinity : 0.f));
  }

  void save(Strided stored) const {
    for (int part = 0; part < kParts; ++part) std::copy_n(parts[part], width, stored[part]);
  }

  void add(const float* values, const float* scores, const float* biases) {
    for (int i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      const f32v top = load(parts[kTop] + i);
      const f32v score = load_some(scores + i, left) + load_some(biases + i, left);
      // One of the recurrence's two exponentials is always 1.
      const f32v lesser = exp2(abs(top - score) * -kLog2E), one = splat(1.f);
      const f32v old = score > top ? lesser : one, own = score > top ? one : lesser;
      store(parts[kTop] + i, max(top, score));
      store(parts[kTotal] + i, fma(load(parts[kTotal] + i), old, own));
      store(parts[kSum] + i, fma(load(parts[kSum] + i), old, own * load_some(values + i, left)));
    }
  }

  // Turns the sums into weighted means, in place.
  float* means() {
    for (int i = 0; i < width; i += kLanes)
      store(parts[kSum] + i, load(parts[kSum] + i) / load(parts[kTotal] + i));
    return parts[kSum];
  }
};

// A row's state is [top, total, sum][span]: the unfinished entries, the later one first. Without
// `cache.memory`, no entry is written.
inline void compress(Pool& pool, Entries cache, Strided x, Strided state, int tokens,
                     const int32_t* rows, const int32_t* positions, const int32_t* lengths,
                     bool keep, const int32_t* block_table, int table_width, int span,
                     const float* biases, const float* gain, float eps, const float* rope,
                     int rotated) {
  const int width = cache.width, stride = cache.stride, open = span / width;
  const auto runs =
      find_runs(cache.memory ? x : Strided{}, 0, tokens, rows, positions, lengths, keep);
  // Where a token's inputs, or the state, have the entry that ends `ahead` groups after its own.
  const auto column = [&](int ahead) { return (open - 1 - ahead) * width; };
  const auto stored = [&](int row, int ahead) { return Strided{state[row] + column(ahead), span}; };
  // The state of `entry` after the run's tokens before `end`.
  const auto pooled = [&](const TokenRun& run, int entry, int end) {
    const int start = positions[run.first], ahead = entry - start / stride;
    PooledEntry sums(!run.fresh && ahead < open ? stored(run.row, ahead) : Strided{}, width);
    const int first = run.first + std::max(0, (entry + 1 - open) * stride - start);
    for (int t = first; t < end; ++t) {
      const int at = column(entry - positions[t] / stride);
      sums.add(x[t] + at, x[t] + span + at, biases + positions[t] % stride * span + at);
    }
    return sums;
  };

  std::vector<std::pair<const TokenRun*, int>> ends;  // The last token of each entry to write.
  for (const TokenRun& run : runs)
    for (int t = run.first + stride - 1 - positions[run.first] % stride;
         cache.memory && t < run.end; t += stride)
      ends.emplace_back(&run, t);
  if (!ends.empty())
    pool.run_rows(
        static_cast<int>(ends.size()), ceil_div(kTaskFloats, 2 * span * stride), [&](int i) {
          const auto [run, t] = ends[i];
          const int entry = positions[t] / stride;
          PooledEntry sums = pooled(*run, entry, t + 1);
          float* out = sums.means();
          normalize(out, out, width, gain, nullptr, eps, false);
          rotate_pairs(out, 1, width, rope + int64_t{entry} * stride * rotated, rotated, false);
          narrow_row(cache.at(block_table + int64_t{run->row} * table_width, entry), out, width);
        });

  if (keep)
    pool.run_rows(static_cast<int>(runs.size()), kRowsPerTile, [&](int i) {
      const TokenRun& run = runs[i];
      if (run.kept_end == run.first) return;
      // The earlier entry goes first, because it may continue from the later one's place.
      const int group = (positions[run.kept_end - 1] + 1) / stride;
      for (int ahead = 0; ahead < open; ++ahead)
        pooled(run, group + ahead, run.kept_end).save(stored(run.row, ahead));
    });
}

}  // namespace TAILRACE_SET
