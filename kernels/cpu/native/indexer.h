// The indexer of sparse attention, which selects the keys that each token attends to. A cache with
// a key for each token is `Entries` with a stride of 1.
//
// As in latent.h, each SIMD lane is a head. A key's score doesn't depend on its tile or its task.
#pragma once

#include <numeric>

#include "latent.h"
#include "sampler.h"

namespace TAILRACE_SET {

constexpr int kMaxIndexDim = 256;
constexpr int kStretch = 1536;  // The most keys that share one transposition of the queries.
constexpr int kLineHalves = kCacheLine / sizeof(f16);

// Adds one panel of heads' part of the score to `count` keys' scores, in tiles of R keys by V
// vectors of heads. `keys` lists three tiles more than that, and `scores` has room for them.
template <int R, int V>
__attribute__((noinline)) void score_panel(float* scores, const f16* const* keys, int count,
                                           const float (*panel)[kPanel], const float* gains,
                                           int heads, int dim) {
  constexpr int kStride = kMaxIndexDim + 16;
  alignas(64) float wide[R][kStride];
  for (int tile = 0; tile < count; tile += R, keys += R) {
    f32v gained[kLanes] = {};
    for (int head = 0; head < heads; head += V * kLanes) {
      f32v sums[R][V] = {};
      // A cache line of each key at a time, so that fetching overlaps the arithmetic.
      for (int d = 0; d < dim; d += kLineHalves) {
        const int depth = std::min(kLineHalves, dim - d);
        if (head == 0 && depth == kLineHalves) {
          UNROLLED_FOR (int r = 0; r < R; ++r) {
            __builtin_prefetch(keys[r + 2 * R] + d);
            const f16* from = keys[r] + d;
            UNROLLED_FOR (int i = 0; i < kLineHalves; i += kLanes)
              store(wide[r] + d + i, widen(from + i));
          }
        } else if (head == 0) {
          for (int r = 0; r < R; ++r)
            widen_row(wide[r] + d, keys[r] + d, depth, keys[r + 2 * R] + d);
        }
        accumulate(sums, wide[0] + d, kStride, panel[d] + head, depth, NoLookahead{});
      }
      UNROLLED_FOR (int v = 0; v < V; ++v)
        UNROLLED_FOR (int r = 0; r < R; ++r)
          gained[r] = fma(max(sums[r][v], f32v{}), load(gains + head + v * kLanes), gained[r]);
    }
    store(scores + tile, load(scores + tile) + sum_each(gained));  // Lanes from R on add zero.
  }
}

// Fills scores[key] for the keys in [begin, end), which are at most kStretch.
inline void score_stretch(float* scores, int begin, int end, const float* queries,
                          const float* gains, int heads, const Entries& cache,
                          const int32_t* blocks) {
  const int count = end - begin, dim = cache.width;
  const f16* keys[kStretch + 3 * kLanes];
  for (int i = 0; i < count + 3 * kLanes; ++i)
    keys[i] = cache.at(blocks, std::min(begin + i, end - 1));
  alignas(64) float panel[kMaxIndexDim][kPanel], sums[kStretch + 3 * kLanes];
  std::fill_n(sums, count + 3 * kLanes, 0.f);
  for (int first = 0; first < heads; first += kPanel) {
    const int own = std::min(kPanel, heads - first);
    float own_gains[kPanel] = {};
    std::copy_n(gains + first, own, own_gains);
    transpose_queries(panel, queries + first * dim, own, dim, 1);
    constexpr int kRows = std::min(kFloatRows, kLanes);  // A tile's scores fill one vector.
    const auto score = own <= kLanes ? score_panel<kLanes, 1> : score_panel<kRows, 2>;
    score(sums, keys, count, panel, own_gains, own, dim);
  }
  std::copy_n(sums, count, scores + begin);
}

// How many of the scores are at least `floor`. They are padded to a multiple of four vectors.
inline int count_at_least(const float* scores, int count, float floor) {
  i32v hits[4] = {};
  for (int i = 0; i < count; i += 4 * kLanes)
    UNROLLED_FOR (int v = 0; v < 4; ++v)
      hits[v] = load(scores + i + v * kLanes) >= floor ? hits[v] + 1 : hits[v];
  return static_cast<int>(sum_lanes(to_float(hits[0] + hits[1] + hits[2] + hits[3])));
}

// Lists the positions of the `most` highest scores. `count` must exceed `most`, and `scores` must
// have room for four more vectors after its end.
inline void list_best(int32_t* out, int most, float* scores, int count) {
  for (int i = 0; i < count; i += kLanes)  // Replaces any NaN.
    store(scores + i, max(load(scores + i), splat(Logits::kLowest)));
  std::fill_n(scores + count, 4 * kLanes, -kInfinity);
  // Bisects until exactly `most` scores reach the floor, or only ties keep that from happening.
  int64_t low = rank_of(Logits::kLowest), high = int64_t{rank_of(kInfinity)} + 1;
  int reach_low = count, reach_high = 0;
  while (reach_low > most && high - low > 1) {
    const int64_t middle = low + (high - low) / 2;
    const int reach = count_at_least(scores, count, float_at(middle));
    if (reach >= most) low = middle, reach_low = reach;
    else high = middle, reach_high = reach;
  }
  const float floor = float_at(low);
  int ties = most - reach_high;
  for (int i = 0; i < count; i += kLanes)
    for (uint32_t hits = lanes_at_least(load(scores + i), splat(floor)); hits; hits &= hits - 1)
      if (const int key = i + std::countr_zero(hits); scores[key] > floor || ties-- > 0)
        *out++ = key;
}

inline int index_scratch_floats(int longest) { return round_up(longest, kLanes) + 4 * kLanes; }

// `scratch` has a part for each thread. No position from `longest` on is searched.
inline void index_keys(Pool& pool, int32_t* out, int most, const float* queries, const float* gains,
                       int tokens, int heads, Entries cache, const int32_t* rows,
                       const int32_t* positions, const int32_t* block_table, int table_width,
                       int longest, float* scratch) {
  const int64_t part = index_scratch_floats(longest);
  const auto searched = [&](int64_t t) {
    const int length = cache.seen_from(std::min(positions[t], longest - 1));
    return length > most ? length : 0;
  };
  const auto score = [&](float* scores, int64_t t, int begin, int end) {
    for (end = std::min(end, searched(t)); begin < end; begin += kStretch)
      score_stretch(scores, begin, std::min(end, begin + kStretch),
                    queries + t * heads * cache.width, gains + t * heads, heads, cache,
                    block_table + int64_t{rows[t]} * table_width);
  };
  const auto choose = [&](float* scores, int64_t t) {
    int32_t* own = out + t * most;
    if (searched(t)) list_best(own, most, scores, searched(t));
    else std::iota(own, own + std::min(cache.seen_from(positions[t]), most), 0);
  };

  // A prompt has tokens enough for each thread to take whole ones.
  if (tokens >= 32 * pool.threads())
    return pool.run(tokens, [&](int t, int thread) {
      score(scratch + thread * part, t, 0, longest);
      choose(scratch + thread * part, t);
    });

  // Otherwise all threads score a few tokens at a time, so that the scratch needn't grow.
  for (int first = 0; first < tokens; first += pool.threads()) {
    const int count = std::min(pool.threads(), tokens - first);
    int length = 0;
    for (int i = 0; i < count; ++i) length = std::max(length, searched(first + i));
    if (length) {
      // Stretches are equal, and a multiple of the threads unless they would be very short.
      const int pieces = std::min(round_up(ceil_div(length, kStretch), pool.threads()),
                                  ceil_div(length, kStretch / 8));
      const int stretch = ceil_div(length, pieces);
      pool.run(count * pieces, [&](int task, int) {
        const int i = task / pieces, begin = task % pieces * stretch;
        score(scratch + i * part, first + i, begin, begin + stretch);
      });
    }
    pool.run(count, [&](int i, int) { choose(scratch + i * part, first + i); });
  }
}

}  // namespace TAILRACE_SET
