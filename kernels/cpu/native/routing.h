// The MoE router, which picks each token's experts. kernels/reference/routing.py is its reference.
#pragma once

#include "elementwise.h"
#include "sampler.h"

namespace TAILRACE_SET {

constexpr int kMaxExperts = 2048;

// Returns the index of the first largest value, and overwrites that value with NaN so that it is
// never taken again. No other value may be NaN.
inline int take_best(float* values, int count) {
  const Logits left{values, count};
  const int best = left.first_at_least(max_lanes(left.lane_maxima(0, count)));
  values[best] = std::numeric_limits<float>::quiet_NaN();
  return best;
}

inline void score_experts(float* scores, Logits logits, bool by_sigmoid) {
  if (by_sigmoid) {
    for (int i = 0; i < logits.size; i += kLanes) store(scores + i, sigmoid(logits.at(i)));
    return;
  }
  const float top = max_lanes(logits.lane_maxima(0, logits.size));
  f32v sum = {};
  for (int i = 0; i < logits.size; i += kLanes) {
    const f32v weight = exp2((logits.at(i) - top) * kLog2E);
    store(scores + i, weight);
    sum += weight;
  }
  const float total = sum_lanes(sum);
  for (int i = 0; i < logits.size; i += kLanes) store(scores + i, load(scores + i) / total);
}

inline void drop_groups(float* ranked, int size, int groups, int kept) {
  float worth[kMaxExperts];
  for (int group = 0; group < groups; ++group) {
    float first = -kInfinity, second = -kInfinity;
    for (const float value : std::span(ranked + group * size, size))
      second = std::max(second, std::min(first, value)), first = std::max(first, value);
    worth[group] = std::isnan(first + second) ? -kInfinity : first + second;
  }
  for (int i = 0; i < kept; ++i) take_best(worth, groups);
  for (int group = 0; group < groups; ++group)
    if (!std::isnan(worth[group])) std::fill_n(ranked + group * size, size, -kInfinity);
}

inline void route(Pool& pool, int32_t* all_choices, float* all_weights, const float* logits,
                  int tokens, int experts, int active, bool sigmoid, bool normalized, float scale,
                  const float* bias, int groups, int kept_groups, const float* gains) {
  pool.run_rows(tokens, 4 * kRowsPerTile, [&](int t) {
    alignas(64) float scores[kMaxExperts], ranked[kMaxExperts];
    score_experts(scores, {logits + int64_t{t} * experts, experts}, sigmoid);
    for (int i = 0; i < experts; i += kLanes) {
      const f32v shift = bias ? load_some(bias + i, experts - i) : f32v{};
      store(ranked + i, max(load(scores + i) + shift, splat(-kInfinity)));  // Replaces any NaN.
    }
    if (kept_groups < groups) drop_groups(ranked, experts / groups, groups, kept_groups);

    int32_t* choices = all_choices + int64_t{t} * active;
    float *weights = all_weights + int64_t{t} * active, total = 1e-20f;
    for (int i = 0; i < active; ++i) total += scores[choices[i] = take_best(ranked, experts)];
    for (int i = 0; i < active; ++i)
      weights[i] =
          scores[choices[i]] / (normalized ? total : 1) * scale * (gains ? gains[choices[i]] : 1);
  });
}

}  // namespace TAILRACE_SET
