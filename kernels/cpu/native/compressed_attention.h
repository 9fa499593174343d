// DeepSeek-V4's attention, over a window and compressed entries. kernels/compressed.py has its
// rules.
//
// A token's keys are numbered from the oldest of its window through its entries, and cut into spans
// of kSpan. Each span has a softmax of its own, and spans are merged in order, whichever threads
// ran them. So a token's bits depend only on its position.
//
// Unlike in latent.h, the lanes run along a key. A rank's 8 heads then fill them as well as 64 do,
// and keys are multiplied where they lie in the cache.
#pragma once

#include <memory>
#include <vector>

#include "slots.h"
#include "softmax.h"

namespace TAILRACE_SET {

// A tile is this many heads, by two keys or by two vectors of outputs.
constexpr int kTileHeads = kTileSums >= 16 ? 8 : 4;
constexpr int kTaskHeads = 32;
constexpr int kKeysAhead = 8;  // How far the prefetches lead the scores.

// The keys of one span, each readable in whole pairs of vectors.
struct KeySpan {
  // Without an instruction for it, widening is too slow to repeat in every tile.
  using Element = std::conditional_t<kLanes == 4, float, f16>;
  static constexpr int kPadding = 2 * kLanes;

  const f16* cached[2 * kSpan];  // With the next span's keys, to prefetch.
  const Element* keys[kSpan];
  alignas(64) Element copies[kSpan][kMaxHeadDim + kPadding];
  int count;

  // Takes keys from `first` on, of the `total` that key_at(i) finds. The last one fills the lanes.
  template <class Find>
  void gather(int first, int total, int width, const Find& key_at) {
    count = std::min(kSpan, total - first);
    const int filled = round_up(count, kLanes), known = std::min(2 * kSpan, total - first);
    for (int i = 0; i < known; ++i) cached[i] = key_at(first + i);
    std::fill(cached + known, cached + 2 * kSpan, cached[known - 1]);
    for (int i = 0; i < filled; ++i) keys[i] = padded(copies[i], i, width);
  }

  const f16* padded(f16* copy, int i, int width) const {
    if (width % kPadding == 0) return cached[i];
    std::fill_n(std::copy_n(cached[i], width, copy), kPadding, f16{});
    return copy;
  }

  const float* padded(float* copy, int i, int width) const {
    widen_row(copy, cached[i], width, cached[i + kKeysAhead]);
    std::fill_n(copy + width, kPadding, 0.f);
    return copy;
  }
};

// One tile's queries, scaled, and interleaved a vector at a time. Missing heads are zero.
struct HeadTile {
  f32v queries[kMaxHeadDim / kLanes][kTileHeads];

  void set(const float* from, int heads, int width, float scale) {
    for (int h = 0; h < kTileHeads; ++h)
      for (int i = 0; i < round_up(width, KeySpan::kPadding); i += kLanes)
        queries[i / kLanes][h] =
            h < heads ? load_some(from + h * width + i, width - i) * scale : f32v{};
  }

  void score(float (*scores)[kSpan], const KeySpan& span, int vectors) const {
    for (int base = 0; base < span.count; base += kLanes) {
      f32v products[kTileHeads][kLanes];
      for (int key = 0; key < kLanes; key += 2) {
        const auto *a = span.keys[base + key], *b = span.keys[base + key + 1];
        const f16* const* later = span.cached + base + key + kKeysAhead;
        f32v sums[kTileHeads][2] = {};
        for (int pair = 0; pair < vectors; pair += 2)
          UNROLLED_FOR (int i = 0; i < 2; ++i) {
            __builtin_prefetch(later[i] + pair * kLanes);
            const f32v first = widen_at(a, pair + i), second = widen_at(b, pair + i);
            UNROLLED_FOR (int h = 0; h < kTileHeads; ++h) {
              const f32v query = queries[pair + i][h];
              sums[h][0] = fma(query, first, sums[h][0]);
              sums[h][1] = fma(query, second, sums[h][1]);
            }
          }
        UNROLLED_FOR (int h = 0; h < kTileHeads; ++h)
          products[h][key] = sums[h][0], products[h][key + 1] = sums[h][1];
      }
      for (int h = 0; h < kTileHeads; ++h) store(scores[h] + base, sum_each(products[h]));
    }
  }

  // Writes the span's softmax for the first `heads` heads.
  __attribute__((noinline)) void attend(Query* out, int heads, const KeySpan& span,
                                        int width) const {
    const int vectors = round_up(width, KeySpan::kPadding) / kLanes;
    alignas(64) float weights[kTileHeads][kSpan];
    score(weights, span, vectors);
    for (int h = 0; h < heads; ++h) {
      out[h].start(0, span.count - 1, 0);
      out[h].weigh(weights[h], 0, 0, round_up(span.count, kLanes));
    }
    for (int v = 0; v < vectors; v += 2) {
      f32v sums[kTileHeads][2] = {};
      for (int key = 0; key < span.count; ++key) {
        __builtin_prefetch(span.cached[kSpan + key] + v * kLanes, 0, 2);
        const f32v first = widen_at(span.keys[key], v), second = widen_at(span.keys[key], v + 1);
        UNROLLED_FOR (int h = 0; h < kTileHeads; ++h) {
          sums[h][0] = fma(splat(weights[h][key]), first, sums[h][0]);
          sums[h][1] = fma(splat(weights[h][key]), second, sums[h][1]);
        }
      }
      UNROLLED_FOR (int h = 0; h < kTileHeads; ++h)
        if (h < heads) out[h].output[v] = sums[h][0], out[h].output[v + 1] = sums[h][1];
    }
  }
};

// What one thread works in. It is too large for a stack.
struct CompressedScratch {
  KeySpan span;
  HeadTile tiles[kTaskHeads / kTileHeads];
  Query merged[kTaskHeads], latest[kTileHeads];

  static CompressedScratch& of_this_thread() {
    static thread_local const std::unique_ptr<CompressedScratch> own(new CompressedScratch);
    return *own;
  }
};

// With `chosen`, a token sees the entries in its row of that [tokens][most] array.
inline void attend_compressed(Pool& pool, float* out, const float* queries, const float* keys,
                              int tokens, int heads, Ring ring, Entries cache,
                              const int32_t* chosen, int most, float scale, int window,
                              const float* sinks, const int32_t* rows, const int32_t* positions,
                              const int32_t* block_table, int table_width) {
  const int64_t width = ring.width;
  const std::unique_ptr<f16[]> fresh(new f16[tokens * width]);
  pool.run_rows(tokens, ceil_div(kTaskFloats, ring.width),
                [&](int t) { narrow_row(&fresh[t * width], keys + t * width, ring.width); });

  const auto in_window = [&](int t) { return std::min(window, positions[t] + 1); };
  const auto key_count = [&](int t) {
    const int entries = cache.seen_from(positions[t]);
    return in_window(t) + (chosen ? std::min(most, entries) : entries);
  };
  const auto finish = [&](const Query& query, int t, int head) {
    query.finish(out + (int64_t{t} * heads + head) * width, ring.width, sinks + head);
  };

  // With too few tokens to keep the threads busy, each span is a task, and its result waits in
  // `parts`. A task takes many heads if it can, so that they share the keys that it has fetched.
  const int wanted = 4 * pool.threads();
  const bool split = tokens * ceil_div(heads, kTaskHeads) < wanted;
  std::vector<int> starts(tokens + 1);  // Each token's first piece.
  for (int t = 0; t < tokens; ++t)
    starts[t + 1] = starts[t] + (split ? ceil_div(key_count(t), kSpan) : 1);
  const int pieces = starts[tokens];
  const int per_task =
      std::clamp(pieces * heads / wanted / kTileHeads * kTileHeads, kTileHeads, kTaskHeads);
  const int groups = ceil_div(heads, per_task);
  const std::unique_ptr<Query[]> parts(pieces > tokens ? new Query[pieces * heads] : nullptr);

  pool.run(pieces * groups, [&](int task, int) {
    const int piece = task / groups, first_head = task % groups * per_task;
    const int t = static_cast<int>(std::ranges::upper_bound(starts, piece) - starts.begin()) - 1;
    const int own_heads = std::min(per_task, heads - first_head), recent = in_window(t);
    const int32_t* blocks = block_table + int64_t{rows[t]} * table_width;
    const auto key_at = [&](int key) -> const f16* {
      if (const int i = key - recent; i >= 0)
        return cache.at(blocks, chosen ? chosen[int64_t{t} * most + i] : i);
      const int back = recent - 1 - key;
      if (back <= t && rows[t - back] == rows[t]) return &fresh[(t - back) * width];
      return ring.at(rows[t], positions[t] - back);
    };

    auto& [span, tiles, merged, latest] = CompressedScratch::of_this_thread();
    Query* const results = parts ? &parts[piece * heads + first_head] : merged;
    for (int h = 0; h < own_heads; h += kTileHeads)
      tiles[h / kTileHeads].set(queries + (int64_t{t} * heads + first_head + h) * width,
                                own_heads - h, ring.width, scale * kLog2E);
    const int begin = (piece - starts[t]) * kSpan, total = key_count(t);
    for (int base = begin; base < (parts ? begin + 1 : total); base += kSpan) {
      span.gather(base, total, ring.width, key_at);
      for (int h = 0; h < own_heads; h += kTileHeads) {
        const int count = std::min(kTileHeads, own_heads - h);
        tiles[h / kTileHeads].attend(base == begin ? results + h : latest, count, span, ring.width);
        for (int i = 0; base > begin && i < count; ++i) results[h + i].merge(latest[i], ring.width);
      }
    }
    for (int h = 0; !parts && h < own_heads; ++h) finish(results[h], t, first_head + h);
  });

  if (!parts) return;
  pool.run_rows(tokens * heads, kTileHeads, [&](int i) {
    const int t = i / heads, head = i % heads;
    Query& whole = parts[starts[t] * heads + head];
    for (int piece = starts[t] + 1; piece < starts[t + 1]; ++piece)
      whole.merge(parts[piece * heads + head], ring.width);
    finish(whole, t, head);
  });
}

}  // namespace TAILRACE_SET
