// The sampler: the argmax of the filtered logits plus Gumbel noise.
//
// Top-k, top-p and min-p each keep the logits at or above some cutoff, so the three come down to
// one number, found by bisection over a short list of candidates. Nothing is sorted.
#pragma once

#include <span>

#include "rowwise.h"

namespace TAILRACE_SET {

constexpr int kNoToken = -1;
constexpr int kPenalized = 1, kBiased = 2;

template <class T>
ALWAYS_INLINE T mix(T x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Gumbel noise that depends only on (stream, position, token). kernels/reference/sampler.py is its
// reference.
struct Noise {
  uint32_t first, second;

  Noise(uint64_t stream, uint32_t position)
      : first(mix(static_cast<uint32_t>(stream) ^ mix(position + 0x9e3779b9u))),
        second(mix(static_cast<uint32_t>(stream >> 32) + first)) {}

  ALWAYS_INLINE f32v gumbel(i32v tokens) const {
    const u32v bits = mix(mix((u32v)tokens ^ first) + second);
    const f32v u = min((to_float((i32v)(bits >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
    // The winning tokens have small u, so -log(1 - u) must not round it away.
    return -log(u < 0.25f ? twice_atanh(u / (2.f - u)) : -log(1.f - u));
  }
};

// Maps floats to integers in the same order, and back.
constexpr int32_t flip_negative(int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); }
constexpr int32_t rank_of(float value) { return flip_negative(std::bit_cast<int32_t>(value)); }
constexpr float float_at(int64_t rank) {
  return std::bit_cast<float>(flip_negative(static_cast<int32_t>(rank)));
}

// The largest cutoff in [low, high] for which the values at or above it weigh at least `target`.
// Without `weights` each value weighs 1. Both arrays are padded to whole vectors.
inline float cutoff(const float* values, const float* weights, int count, float low, float high,
                    float target) {
  int64_t enough = rank_of(low), most = rank_of(high);
  while (enough < most) {
    const int64_t middle = enough + (most - enough + 1) / 2;
    const float trial = float_at(middle);
    f32v sum = {};
    for (int i = 0; i < count; i += kLanes)
      sum += load(values + i) >= trial ? (weights ? load(weights + i) : splat(1.f)) : f32v{};
    if (sum_lanes(sum) >= target) enough = middle;
    else most = middle - 1;
  }
  return float_at(enough);
}

// One row of logits.
struct Logits {
  static constexpr float kLowest = std::numeric_limits<float>::lowest();

  const float* data;
  int size;

  ALWAYS_INLINE f32v at(int i) const { return load_some(data + i, size - i, -kInfinity); }

  f32v lane_maxima(int begin, int end) const {
    f32v top[4] = {splat(-kInfinity), splat(-kInfinity), splat(-kInfinity), splat(-kInfinity)};
    int i = begin;
    for (; i + 4 * kLanes <= end; i += 4 * kLanes)
      UNROLLED_FOR (int j = 0; j < 4; ++j) top[j] = max(load(data + i + j * kLanes), top[j]);
    for (; i < end; i += kLanes) top[0] = max(at(i), top[0]);
    return max(max(top[0], top[1]), max(top[2], top[3]));
  }

  int first_at_least(float floor) const {
    for (int i = 0; i < size; i += kLanes)
      if (const uint32_t hits = lanes_at_least(at(i), splat(floor)))
        return i + std::countr_zero(hits);
    return kNoToken;
  }

  // Copies out the logits at or above `floor`, and pads them to a whole vector.
  int collect(float* to, float floor) const {
    int count = 0;
    for (int i = 0; i < size; i += kLanes)
      for (uint32_t hits = lanes_at_least(at(i), splat(floor)); hits; hits &= hits - 1)
        to[count++] = data[i + std::countr_zero(hits)];
    store(to + count, splat(-kInfinity));
    return count;
  }

  // Returns the k-th largest logit. The maxima of disjoint stretches are distinct logits, so the
  // k-th largest maximum is a lower bound that leaves little more than k candidates to search.
  float top_k_floor(int k, float top, float* values) const {
    const int stretch = std::max(1, size / 8 / k) * kLanes;
    int count = 0;
    for (int i = 0; i < size; i += stretch, count += kLanes)
      store(values + count, lane_maxima(i, std::min(size, i + stretch)));
    const float rough = cutoff(values, nullptr, count, kLowest, top, static_cast<float>(k));
    return cutoff(values, nullptr, collect(values, rough), rough, top, static_cast<float>(k));
  }

  // Returns the top-p cutoff among the logits at or above `floor`.
  float top_p_floor(float p, float floor, float top, float temperature, float* values,
                    float* weights) const {
    const auto weight = [&](f32v logits) { return exp2((logits - top) / temperature * kLog2E); };
    f32v sum = {};
    for (int i = 0; i < size; i += kLanes) {
      const f32v logits = at(i);
      if (lanes_at_least(logits, splat(floor))) sum += logits >= floor ? weight(logits) : f32v{};
    }
    const float total = sum_lanes(sum);
    // The tokens below this logit together weigh less than the mass that top-p discards.
    const float negligible =
        top + temperature * std::log((1 - p) * total / 2 / static_cast<float>(size));
    floor = std::max(floor, negligible);
    const int count = collect(values, floor);
    for (int i = 0; i < count; i += kLanes) store(weights + i, weight(load(values + i)));
    return cutoff(values, weights, count, floor, top, p * total);
  }

  int noisy_argmax(float floor, float top, float temperature, Noise noise) const {
    float best = -kInfinity;
    int token = kNoToken;
    for (int i = 0; i < size; i += kLanes) {
      const f32v logits = at(i);
      const uint32_t kept = lanes_at_least(logits, splat(floor));
      if (!kept) continue;
      const f32v scores = (logits - top) / temperature + noise.gumbel(lane_indices() + i);
      for (uint32_t hits = kept & lanes_at_least(scores, splat(best)); hits; hits &= hits - 1)
        if (const int lane = std::countr_zero(hits); scores[lane] > best)
          best = scores[lane], token = i + lane;
    }
    return token;
  }
};

// One row's penalties, biases and mask. Each is null where it does not apply.
struct Adjustments {
  const int32_t* counts;
  std::span<const int32_t> drafts;  // Draft tokens are penalized as part of the reply.
  const float* penalties;
  const float* biases;
  const uint32_t* mask;

  // Returns the logits to draw from: `raw` itself, or a copy in `scratch`.
  Logits apply(Logits raw, float* scratch) const {
    if (!counts && !biases && !mask) return raw;
    for (int i = 0; i < raw.size; i += kLanes) {
      f32v x = raw.at(i);
      if (counts) {
        i32v seen = (i32v)load_some(reinterpret_cast<const float*>(counts + i), raw.size - i);
        for (const int32_t draft : drafts) seen += (lane_indices() + i == draft) & 2;
        x = seen > 0 ? (x > 0.f ? x / penalties[0] : x * penalties[0]) : x;
        x -= seen > 1 ? to_float(seen >> 1) * penalties[1] + penalties[2] : f32v{};
      }
      if (biases) x += load_some(biases + i, raw.size - i);
      if (mask) {
        const i32v bits = splat(static_cast<int32_t>(mask[i / 32] >> i % 32));
        x = (bits & splat(1) << lane_indices()) != 0 ? x : splat(-kInfinity);
      }
      store(scratch + i, x);
    }
    return {scratch, raw.size};
  }
};

inline int sampler_scratch_floats(int vocab) { return 3 * (round_up(vocab, kLanes) + kLanes); }

// Commits a sample: updates its row's last token and its counts for penalties.
inline void keep(int token, int64_t row, int32_t* last_tokens, const int32_t* adjustments,
                 int32_t* counts, int vocab) {
  token = std::max(token, 0);
  if (row != kPaddingRow) last_tokens[row] = token;
  if (adjustments[row] & kPenalized) counts[row * vocab + token] += 2;
}

// Without `temperatures`, every row is greedy. With `depths`, the samples are tentative, and
// `masks` has `mask_rows` rows for each depth. `scratch` has a part for each thread.
inline void sample(Pool& pool, int32_t* out, const float* all_logits, int count, int stride,
                   int vocab, const int32_t* picks, const int32_t* rows, const int32_t* positions,
                   const int32_t* tokens, const int32_t* depths, int lead, int32_t* last_tokens,
                   const float* temperatures, const int32_t* top_ks, const float* top_ps,
                   const float* min_ps, const uint64_t* streams, const int32_t* adjustments,
                   const float* penalties, const int32_t* masked_until, int32_t* counts,
                   const float* biases, const uint32_t* masks, int mask_rows, float* scratch) {
  pool.run(count, [&](int i, int thread) {
    const int64_t row = rows[picks[i]], part = sampler_scratch_floats(vocab) / 3;
    const int position = positions[picks[i]], depth = depths ? depths[i] : 0;
    float *values = scratch + 3 * part * thread, *weights = values + part;
    const Adjustments own{adjustments[row] & kPenalized ? counts + row * vocab : nullptr,
                          {tokens + picks[i] + 1 - depth, tokens + picks[i] + 1},
                          penalties + 3 * row,
                          adjustments[row] & kBiased ? biases + row * vocab : nullptr,
                          position < masked_until[row]
                              ? masks + (depth * mask_rows + row) * ceil_div(vocab, 32)
                              : nullptr};
    const Logits logits = own.apply({all_logits + int64_t{i} * stride, vocab}, weights + part);
    const float top = max_lanes(logits.lane_maxima(0, vocab));
    const float temperature = temperatures ? temperatures[row] : 0;
    int token = kNoToken;
    if (std::isfinite(top) && temperature == 0) {
      token = logits.first_at_least(top);
    } else if (std::isfinite(top)) {
      float floor = Logits::kLowest;
      if (top_ks[row] > 0 && top_ks[row] < vocab)
        floor = logits.top_k_floor(top_ks[row], top, values);
      if (top_ps[row] < 1)
        floor = logits.top_p_floor(top_ps[row], floor, top, temperature, values, weights);
      if (min_ps[row] > 0) floor = std::max(floor, top + temperature * std::log(min_ps[row]));
      token = logits.noisy_argmax(floor, top, temperature, Noise(streams[row], position + lead));
    }
    out[i] = token;
    if (!depths) keep(token, row, last_tokens, adjustments, counts, vocab);
  });
}

inline void accept(Pool&, const int32_t* samples, const int32_t* tokens, const int32_t* entry_rows,
                   const int32_t* starts, int entries, int32_t* lengths, int32_t* last_tokens,
                   const int32_t* adjustments, int32_t* counts, int vocab) {
  for (int entry = 0; entry < entries; ++entry) {
    const int row = entry_rows[entry], end = starts[entry + 1];
    for (int t = starts[entry]; t < end && row != kPaddingRow; ++t) {
      keep(samples[t], row, last_tokens, adjustments, counts, vocab);
      if (t + 1 < end && samples[t] != tokens[t + 1]) {
        lengths[row] -= end - t - 1;
        break;
      }
    }
  }
}

}  // namespace TAILRACE_SET
