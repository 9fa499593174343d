// The paged KV cache and causal attention over it.
//
// A query's arithmetic depends only on its position. Keys are divided, at fixed positions, into
// spans of kSpan keys and segments of kSegment keys. An online softmax continues from span to span
// within a segment and restarts at each segment. Segments are merged in order, whichever threads
// ran them. A masked key has a weight of exactly zero, so the other queries of a tile change
// nothing.
//
// A slot that the request has not written may hold NaN. Its score is replaced, and its value is
// never read. Nor is any block that lies wholly behind the windows of a tile's queries.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "elementwise.h"
#include "slots.h"
#include "tile.h"

namespace TAILRACE_SET {

static_assert(kBlockSize == kPanel, "a block of keys is one panel");
constexpr int kSpan = 4 * kBlockSize;
constexpr int kSegment = 4 * kSpan;
constexpr int kMaxHeadDim = 512;
// An odd number of cache lines. Otherwise a tile's queries would share a few cache sets.
constexpr int kQueryStride = kMaxHeadDim + 16;
constexpr int kTaskQueries = 48;

// One layer's cache. In a block, each head has its keys as one panel, [head_dim][kBlockSize], then
// its values as panels of kPanel dimensions, [panel][kBlockSize][kPanel].
struct Cache {
  f16* data;
  int64_t block_stride;
  int heads, head_dim;

  static int head_size(int head_dim) {
    return (head_dim + round_up(head_dim, kPanel)) * kBlockSize;
  }

  f16* keys(int block, int head) const {
    return data + block * block_stride + head * head_size(head_dim);
  }
  f16* values(int block, int head, int dim) const {
    return keys(block, head) + (head_dim + dim / kPanel * kPanel) * kBlockSize + dim % kPanel;
  }
};

// With `shares_cache`, `qkv` holds only queries, and nothing is stored.
inline void store_kv(Pool& pool, Strided qkv, int tokens, int query_heads, Cache cache,
                     const int32_t* rows, const int32_t* positions, const int32_t* block_table,
                     int table_width, const float* rope, const float* query_norm,
                     const float* key_norm, const float* value_norm, float eps, bool shares_cache) {
  const int dim = cache.head_dim, kv_heads = shares_cache ? 0 : cache.heads;
  // Neighbouring tokens share the cache lines of their keys, so long runs stay on one thread.
  pool.run_rows(tokens, std::clamp(tokens / (2 * pool.threads()), 1, kBlockSize), [&](int t) {
    float* head = qkv[t];
    for (int h = 0; h < query_heads + kv_heads; ++h) {
      if (const float* weight = h < query_heads ? query_norm : key_norm)
        normalize(head + h * dim, head + h * dim, dim, weight, nullptr, eps, false);
      if (rope) rotate_head(head + h * dim, rope + int64_t{positions[t]} * dim, dim);
    }
    const int block = block_table[int64_t{rows[t]} * table_width + positions[t] / kBlockSize];
    const int offset = positions[t] % kBlockSize;
    for (int h = 0; h < kv_heads; ++h) {
      const float* key = head + (query_heads + h) * dim;
      const float* value = key + kv_heads * dim;
      float normalized[kMaxHeadDim];
      if (value_norm) {
        normalize(normalized, value, dim, value_norm, nullptr, eps, false);
        value = normalized;
      }
      f16* keys = cache.keys(block, h) + offset;
      for (int i = 0; i < dim; i += kLanes) {
        f16 lanes[kLanes];
        store(lanes, to_cache(load_some(key + i, dim - i)));
        for (int j = 0; j < std::min(kLanes, dim - i); ++j) keys[(i + j) * kBlockSize] = lanes[j];
        store(cache.values(block, h, i) + offset * kPanel, to_cache(load_some(value + i, dim - i)));
      }
    }
  });
}

// The running softmax of one query.
struct Query {
  f32v weight_sum;
  float largest;
  int first_key, last_key;
  alignas(64) f32v output[kMaxHeadDim / kLanes];

  void start(int first, int last, int dim) {
    first_key = first, last_key = last;
    largest = std::numeric_limits<float>::lowest();
    weight_sum = f32v{};
    std::fill_n(output, round_up(dim, kPanel) / kLanes, f32v{});
  }

  // Unlike an assignment, this skips the outputs that a small head leaves unused.
  void copy(const Query& other, int dim) {
    weight_sum = other.weight_sum, largest = other.largest;
    std::copy_n(other.output, ceil_div(dim, kLanes), output);
  }

  // If one of the two has seen no key, the result is exactly the other.
  void merge(const Query& later, int dim) {
    const float now = std::max(largest, later.largest);
    const f32v mine = exp2(splat(largest - now)), theirs = exp2(splat(later.largest - now));
    for (int i = 0; i < ceil_div(dim, kLanes); ++i)
      output[i] = fma(later.output[i], theirs, output[i] * mine);
    largest = now, weight_sum = fma(later.weight_sum, theirs, weight_sum * mine);
  }

  // `sink` is the head's sink, or null.
  void finish(float* to, int dim, const float* sink) const {
    const float sunk = sink ? exp2(splat(std::min(*sink * kLog2E - largest, 100.f)))[0] : 0;
    const float inverse = 1 / (sum_lanes(weight_sum) + sunk);
    for (int i = 0; i < dim; i += kLanes) store_some(to + i, output[i / kLanes] * inverse, dim - i);
  }

  // Turns scores[begin:end] of the span at `base` into weights. Returns the factor by which the
  // output so far must shrink.
  ALWAYS_INLINE f32v weigh(float* scores, int base, int begin, int end) {
    const bool masked = base + begin < first_key || base + end - 1 > last_key;
    f32v top = splat(largest);
    for (int i = begin; i < end; i += kLanes) {
      f32v score = load(scores + i);
      if (masked) {
        const i32v key = lane_indices() + (base + i);
        score = ((key >= first_key) & (key <= last_key)) ? score : splat(-kInfinity);
        store(scores + i, score);
      }
      top = max(top, score);
    }
    const float now = max_lanes(top);
    const f32v shrink = exp2(splat(largest - now));
    f32v sum = weight_sum * shrink;
    for (int i = begin; i < end; i += kLanes) {
      const f32v weight = exp2(load(scores + i) - now);
      store(scores + i, weight);
      sum += weight;
    }
    largest = now, weight_sum = sum;
    return shrink;
  }
};

__attribute__((noinline)) inline void cap_scores(float* scores, int count, float limit) {
  for (int i = 0; i < count; i += kLanes) store(scores + i, soft_cap(load(scores + i), limit));
}

// R queries of one sequence, in order of position, against the span of keys at `base`.
template <int R>
void attend_span(Query* queries, const float* q, const Cache& cache, const int32_t* blocks,
                 int head, int base, float score_limit) {
  constexpr int V = tile_vectors(R);
  const int dim = cache.head_dim;
  const int begin = std::max(0, queries[0].first_key - base) / kBlockSize * kBlockSize;
  const int end = std::min(kSpan, queries[R - 1].last_key + 1 - base);
  if (begin >= end) return;
  const auto block_at = [&](int key) { return blocks[(base + key) / kBlockSize]; };
  // Reading one panel prefetches the next.
  const auto fetch = [](const f16* from) {
    return Lookahead{reinterpret_cast<const char*>(from), kPanel * sizeof(f16)};
  };

  alignas(64) float scores[R][kSpan];
  for (int key = begin; key < end; key += kBlockSize) {
    const int next = key + kBlockSize;
    const Lookahead ahead = fetch(next < end ? cache.keys(block_at(next), head)
                                             : cache.values(block_at(begin), head, 0));
    for (int offset = 0; offset < kBlockSize; offset += V * kLanes) {
      f32v sums[R][V] = {};
      accumulate(sums, q, kQueryStride, cache.keys(block_at(key), head) + offset, dim, ahead);
      UNROLLED_FOR (int r = 0; r < R; ++r)
        UNROLLED_FOR (int v = 0; v < V; ++v)
          store(&scores[r][key + offset + v * kLanes], sums[r][v]);
    }
  }

  for (int r = 0; score_limit && r < R; ++r)
    cap_scores(scores[r] + begin, round_up(end, kBlockSize) - begin, score_limit);
  f32v shrink[R];
  for (int r = 0; r < R; ++r)
    shrink[r] = queries[r].weigh(scores[r], base, begin, round_up(end, kBlockSize));

  for (int d = 0; d < dim; d += V * kLanes) {
    f32v sums[R][V];
    UNROLLED_FOR (int r = 0; r < R; ++r)
      UNROLLED_FOR (int v = 0; v < V; ++v)
        sums[r][v] = queries[r].output[d / kLanes + v] * shrink[r];
    const f16* after =
        d + V * kLanes < dim
            ? cache.values(block_at(begin), head, d + V * kLanes)
            : cache.keys(block_at(std::min(kSpan, queries[R - 1].last_key - base)), head);
    for (int key = begin; key < end; key += kBlockSize) {
      const int next = key + kBlockSize;
      const Lookahead ahead = fetch(next < end ? cache.values(block_at(next), head, d) : after);
      accumulate(sums, scores[0] + key, kSpan, cache.values(block_at(key), head, d),
                 std::min(kBlockSize, end - key), ahead);
    }
    UNROLLED_FOR (int r = 0; r < R; ++r)
      UNROLLED_FOR (int v = 0; v < V; ++v) queries[r].output[d / kLanes + v] = sums[r][v];
  }
}

// `count` queries of one sequence, in order of position, against segments [begin, end) of its keys.
inline void attend_segments(Query* queries, const float (*q)[kQueryStride], int count,
                            const Cache& cache, const int32_t* blocks, int head, int begin, int end,
                            float score_limit) {
  const int first = std::max(begin * kSegment, queries[0].first_key / kSpan * kSpan);
  const int stop = std::min(end * kSegment, queries[count - 1].last_key + 1);
  Query later[kTaskQueries];
  for (int base = first; base < stop;) {
    Query* parts = base == first ? queries : later;
    for (int at = 0; at < count && parts == later; ++at)
      later[at].start(queries[at].first_key, queries[at].last_key, cache.head_dim);
    do {
      for (int at = 0; at < count; at += kFloatRows)
        with_rows<kFloatRows>(count - at, [&]<int R>() {
          attend_span<R>(parts + at, q[at], cache, blocks, head, base, score_limit);
        });
    } while ((base += kSpan) % kSegment && base < stop);
    for (int at = 0; at < count && parts == later; ++at)
      queries[at].merge(later[at], cache.head_dim);
  }
}

// `window` is the number of keys a query sees, itself included; 0 means all. A `score_limit` of 0
// means no soft cap.
inline void attend(Pool& pool, float* out, Strided qkv, int tokens, int query_heads, Cache cache,
                   const int32_t* rows, const int32_t* positions, const int32_t* block_table,
                   int table_width, float scale, int window, const float* sinks,
                   float score_limit) {
  // The queries that share a KV head are numbered token * group + member.
  const int dim = cache.head_dim, group = query_heads / cache.heads, total = tokens * group;
  const int wanted = 4 * pool.threads(), share = std::max(1, total * cache.heads / wanted);
  const int per_task =
      std::min(kTaskQueries, round_up(share, share > kFloatRows ? kFloatRows : group));
  const int tasks = ceil_div(total, per_task);
  const auto query_head = [&](int head, int index) { return head * group + index % group; };
  const auto finish = [&](const Query& query, int head, int index) {
    const int own = query_head(head, index);
    query.finish(out + (int64_t{index / group} * query_heads + own) * dim, dim,
                 sinks ? sinks + own : nullptr);
  };

  // If there are too few queries to keep the threads busy, the keys are split among threads too, by
  // segment (split-KV).
  const int segments = *std::max_element(positions, positions + tokens) / kSegment + 1;
  const int pieces = tokens * cache.heads < wanted ? segments : 1;
  const auto first_key = [&](int index) {
    return window ? std::max(0, positions[index / group] + 1 - window) : 0;
  };
  // `parts` holds the partial results. Within a head they are ordered by query, with one for each
  // segment in which that query sees a key.
  std::vector<int> starts(pieces > 1 ? total + 1 : 1);
  for (int i = 0; pieces > 1 && i < total; ++i)
    starts[i + 1] = starts[i] + positions[i / group] / kSegment + 1 - first_key(i) / kSegment;
  std::unique_ptr<Query[]> parts(pieces > 1 ? new Query[cache.heads * starts.back()] : nullptr);
  const auto parts_of = [&](int head, int index) {
    return std::span(&parts[head * starts.back() + starts[index]],
                     starts[index + 1] - starts[index]);
  };

  pool.run(cache.heads * tasks * pieces, [&](int tile, int) {
    const int piece = tile % pieces, task = tile / pieces % tasks, head = tile / pieces / tasks;
    const int stop = std::min(total, (task + 1) * per_task);
    Query queries[kTaskQueries];
    alignas(64) float q[kTaskQueries][kQueryStride];

    for (int first = task * per_task, count; first < stop; first += count) {
      const int row = rows[first / group];
      for (count = 0; first + count < stop && rows[(first + count) / group] == row; ++count) {
        queries[count].start(first_key(first + count), positions[(first + count) / group], dim);
        const float* from = qkv[(first + count) / group] + query_head(head, first + count) * dim;
        for (int i = 0; i < dim; i += kLanes)
          store(q[count] + i, load_some(from + i, dim - i) * (scale * kLog2E));
      }
      attend_segments(queries, q, count, cache, block_table + int64_t{row} * table_width, head,
                      piece, parts ? piece + 1 : segments, score_limit * kLog2E);
      for (int at = 0; at < count; ++at) {
        const Query& query = queries[at];
        const int own = piece - query.first_key / kSegment;
        if (!parts) finish(query, head, first + at);
        else if (own >= 0 && piece <= query.last_key / kSegment)
          parts_of(head, first + at)[own].copy(query, dim);
      }
    }
  });

  if (!parts) return;
  pool.run_rows(cache.heads * total, kTaskQueries, [&](int i) {
    const std::span<Query> own = parts_of(i / total, i % total);
    for (const Query& later : own.subspan(1)) own[0].merge(later, dim);
    finish(own[0], i / total, i % total);
  });
}

}  // namespace TAILRACE_SET
