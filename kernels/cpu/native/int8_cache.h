// The KV cache in int8, and attention over one span of it. kernels/scaled_cache.py describes the
// scales and the rotation.
//
// Codes are never converted to floats. A query, and its weights for a span, are each rounded to
// 16-bit multipliers with a scale of their own, which depends on no other query.
//
// A slot that the request has not written may hold any codes, and NaN for its scales. Its score is
// replaced, and its multiplier is zero.
#pragma once

#include "pair.h"
#include "softmax.h"

namespace TAILRACE_SET {

constexpr float kLargestCacheCode = 127, kLeastPeak = 0x1p-60f;
constexpr int kPairRow = 2 * kPanel;  // The bytes in one row of a panel of pairs.
static_assert(128.0 * kLargestMultiplier * kMaxHeadDim < 0x1p31, "a score fits in 32 bits");

// One layer's cache. In a block, each head has:
// - its keys' scales and its values' scales, each [kBlockSize] float32
// - its keys as one panel, [head_dim / 2][kBlockSize][2 dimensions]
// - its values as panels of kPanel dimensions, [panel][kBlockSize / 2][kPanel][2 tokens]
struct Int8Cache {
  static constexpr int kScaleBytes = 2 * kBlockSize * sizeof(float);

  // A query as `attend_span` multiplies by it. Its size is an odd number of cache lines.
  struct alignas(64) Operand {
    Multiplier values[kMaxHeadDim];
    float unit;

    void set(const float* query, int dim, float scale) {
      f32v top = splat(kLeastPeak);
      for (int i = 0; i < dim; i += kLanes) top = max(top, abs(load_some(query + i, dim - i)));
      const float peak = max_lanes(top), inverse = kLargestMultiplier / peak;
      for (int i = 0; i < dim; i += kLanes)
        store_multipliers(values + i, load_some(query + i, dim - i) * inverse);
      unit = scale / inverse;
    }
  };

  char* data;
  int64_t block_bytes;
  int heads, head_dim;

  static int head_bytes(int head_dim) {
    return kScaleBytes + (round_up(head_dim, 2) + round_up(head_dim, kPanel)) * kBlockSize;
  }

  float* key_scales(int block, int head) const {
    return reinterpret_cast<float*>(data + block * block_bytes + head * head_bytes(head_dim));
  }
  float* value_scales(int block, int head) const { return key_scales(block, head) + kBlockSize; }
  int8_t* keys(int block, int head) const {
    return reinterpret_cast<int8_t*>(key_scales(block, head)) + kScaleBytes;
  }
  int8_t* values(int block, int head, int dim) const {
    const int rows = round_up(head_dim, 2) + dim / kPanel * kPanel;
    return keys(block, head) + rows * kBlockSize + dim % kPanel * 2;
  }

  // The Hadamard rotation of a query or a key, in place.
  void spread_outliers(float* head) const {
    const int dim = head_dim, half = dim / 2, run = half & -half;
    if (dim % 2) return;
    const float gain = 1 / std::sqrt(2.f * run);
    for (int i = 0; i < half; i += kLanes) {
      const f32v a = mix_lanes(load_some(head + i, half - i), run) * gain;
      const f32v b = mix_lanes(load_some(head + half + i, half - i), run) * gain;
      store_some(head + i, a + b, half - i), store_some(head + half + i, a - b, half - i);
    }
    for (int distance = kLanes; distance < run; distance *= 2)
      for (int first = 0; first < dim; first += 2 * distance)
        for (float* at = head + first; at < head + first + distance; at += kLanes) {
          const f32v a = load(at), b = load(at + distance);
          store(at, a + b), store(at + distance, a - b);
        }
  }

  // Neighbouring tokens may be written by other threads, so only this token's bytes are touched.
  void write(int block, int head, int offset, const float* key, const float* value) const {
    const int dim = head_dim;
    int8_t codes[kMaxHeadDim];
    key_scales(block, head)[offset] = encode(codes, key, dim);
    int8_t* to = keys(block, head) + 2 * offset;
    for (int i = 0; i < dim; i += 2) std::memcpy(to + i * kBlockSize, codes + i, 2);

    value_scales(block, head)[offset] = encode(codes, value, dim);
    for (int first = 0; first < dim; first += kPanel) {
      to = values(block, head, first) + offset / 2 * kPairRow + offset % 2;
      for (int i = 0; i < std::min(kPanel, dim - first); ++i) to[2 * i] = codes[first + i];
    }
  }

 private:
  // Writes whole vectors of codes, and returns their scale.
  static float encode(int8_t* codes, const float* from, int dim) {
    const auto finite = [&](int i) {
      return min(max(load_some(from + i, dim - i), splat(-kLargestF16)), splat(kLargestF16));
    };
    f32v top = splat(kLeastPeak);
    for (int i = 0; i < dim; i += kLanes) top = max(top, abs(finite(i)));
    const float scale = max_lanes(top) / kLargestCacheCode;
    for (int i = 0; i < dim; i += kLanes)
      store_low_bytes(codes + i, round_to_int(finite(i) / scale));
    return scale;
  }
};

// sums[r] += the multipliers at x + r * stride, times V vectors' worth of the panel's columns.
// It prefetches as many bytes at `ahead` as it reads.
template <int R, int V>
ALWAYS_INLINE void accumulate_pairs(PairSum (&sums)[R][V], const Multiplier* x, int stride,
                                    const int8_t* panel, int depth, const int8_t* ahead) {
  const Multiplier* end = x + depth;
  do {  // Unrolled, or with a test before it, GCC 12 spills the sums.
    __builtin_prefetch(ahead, 0, 2);
    // As in `accumulate`, the operands of the tile's shorter side stay in registers.
    UNROLLED_FOR (int i = 0; i < R * V; ++i) {
      const int r = R < V ? i % R : i / V, v = R < V ? i / R : i % V;
      sums[r][v] = pair_dot(sums[r][v], load_pairs(panel + 2 * v * kLanes), x + r * stride);
    }
    panel += kPairRows * kPairRow, ahead += kPairRows * 2 * V * kLanes;
  } while ((x += 2 * kPairRows) < end);
}

// Multiplies weights[begin:end] by their values' scales, and rounds them. Returns their unit.
ALWAYS_INLINE float round_weights(Multiplier* to, float* weights, const float* scales, int begin,
                                  int end) {
  f32v top = splat(0x1p-100f);
  for (int i = begin; i < end; i += kLanes) {
    const f32v weight = load(weights + i), scaled = weight > 0 ? weight * load(scales + i) : f32v{};
    store(weights + i, scaled);
    top = max(top, scaled);
  }
  const float peak = max_lanes(top), inverse = kLargestMultiplier / peak;
  for (int i = begin; i < end; i += kLanes) store_multipliers(to + i, load(weights + i) * inverse);
  return peak * (1 / kLargestMultiplier);
}

// R queries of one sequence, in order of position, against the span of keys at `base`.
template <int R>
void attend_span(Query* queries, const Int8Cache::Operand* q, const Int8Cache& cache,
                 const int32_t* blocks, int head, int base, float score_limit) {
  // Integer sums have a short latency, but each product needs a register of its own.
  constexpr int V = std::min(kPanel / kLanes, R <= 2 ? 4 : 2), kWidth = V * kLanes;
  const int dim = cache.head_dim, last = queries[R - 1].last_key - base;
  const int begin = std::max(0, queries[0].first_key - base) / kBlockSize * kBlockSize;
  const int end = std::min(kSpan, last + 1), padded_end = round_up(end, kBlockSize);
  if (begin >= end) return;
  const auto block_at = [&](int key) { return blocks[(base + key) / kBlockSize]; };

  // Reading a block's keys prefetches its values, and those the keys of the next span.
  alignas(64) float scores[R][kSpan], value_scales[kSpan];
  for (int key = begin; key < end; key += kBlockSize) {
    const int block = block_at(key);
    for (int offset = 0; offset < kBlockSize; offset += kWidth) {
      PairSum sums[R][V] = {};
      accumulate_pairs(sums, q->values, sizeof *q / sizeof(Multiplier),
                       cache.keys(block, head) + 2 * offset, dim,
                       cache.values(block, head, 0) + offset * dim);
      UNROLLED_FOR (int v = 0; v < V; ++v) {
        const f32v scales = load(cache.key_scales(block, head) + offset + v * kLanes);
        UNROLLED_FOR (int r = 0; r < R; ++r)
          store(&scores[r][key + offset + v * kLanes], pair_total(sums[r][v]) * q[r].unit * scales);
      }
    }
    std::copy_n(cache.value_scales(block, head), kBlockSize, value_scales + key);
    const float* later = cache.key_scales(block_at(std::min(key + kSpan, last)), head);
    UNROLLED_FOR (int i = 0; i < 2 * kBlockSize; i += kCacheLine / sizeof(float))
      __builtin_prefetch(later + i, 0, 2);
  }

  for (int r = 0; score_limit && r < R; ++r)
    cap_scores(scores[r] + begin, padded_end - begin, score_limit);
  alignas(64) Multiplier weights[R][kSpan];
  f32v shrink[R];
  float units[R];
  for (int r = 0; r < R; ++r) shrink[r] = queries[r].weigh(scores[r], base, begin, padded_end);
  for (int r = 0; r < R; ++r)
    units[r] = round_weights(weights[r], scores[r], value_scales, begin, padded_end);

  for (int d = 0; d < dim; d += kWidth) {
    PairSum sums[R][V] = {};
    for (int key = begin; key < end; key += kBlockSize)
      accumulate_pairs(sums, weights[0] + key, kSpan, cache.values(block_at(key), head, d),
                       std::min(kBlockSize, end - key),
                       cache.keys(block_at(std::min(key + kSpan, last)), head) + d * kBlockSize);
    UNROLLED_FOR (int r = 0; r < R; ++r)
      UNROLLED_FOR (int v = 0; v < V; ++v) {
        f32v& output = queries[r].output[d / kLanes + v];
        output = fma(pair_total(sums[r][v]), splat(units[r]), output * shrink[r]);
      }
  }
}

}  // namespace TAILRACE_SET
