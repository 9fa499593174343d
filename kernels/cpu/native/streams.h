// Hyper-connections, which read and write a residual of several streams. kernels/streams.py has
// their formulas.
//
// A token's streams are cut at fixed places into pieces, whose products with the weights are summed
// in order. Threads can then share the weights of a single token, and no bit depends on the batch.
#pragma once

#include <memory>

#include "elementwise.h"

namespace TAILRACE_SET {

constexpr int kMaxStreams = 8;
constexpr int kStreamPiece = 1024;
// A tile is this many tokens by this many rows of weights.
constexpr int kStreamTokens = kLanes == 16 ? 4 : 2, kStreamRows = 4;

// For each of R tokens, writes its products with `count` rows of weights, and then with itself.
template <int R>
void project_piece(Strided out, Strided x, Strided weight, int count, int depth) {
  const int whole = depth / kLanes * kLanes;
  const auto along_depth = [&](const auto& step) __attribute__((always_inline)) {
    for (int i = 0; i < whole; i += kLanes) step(i, kLanes);
    if (whole < depth) step(whole, depth - whole);
  };
  for (int first = 0; first < count; first += kStreamRows) {
    const float *rows[kStreamRows], *later[kStreamRows];
    UNROLLED_FOR (int j = 0; j < kStreamRows; ++j) {
      rows[j] = weight[std::min(first + j, count - 1)];
      // After the last rows comes the next piece of the first ones.
      const int next = first + kStreamRows + j;
      later[j] = next < count ? weight[next] : weight[std::min(j, count - 1)] + depth;
    }
    f32v sums[R][kStreamRows] = {};
    along_depth([&](int i, int lanes) __attribute__((always_inline)) {
      f32v inputs[R];
      UNROLLED_FOR (int r = 0; r < R; ++r) inputs[r] = load_some(x[r] + i, lanes);
      UNROLLED_FOR (int j = 0; j < kStreamRows; ++j) {
        __builtin_prefetch(later[j] + i, 0, 2);
        const f32v w = load_some(rows[j] + i, lanes);
        UNROLLED_FOR (int r = 0; r < R; ++r) sums[r][j] = fma(inputs[r], w, sums[r][j]);
      }
    });
    UNROLLED_FOR (int j = 0; j < kStreamRows; ++j)
      UNROLLED_FOR (int r = 0; r < R; ++r)
        out[r][std::min(first + j, count - 1)] = sum_lanes(sums[r][j]);
  }
  f32v squares[R] = {};
  along_depth([&](int i, int lanes) __attribute__((always_inline)) {
    UNROLLED_FOR (int r = 0; r < R; ++r) {
      const f32v v = load_some(x[r] + i, lanes);
      squares[r] = fma(v, v, squares[r]);
    }
  });
  UNROLLED_FOR (int r = 0; r < R; ++r) out[r][count] = sum_lanes(squares[r]);
}

// Divides each of the n lines of a square matrix by its sum plus `eps`. Lines start `between`
// apart, and their elements lie `along` apart.
inline void balance(f32v* matrix, int n, int between, int along, float eps) {
  for (f32v* line = matrix; line < matrix + n * between; line += between) {
    f32v sum = line[0];
    for (int i = 1; i < n; ++i) sum += line[i * along];
    const f32v inverse = 1.f / (sum + eps);
    for (int i = 0; i < n; ++i) line[i * along] *= inverse;
  }
}

// Turns the logits of `comb` into a nearly doubly stochastic matrix. Each lane is a token.
inline void sinkhorn(f32v* comb, int n, float eps, int iterations) {
  for (f32v* row = comb; row < comb + n * n; row += n) {
    f32v top = row[0];
    for (int i = 1; i < n; ++i) top = max(top, row[i]);
    for (int i = 0; i < n; ++i) row[i] = exp2((row[i] - top) * kLog2E);
  }
  balance(comb, n, n, 1, 0);
  for (int i = 0; i < n * n; ++i) comb[i] += eps;
  balance(comb, n, 1, n, eps);
  for (int i = 1; i < iterations; ++i) balance(comb, n, n, 1, eps), balance(comb, n, 1, n, eps);
}

inline void sum_streams(float* out, const float* streams, const float* weights, int n, int hidden) {
  for (int i = 0, left = hidden; left > 0; i += kLanes, left -= kLanes) {
    f32v sum = {};
    for (int s = 0; s < n; ++s)
      sum = fma(splat(weights[s]), load_some(streams + s * hidden + i, left), sum);
    store_some(out + i, sum, left);
  }
}

// Without `gates`, the weight has only n rows.
inline void read_streams(Pool& pool, float* out, float* gates, Strided streams, int tokens, int n,
                         int hidden, Strided weight, const float* scales, const float* biases,
                         float norm_eps, float eps, int iterations) {
  constexpr int kTaskTokens = 16;
  const int width = n * hidden, count = gates ? (2 + n) * n : n;
  const int pieces = ceil_div(width, kStreamPiece), each = count + 1;
  const std::unique_ptr<float[]> memory(new float[int64_t{tokens} * pieces * each]);
  const Strided products{memory.get(), pieces * each};  // [tokens][pieces][each]
  pool.run(ceil_div(tokens, kTaskTokens) * pieces, [&](int task, int) {
    const int piece = task % pieces, at = piece * kStreamPiece, first = task / pieces * kTaskTokens;
    for (int t = first; t < std::min(tokens, first + kTaskTokens); t += kStreamTokens)
      with_rows<kStreamTokens>(tokens - t, [&]<int R>() {
        project_piece<R>({products[t] + piece * each, products.stride},
                         {streams[t] + at, streams.stride}, weight.from_column(at), count,
                         std::min(kStreamPiece, width - at));
      });
  });

  const int per_task = std::clamp(tokens / pool.threads(), 1, kLanes);
  pool.run(ceil_div(tokens, per_task), [&](int task, int) {
    const int64_t first = task * per_task, own = std::min<int64_t>(per_task, tokens - first);
    f32v z[(2 + kMaxStreams) * kMaxStreams + 1];  // Each lane is a token.
    std::fill_n(z, each, f32v{});
    for (int lane = 0; lane < own; ++lane)
      for (int i = 0; i < each; ++i) {
        float sum = 0;
        for (int piece = 0; piece < pieces; ++piece)
          sum += products[first + lane][piece * each + i];
        z[i][lane] = sum;
      }
    const f32v inverse_rms = 1.f / sqrt(z[count] / static_cast<float>(width) + norm_eps);
    for (int i = 0; i < count; ++i) z[i] = z[i] * inverse_rms * scales[i] + biases[i];
    for (int i = 0; i < n; ++i) z[i] = sigmoid(z[i]) + eps;
    if (gates) {
      for (int i = n; i < 2 * n; ++i) z[i] = 2.f * sigmoid(z[i]);
      sinkhorn(z + 2 * n, n, eps, iterations);
    }
    for (int lane = 0; lane < own; ++lane) {
      float pre[kMaxStreams];
      for (int i = 0; i < n; ++i) pre[i] = z[i][lane];
      for (int i = n; i < count; ++i) gates[(first + lane) * (count - n) + i - n] = z[i][lane];
      sum_streams(out + (first + lane) * hidden, streams[first + lane], pre, n, hidden);
    }
  });
}

// Mixes kLanes columns of one token's N streams, which lie `hidden` apart.
template <int N>
ALWAYS_INLINE void mix_columns(float* streams, int hidden, f32v delta, const float* gates) {
  f32v before[N];
  UNROLLED_FOR (int s = 0; s < N; ++s) before[s] = load(streams + s * hidden);
  for (int j = 0; j < N; ++j) {
    f32v sum = delta * gates[j];
    UNROLLED_FOR (int s = 0; s < N; ++s) sum = fma(splat(gates[(1 + s) * N + j]), before[s], sum);
    store(streams + j * hidden, sum);
  }
}

inline void write_streams(Pool& pool, Strided streams, Strided delta, Strided gates, int tokens,
                          int n, int hidden) {
  const int whole = hidden / kLanes * kLanes, left = hidden - whole;
  pool.run_rows(tokens, ceil_div(kTaskFloats, n * hidden), [&](int t) {
    float *own = streams[t], tail[kMaxStreams][kLanes] = {};
    for (int s = 0; left && s < n; ++s) std::copy_n(own + s * hidden + whole, left, tail[s]);
    with_rows<kMaxStreams>(n, [=, &tail, added = delta[t], mixing = gates[t]]<int N>() {
      for (int i = 0; i < whole; i += kLanes)
        mix_columns<N>(own + i, hidden, load(added + i), mixing);
      if (left) mix_columns<N>(tail[0], kLanes, load_some(added + whole, left), mixing);
    });
    for (int s = 0; left && s < n; ++s) std::copy_n(tail[s], left, own + s * hidden + whole);
  });
}

}  // namespace TAILRACE_SET
