// Log-probabilities and ranks from raw logits. Only the few likeliest tokens are ever sorted.
#pragma once

#include <vector>

#include "sampler.h"

namespace TAILRACE_SET {

// Shares the sampler's `scratch`.
inline void rank(Pool& pool, float* all_out, int out_stride, const float* all_logits, int count,
                 int stride, int vocab, const int32_t* targets, const int32_t* tops,
                 float* scratch) {
  pool.run(count, [&](int i, int thread) {
    if (tops[i] < 0) return;
    const Logits whole{all_logits + int64_t{i} * stride, stride}, ranked{whole.data, vocab};
    const float top = max_lanes(whole.lane_maxima(0, stride));
    const float target = whole.data[std::max(targets[i], 0)];
    f32v sum = {};
    i32v above = {};
    for (int at = 0; at < stride; at += kLanes) sum += exp2((whole.at(at) - top) * kLog2E);
    for (int at = 0; at < vocab; at += kLanes) above -= ranked.at(at) > target;
    const float log_total = std::log(sum_lanes(sum));
    float* out = all_out + int64_t{i} * out_stride;
    *out++ = target - top - log_total;
    *out++ = 1 + sum_lanes(to_float(above));
    // These defaults remain if too few logits are finite.
    for (int place = 0; place < tops[i]; ++place)
      out[2 * place] = 0, out[2 * place + 1] = -kInfinity;
    if (!tops[i] || !std::isfinite(top)) return;

    float* values = scratch + int64_t{thread} * sampler_scratch_floats(vocab);
    const f32v floor = splat(ranked.top_k_floor(tops[i], top, values));
    std::vector<std::pair<float, int>> best;  // Negated, so that the likeliest sorts first.
    for (int at = 0; at < vocab; at += kLanes)
      for (uint32_t hits = lanes_at_least(ranked.at(at), floor); hits; hits &= hits - 1)
        best.emplace_back(-whole.data[at + std::countr_zero(hits)], at + std::countr_zero(hits));
    const auto end = best.begin() + std::min<int64_t>(tops[i], std::ssize(best));
    std::partial_sort(best.begin(), end, best.end());
    for (auto found = best.begin(); found != end; ++found) {
      *out++ = static_cast<float>(found->second);
      *out++ = -found->first - top - log_total;
    }
  });
}

}  // namespace TAILRACE_SET
