// Attention's online softmax, which is the same over every kind of KV cache.
#pragma once

#include "elementwise.h"
#include "rowwise.h"
#include "tile.h"

namespace TAILRACE_SET {

static_assert(kBlockSize == kPanel, "a block of keys is one panel");
constexpr int kSpan = 4 * kBlockSize;
constexpr int kMaxHeadDim = 512;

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

}  // namespace TAILRACE_SET
