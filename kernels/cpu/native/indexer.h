// The indexer of sparse latent attention, which selects the positions that each token attends to.
//
// Tokens are processed a few at a time, so that the scratch doesn't grow with the step. All threads
// score the keys, kStretch keys to a task. The sampler's bisection then finds each token's top-k.
#pragma once

#include <numeric>

#include "latent.h"
#include "sampler.h"

namespace TAILRACE_SET {

constexpr int kMaxIndexDim = 256;
constexpr int kStretch = 1536;

// Fills scores[key] for the keys in [begin, end).
inline void score_stretch(float* scores, int begin, int end, const float* queries,
                          const float* gains, int heads, int dim, const f16* cache,
                          const int32_t* blocks) {
  alignas(64) float panel[kMaxIndexDim][kPanel], keys[kFloatRows][kMaxIndexDim + 16],
      products[kFloatRows][kPanel];
  const auto key_at = [&](int key) {
    return cache + slot_of(blocks, std::min(key, end - 1)) * dim;
  };
  std::fill(scores + begin, scores + end, 0.f);
  for (int first = 0; first < heads; first += kPanel) {
    transpose_queries(panel, queries + first * dim, heads - first, dim, 1);
    f32v own_gains[kPanel / kLanes];
    for (int at = 0; at < kPanel; at += kLanes)
      own_gains[at / kLanes] = load_some(gains + first + at, heads - first - at);
    for (int tile = begin; tile < end; tile += kFloatRows) {
      for (int r = 0; r < kFloatRows; ++r)
        widen_row(keys[r], key_at(tile + r), dim, key_at(tile + r + kFloatRows));
      score_keys(products, keys, panel, dim);
      for (int r = 0; r < std::min(kFloatRows, end - tile); ++r) {
        f32v sum = {};
        UNROLLED_FOR (int at = 0; at < kPanel; at += kLanes)
          sum = fma(max(load(products[r] + at), f32v{}), own_gains[at / kLanes], sum);
        scores[tile + r] += sum_lanes(sum);
      }
    }
  }
}

// Lists the positions of the `most` highest scores. `count` must exceed `most`, and `scores` must
// have room for one more vector after its end.
inline void list_best(int32_t* out, int most, float* scores, int count) {
  for (int i = 0; i < count; i += kLanes)  // Replaces any NaN.
    store(scores + i, max(load(scores + i), splat(Logits::kLowest)));
  store(scores + count, splat(-kInfinity));
  const float floor =
      cutoff(scores, nullptr, count, Logits::kLowest, kInfinity, static_cast<float>(most));
  i32v above = {};
  for (int i = 0; i < count; i += kLanes) above -= load(scores + i) > floor;
  int ties = most - static_cast<int>(sum_lanes(to_float(above)));
  for (int i = 0; i < count; i += kLanes)
    for (uint32_t hits = lanes_at_least(load(scores + i), splat(floor)); hits; hits &= hits - 1)
      if (const int key = i + std::countr_zero(hits); scores[key] > floor || ties-- > 0)
        *out++ = key;
}

inline int index_scratch_floats(int longest) { return round_up(longest, kLanes) + kLanes; }

// `scratch` has a part for each thread. No position from `longest` on is searched.
inline void index_keys(Pool& pool, int32_t* out, int most, const float* queries, const float* gains,
                       int tokens, int heads, const f16* cache, int dim, const int32_t* rows,
                       const int32_t* positions, const int32_t* block_table, int table_width,
                       int longest, float* scratch) {
  const int64_t part = index_scratch_floats(longest);
  const auto searched = [&](int64_t t) {
    const int length = std::min(positions[t] + 1, longest);
    return length > most ? length : 0;
  };
  for (int64_t first = 0; first < tokens; first += pool.threads()) {
    const int count = static_cast<int>(std::min<int64_t>(pool.threads(), tokens - first));
    int stretches = 0;
    for (int i = 0; i < count; ++i)
      stretches = std::max(stretches, ceil_div(searched(first + i), kStretch));
    pool.run(count * stretches, [&](int task, int) {
      const int64_t i = task / stretches, t = first + i;
      const int begin = task % stretches * kStretch, end = std::min(begin + kStretch, searched(t));
      if (begin < end)
        score_stretch(scratch + i * part, begin, end, queries + t * heads * dim, gains + t * heads,
                      heads, dim, cache, block_table + int64_t{rows[t]} * table_width);
    });
    pool.run(count, [&](int i, int) {
      const int64_t t = first + i;
      if (searched(t)) list_best(out + t * most, most, scratch + i * part, searched(t));
      else std::iota(out + t * most, out + t * most + std::min(positions[t] + 1, most), 0);
    });
  }
}

}  // namespace TAILRACE_SET
