// Writes the paged KV cache and runs causal attention over it, for either kind of cache.
//
// A query's arithmetic depends only on its position. Keys are divided, at fixed positions, into
// spans of kSpan keys and segments of kSegment keys. An online softmax continues from span to span
// within a segment and restarts at each segment. Segments are merged in order, whichever threads
// ran them. A masked key has a weight of exactly zero, so the other queries of a tile change
// nothing.
//
// No block is read that lies wholly behind the windows of a tile's queries.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "float16_cache.h"
#include "int8_cache.h"

namespace TAILRACE_SET {

constexpr int kSegment = 4 * kSpan;
constexpr int kTaskQueries = 48;

// With `shares_cache`, `qkv` holds only queries, and nothing is stored.
template <class Cache>
void store_kv(Pool& pool, Strided qkv, int tokens, int query_heads, Cache cache,
              const int32_t* rows, const int32_t* positions, const int32_t* block_table,
              int table_width, const float* rope, int rotated, const int32_t* rope_rows,
              const float* query_norm, const float* key_norm, const float* value_norm, float eps,
              bool shares_cache) {
  const int dim = cache.head_dim, kv_heads = shares_cache ? 0 : cache.heads;
  // Neighbouring tokens share the cache lines of their keys, so long runs stay on one thread.
  pool.run_rows(tokens, std::clamp(tokens / (2 * pool.threads()), 1, kBlockSize), [&](int t) {
    float* head = qkv[t];
    for (int h = 0; h < query_heads + kv_heads; ++h) {
      if (const float* weight = h < query_heads ? query_norm : key_norm)
        normalize(head + h * dim, head + h * dim, dim, weight, nullptr, eps, false);
      if (rope) rotate_head(head + h * dim, rope + int64_t{rope_rows[t]} * rotated, dim, rotated);
      cache.spread_outliers(head + h * dim);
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
      cache.write(block, h, offset, key, value);
    }
  });
}

// `count` queries of one sequence, in order of position, against segments [begin, end) of its keys.
template <class Cache>
void attend_segments(Query* queries, const typename Cache::Operand* q, int count,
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
          attend_span<R>(parts + at, q + at, cache, blocks, head, base, score_limit);
        });
    } while ((base += kSpan) % kSegment && base < stop);
    for (int at = 0; at < count && parts == later; ++at)
      queries[at].merge(later[at], cache.head_dim);
  }
}

// `window` is the number of keys a query sees, itself included; 0 means all. A `score_limit` of 0
// means no soft cap. `horizons` has the last position that each token sees.
template <class Cache>
void attend(Pool& pool, float* out, Strided qkv, int tokens, int query_heads, Cache cache,
            const int32_t* rows, const int32_t* positions, const int32_t* block_table,
            int table_width, const int32_t* horizons, float scale, int window, const float* sinks,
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
  const int segments = *std::max_element(horizons, horizons + tokens) / kSegment + 1;
  const int pieces = tokens * cache.heads < wanted ? segments : 1;
  const auto first_key = [&](int index) {
    return window ? std::max(0, positions[index / group] + 1 - window) : 0;
  };
  // `parts` holds the partial results. Within a head they are ordered by query, with one for each
  // segment in which that query sees a key.
  std::vector<int> starts(pieces > 1 ? total + 1 : 1);
  for (int i = 0; pieces > 1 && i < total; ++i)
    starts[i + 1] = starts[i] + horizons[i / group] / kSegment + 1 - first_key(i) / kSegment;
  std::unique_ptr<Query[]> parts(pieces > 1 ? new Query[cache.heads * starts.back()] : nullptr);
  const auto parts_of = [&](int head, int index) {
    return std::span(&parts[head * starts.back() + starts[index]],
                     starts[index + 1] - starts[index]);
  };

  pool.run(cache.heads * tasks * pieces, [&](int tile, int) {
    const int piece = tile % pieces, task = tile / pieces % tasks, head = tile / pieces / tasks;
    const int stop = std::min(total, (task + 1) * per_task);
    Query queries[kTaskQueries];
    typename Cache::Operand q[kTaskQueries];

    for (int first = task * per_task, count; first < stop; first += count) {
      const int row = rows[first / group];
      for (count = 0; first + count < stop && rows[(first + count) / group] == row; ++count) {
        queries[count].start(first_key(first + count), horizons[(first + count) / group], dim);
        const float* from = qkv[(first + count) / group] + query_head(head, first + count) * dim;
        q[count].set(from, dim, scale * kLog2E);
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
