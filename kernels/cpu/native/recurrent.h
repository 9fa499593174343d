// Gated delta nets and Mamba-2. For each token, both update a head's state S [depth][width] by
//
//     S = decay * S + outer(key, update), and then read out query @ S.
//
// A column of S depends on no other, so a task takes one panel of kPanel columns through all the
// tokens of a run. The panel stays in the L1 cache, and crosses memory once. Every sum is one chain
// of multiply-adds in order of depth, so a token's bits don't depend on where its run was split.
//
// A row's state is [head][panel][depth][columns of that panel], in every kernel set.
#pragma once

#include <memory>

#include "elementwise.h"
#include "runs.h"
#include "tile.h"

namespace TAILRACE_SET {

constexpr int kMaxStateDepth = 256;
// The most vectors of a panel's row whose sums stay in registers.
constexpr int kStateVectors = std::min(4, kPanel / kLanes);

// What one token gives one head. Keys and queries are used as they come, and their norms are folded
// into the scales. With r = key @ S before the token (delta nets only):
//     update = value_scale * value - recall_scale * r
//     out = out_scale * (query @ S) + skip * value
struct Factors {
  float decay, value_scale, recall_scale, out_scale;
};

// The operands of either kernel. `shared_by` consecutive heads have the same key and query.
struct Recurrence {
  Strided out, queries, keys, values, state;
  int heads, shared_by, depth, width;
  const Factors* factors;  // [tokens][heads]
  const float* skips;      // [heads], for Mamba-2
};

// sums = key @ S
template <int V>
ALWAYS_INLINE void recall(f32v (&sums)[V], Strided from, const float* key, int depth,
                          Lookahead ahead) {
  f32v own[V] = {};
#pragma GCC unroll 2
  for (int i = 0; i < depth; ++i) {
    ahead.step<1>();
    UNROLLED_FOR (int v = 0; v < V; ++v)
      own[v] = fma(splat(key[i]), load(from[i] + v * kLanes), own[v]);
  }
  UNROLLED_FOR (int v = 0; v < V; ++v) sums[v] = own[v];
}

// The operands and results of one token's pass over V vectors of columns.
template <int V>
struct Pass {
  f32v update[V], outputs[V], recalled[V];

  // Writes the next state to `to`, which may be `from`. With `Recalls`, the same pass computes the
  // next token's key @ S. It is not inlined, so that `update` is read from memory: AVX2 has too few
  // registers for it, and the compiler would spill a sum instead.
  template <bool Recalls, int Lines>
  __attribute__((noinline)) void advance(float* to, const float* from, int64_t stride, int depth,
                                         float decay, const float* key, const float* query,
                                         const float* next_key, Lookahead ahead) {
    f32v read[V] = {}, next[V] = {};
#pragma GCC unroll 2
    for (int i = 0; i < depth; ++i, from += stride, to += stride) {
      if constexpr (Lines > 0) ahead.step<Lines>();
      f32v s[V];
      UNROLLED_FOR (int v = 0; v < V; ++v)
        s[v] = fma(splat(key[i]), update[v], load(from + v * kLanes) * decay);
      const f32v q = splat(query[i]), k = Recalls ? splat(next_key[i]) : f32v{};
      UNROLLED_FOR (int v = 0; v < V; ++v) {
        store(to + v * kLanes, s[v]);
        read[v] = fma(q, s[v], read[v]);
        if constexpr (Recalls) next[v] = fma(k, s[v], next[v]);
      }
    }
    UNROLLED_FOR (int v = 0; v < V; ++v) outputs[v] = read[v], recalled[v] = next[v];
  }
};

ALWAYS_INLINE void prefetch_floats(const float* from, int count) {
  for (int i = 0; i < count; i += kCacheLine / sizeof(float)) __builtin_prefetch(from + i);
}

// Takes `columns` columns of a head, from `column` on, through a run. They fill V vectors, the last
// perhaps in part, and their state is `stored`.
template <bool Delta, int V>
void recur_columns(const Recurrence& r, TokenRun run, int head, int column, int columns,
                   Strided stored) {
  const int depth = r.depth, shared = head / r.shared_by * depth, own = head * r.width + column;
  // The state is in `spare` once it is past the kept tokens, and always if a vector overhangs.
  alignas(64) float spare[kMaxStateDepth * kPanel];
  const bool padded = columns < V * kLanes;
  const int64_t stride = padded ? V * kLanes : stored.stride;
  const float* from = run.fresh || padded ? spare : stored.data;
  if (from == spare) std::fill_n(spare, depth * stride, 0.f);
  for (int i = 0; padded && !run.fresh && i < depth; ++i)
    std::copy_n(stored[i], columns, spare + i * stride);

  // The first and last passes prefetch the next panel: half each, or all if there is only the last.
  constexpr int kLines = Delta ? 1 : 2;
  const char* next_panel = reinterpret_cast<const char*>(stored[depth]);
  Pass<V> pass;
  if constexpr (Delta) {
    recall(pass.recalled, {const_cast<float*>(from), stride}, r.keys[run.first] + shared, depth,
           {next_panel, kCacheLine});
    next_panel += depth * kCacheLine;
  }

  for (int t = run.first; t < run.end; ++t) {
    if (const int later = t + 2; later < run.end) {
      prefetch_floats(r.keys[later] + shared, depth);
      prefetch_floats(r.queries[later] + shared, depth);
      prefetch_floats(r.values[later] + own, columns);
      if (r.out.data) prefetch_floats(r.out[later] + own, columns);
      __builtin_prefetch(r.factors + int64_t{later} * r.heads + head);
    }
    const Factors factors = r.factors[int64_t{t} * r.heads + head];
    const auto value = [&](int v) {
      return load_some(r.values[t] + own + v * kLanes, columns - v * kLanes);
    };
    UNROLLED_FOR (int v = 0; v < V; ++v) {
      pass.update[v] = value(v) * factors.value_scale;
      if constexpr (Delta) pass.update[v] -= pass.recalled[v] * factors.recall_scale;
    }

    float* to = t < run.kept_end && !padded ? stored.data : spare;
    const float *key = r.keys[t] + shared, *query = r.queries[t] + shared;
    if (t + 1 < run.end)
      pass.template advance<Delta, 0>(to, from, stride, depth, factors.decay, key, query,
                                      r.keys[t + 1] + shared, {});
    else
      pass.template advance<false, kLines>(to, from, stride, depth, factors.decay, key, query,
                                           nullptr, {next_panel, kLines * kCacheLine});
    from = to;
    for (int i = 0; padded && t + 1 == run.kept_end && i < depth; ++i)
      std::copy_n(spare + i * stride, columns, stored[i]);

    if (!r.out.data) continue;
    UNROLLED_FOR (int v = 0; v < V; ++v) {
      const f32v y = Delta ? pass.outputs[v] * factors.out_scale
                           : fma(splat(r.skips[head]), value(v), pass.outputs[v]);
      store_some(r.out[t] + own + v * kLanes, y, columns - v * kLanes);
    }
  }
}

template <bool Delta>
void recur(Pool& pool, const Recurrence& r, const std::vector<TokenRun>& runs) {
  const int panels = ceil_div(r.width, kPanel), count = static_cast<int>(runs.size());
  // Each thread starts on one range of tasks. Ordering them by head first gives every thread a
  // share of a long run, and ordering them by run next keeps a thread's reads sequential.
  const int shares = std::min(pool.threads(), r.heads), per_share = ceil_div(r.heads, shares);
  pool.run(shares * count * per_share * panels, [&](int task, int) {
    const int place = task / panels, first = task % panels * kPanel;
    const int head = place / per_share / count * per_share + place % per_share;
    if (head >= r.heads) return;
    const TokenRun run = runs[place / per_share % count];
    const int width = std::min(kPanel, r.width - first);
    float* panel = r.state[run.row] + (int64_t{head} * r.width + first) * r.depth;
    for (int done = 0; done < width; done += kStateVectors * kLanes) {
      const int columns = std::min(kStateVectors * kLanes, width - done);
      with_rows<kStateVectors>(ceil_div(columns, kLanes), [&]<int V>() {
        recur_columns<Delta, V>(r, run, head, first + done, columns, {panel + done, width});
      });
    }
  });
}

// 1 / sqrt(x . x + 1e-6)
inline float inverse_length(const float* x, int size) {
  f32v squares = {};
  for (int i = 0; i < size; i += kLanes) {
    const f32v v = load_some(x + i, size - i);
    squares = fma(v, v, squares);
  }
  return 1 / std::sqrt(sum_lanes(squares) + 1e-6f);
}

inline void delta_rule(Pool& pool, Strided out, Strided qkv, Strided gates, Strided state,
                       int tokens, const int32_t* rows, const int32_t* positions,
                       const int32_t* lengths, bool keep, int key_heads, int heads, int key_dim,
                       int value_dim, const float* rates, const float* step_biases) {
  const auto runs = find_runs(out, heads * value_dim, tokens, rows, positions, lengths, keep);
  const int shared_by = heads / key_heads, key_floats = key_heads * key_dim;
  const Strided keys = qkv.from_column(key_floats), values = keys.from_column(key_floats);
  const auto factors = std::make_unique_for_overwrite<Factors[]>(int64_t{tokens} * heads);
  pool.run_rows(tokens, kRowsPerTile, [&](int t) {
    float key_scale = 0, query_scale = 0;
    for (int first = 0; first < heads; first += kLanes) {
      const auto of_heads = [&](const float* x) { return load_some(x + first, heads - first); };
      const f32v step = softplus(of_heads(gates[t] + heads) + of_heads(step_biases));
      const f32v decay = exp2(of_heads(rates) * step * -kLog2E), beta = sigmoid(of_heads(gates[t]));
      for (int head = first; head < std::min(heads, first + kLanes); ++head) {
        if (head % shared_by == 0) {
          const int at = head / shared_by * key_dim;
          key_scale = inverse_length(keys[t] + at, key_dim);
          query_scale = inverse_length(qkv[t] + at, key_dim) / std::sqrt(1.f * key_dim);
        }
        const float kept = decay[head - first], scale = beta[head - first] * key_scale;
        factors[int64_t{t} * heads + head] = {kept, scale, scale * kept * key_scale, query_scale};
      }
    }
  });
  recur<true>(
      pool,
      {out, qkv, keys, values, state, heads, shared_by, key_dim, value_dim, factors.get(), nullptr},
      runs);
}

inline void scan(Pool& pool, Strided out, Strided xbc, Strided steps, Strided state, int tokens,
                 const int32_t* rows, const int32_t* positions, const int32_t* lengths, bool keep,
                 int groups, int heads, int state_dim, int head_dim, const float* rates,
                 const float* step_biases, const float* skips, float least_step, float most_step) {
  const auto runs = find_runs(out, heads * head_dim, tokens, rows, positions, lengths, keep);
  const Strided b = xbc.from_column(heads * head_dim), c = b.from_column(groups * state_dim);
  const auto factors = std::make_unique_for_overwrite<Factors[]>(int64_t{tokens} * heads);
  pool.run_rows(tokens, 8 * kRowsPerTile, [&](int t) {
    for (int first = 0; first < heads; first += kLanes) {
      const auto of_heads = [&](const float* x) { return load_some(x + first, heads - first); };
      const f32v wanted = softplus(of_heads(steps[t]) + of_heads(step_biases));
      const f32v step = min(splat(most_step), max(splat(least_step), wanted));
      const f32v decay = exp2(of_heads(rates) * step * -kLog2E);
      for (int i = 0; i < std::min(kLanes, heads - first); ++i)
        factors[int64_t{t} * heads + first + i] = {decay[i], step[i], 0, 1};
    }
  });
  recur<false>(
      pool,
      {out, c, b, xbc, state, heads, heads / groups, state_dim, head_dim, factors.get(), skips},
      runs);
}

}  // namespace TAILRACE_SET
