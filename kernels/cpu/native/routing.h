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

// Far below zero softplus(x) is e^x, which would underflow long before its root does.
ALWAYS_INLINE f32v sqrt_softplus(f32v x) {
  return x < -20.f ? exp2(x * (kLog2E / 2)) : sqrt(softplus(x));
}

inline void score_experts(float* scores, Logits logits, bool by_sigmoid, bool by_softplus) {
  if (by_softplus) {
    for (int i = 0; i < logits.size; i += kLanes) store(scores + i, sqrt_softplus(logits.at(i)));
    return;
  }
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

// With a `table` of [vocab][active], token t goes to the experts in its row ids[t].
inline void route(Pool& pool, int32_t* all_choices, float* all_weights, const float* logits,
                  int tokens, int experts, int active, bool sigmoid, bool softplus, bool normalized,
                  float scale, const float* bias, int groups, int kept_groups, const float* gains,
                  const int32_t* table, int vocab, const int32_t* ids) {
  pool.run_rows(tokens, 4 * kRowsPerTile, [&](int t) {
    alignas(64) float scores[kMaxExperts], ranked[kMaxExperts];
    score_experts(scores, {logits + int64_t{t} * experts, experts}, sigmoid, softplus);
    int32_t* choices = all_choices + int64_t{t} * active;
    if (table) {
      std::copy_n(table + int64_t{std::clamp(ids[t], 0, vocab - 1)} * active, active, choices);
    } else {
      for (int i = 0; i < experts; i += kLanes) {
        const f32v shift = bias ? load_some(bias + i, experts - i) : f32v{};
        store(ranked + i, max(load(scores + i) + shift, splat(-kInfinity)));  // Replaces any NaN.
      }
      if (kept_groups < groups) drop_groups(ranked, experts / groups, groups, kept_groups);
      for (int i = 0; i < active; ++i) choices[i] = take_best(ranked, experts);
    }

    float *weights = all_weights + int64_t{t} * active, total = 1e-20f;
    for (int i = 0; i < active; ++i) total += scores[choices[i]];
    for (int i = 0; i < active; ++i)
      weights[i] =
          scores[choices[i]] / (normalized ? total : 1) * scale * (gains ? gains[choices[i]] : 1);
  });
}

}  // namespace TAILRACE_SET
