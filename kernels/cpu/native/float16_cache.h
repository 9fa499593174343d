// The KV cache in float16, and attention over one span of it.
//
// A slot that the request has not written may hold NaN. Its score is replaced, and its value is
// never read.
#pragma once

#include "slots.h"
#include "softmax.h"

namespace TAILRACE_SET {

// One layer's cache. In a block, each head has its keys as one panel, [head_dim][kBlockSize], then
// its values as panels of kPanel dimensions, [panel][kBlockSize][kPanel].
struct Float16Cache {
  // An odd number of cache lines. Otherwise a tile's queries would share a few cache sets.
  static constexpr int kStride = kMaxHeadDim + 16;

  // A query as `attend_span` multiplies by it.
  struct alignas(64) Operand {
    float values[kStride];

    void set(const float* query, int dim, float scale) {
      for (int i = 0; i < dim; i += kLanes)
        store(values + i, load_some(query + i, dim - i) * scale);
    }
  };

  char* data;
  int64_t block_bytes;
  int heads, head_dim;

  static int head_bytes(int head_dim) {
    return (head_dim + round_up(head_dim, kPanel)) * kBlockSize * sizeof(f16);
  }

  f16* keys(int block, int head) const {
    return reinterpret_cast<f16*>(data + block * block_bytes + head * head_bytes(head_dim));
  }
  f16* values(int block, int head, int dim) const {
    return keys(block, head) + (head_dim + dim / kPanel * kPanel) * kBlockSize + dim % kPanel;
  }

  // Float16 needs no help with outliers.
  void spread_outliers(float*) const {}

  void write(int block, int head, int offset, const float* key, const float* value) const {
    const int dim = head_dim;
    f16* column = keys(block, head) + offset;
    for (int i = 0; i < dim; i += kLanes) {
      f16 lanes[kLanes];
      store(lanes, to_cache(load_some(key + i, dim - i)));
      for (int j = 0; j < std::min(kLanes, dim - i); ++j) column[(i + j) * kBlockSize] = lanes[j];
      store(values(block, head, i) + offset * kPanel, to_cache(load_some(value + i, dim - i)));
    }
  }
};

// R queries of one sequence, in order of position, against the span of keys at `base`.
template <int R>
void attend_span(Query* queries, const Float16Cache::Operand* q, const Float16Cache& cache,
                 const int32_t* blocks, int head, int base, float score_limit) {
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
      accumulate(sums, q->values, Float16Cache::kStride, cache.keys(block_at(key), head) + offset,
                 dim, ahead);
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

}  // namespace TAILRACE_SET
