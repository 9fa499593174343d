// Matrix products: out[rows, n] = x[rows, k] * matrix^T + bias.
#pragma once

#include "matrix.h"
#include "quad.h"

namespace TAILRACE_SET {

constexpr int kBlockRows = 132;  // A multiple of every tile height; its inputs stay near the core.
constexpr int kStreamAhead = 4096;
constexpr int kTileBytes = 32 << 10;

// Runs body(panel, row, count, ahead) over the whole product. The body multiplies `count` rows by
// one panel, and steps its Lookahead `steps` times on the way.
template <int TileRows, class Body>
void for_each_tile(Pool& pool, const Matrix& matrix, int rows, int steps, const Body& body) {
  const int blocks = ceil_div(rows, kBlockRows);
  const int block_rows = round_up(ceil_div(rows, blocks), TileRows);
  const int64_t bytes = matrix.panel_bytes();
  const int per_tile =
      rows > TileRows ? 1 : static_cast<int>(std::max<int64_t>(1, kTileBytes / bytes));
  const int tiles = ceil_div(matrix.panels(), per_tile);

  pool.run(blocks * tiles, [&](int tile, int) {
    const int first = tile / tiles * block_rows, last = std::min(rows, first + block_rows);
    const int passes = ceil_div(last - first, TileRows);
    const int begin = tile % tiles * per_tile, end = std::min(matrix.panels(), begin + per_tile);
    for (int panel = begin; panel < end; ++panel) {
      // One pass streams the weights. Several share the fetching of the next panel between them,
      // so that memory stays busy while they multiply from the cache.
      const char* next = matrix.panel<char>(panel) + (passes == 1 ? kStreamAhead : bytes);
      const int stride = static_cast<int>((bytes / steps + passes - 1) / passes);
      for (int row = first; row < last; row += TileRows, next += stride * steps)
        body(panel, row, std::min(TileRows, last - row), Lookahead{next, stride});
    }
  });
}

template <int R, class W>
void float_tile(float* out, const float* x, const Matrix& matrix, int panel, Lookahead ahead) {
  constexpr int V = tile_vectors(R);
  for (int offset = 0; offset < kPanel; offset += V * kLanes) {
    f32v sums[R][V] = {};
    accumulate(sums, x, matrix.k, matrix.panel<W>(panel) + offset, matrix.k, ahead);
    UNROLLED_FOR (int v = 0; v < V; ++v) {
      const int column = panel * kPanel + offset + v * kLanes;
      const f32v bias = load(matrix.bias() + column);
      UNROLLED_FOR (int r = 0; r < R; ++r)
        store_some(out + int64_t{r} * matrix.n + column, sums[r][v] + bias, matrix.n - column);
    }
  }
}

// kLanes groups of one row of activations. They are laid out [row tile][chunk][row in the tile].
struct Int8Chunk {
  int32_t quads[kQuads][kLanes];
  int32_t biases[kLanes];
  float scales[kLanes];
};

constexpr int chunk_count(int k) { return ceil_div(group_count(k), kLanes); }

inline int64_t linear_scratch_bytes(int rows, int k) {
  return int64_t{round_up(rows, kInt8Rows)} * chunk_count(k) * sizeof(Int8Chunk);
}

inline Int8Chunk* chunks_of_row(void* scratch, int row, int k) {
  const int within = row % kInt8Rows;
  return static_cast<Int8Chunk*>(scratch) + int64_t{row - within} * chunk_count(k) + within;
}

inline void quantize_row(Int8Chunk* to, const float* x, const Matrix& matrix) {
  const int k = matrix.k;
  for (int first = 0; first < group_count(k); first += kLanes, to += kInt8Rows) {
    Groups groups;
    groups.gather(x, k, first);
    if (matrix.damping) {
      Groups factors;
      factors.gather(matrix.damping, k, first);
      for (int i = 0; i < kGroup; ++i) groups.values[i] *= factors.values[i];
    }
    groups.rotate();
    const f32v scale = groups.scale<true>(), inverse = 1.f / scale;
    i32v sums[2] = {};
    for (int q = 0; q < kQuads; ++q) store(to->quads[q], groups.quad(q, inverse, sums));
    store(to->biases, quad_bias(sums[0], sums[1]));
    store(to->scales, scale);
  }
}

template <int R, int Lines>
void int8_tile(float* out, const Int8Chunk* x, const Matrix& matrix, int panel, Lookahead ahead) {
  const Int8Block* block = matrix.panel<Int8Block>(panel);
  f32v totals[R][2] = {};
  for (int left = group_count(matrix.k); left > 0; left -= kLanes, x += kInt8Rows) {
    for (int g = 0, count = std::min(left, kLanes); g < count; ++g, ++block) {
      ahead.step<Lines>();
      i32v sums[R][2];
      UNROLLED_FOR (int r = 0; r < R; ++r) sums[r][0] = sums[r][1] = splat(x[r].biases[g]);
      UNROLLED_FOR (int q = 0; q < kQuads; ++q) {
        const i32v w[2] = {load<i32v>(block->quads[q]), load<i32v>(block->quads[q] + kLanes)};
        UNROLLED_FOR (int r = 0; r < R; ++r) {
          const i32v quad = splat(x[r].quads[q][g]);
          UNROLLED_FOR (int v = 0; v < 2; ++v) sums[r][v] = quad_dot(sums[r][v], w[v], quad);
        }
      }
      const QuadScale scales[2] = {quad_scale(block->scales), quad_scale(block->scales + kLanes)};
      UNROLLED_FOR (int r = 0; r < R; ++r) {
        const f32v scale = splat(x[r].scales[g]);
        UNROLLED_FOR (int v = 0; v < 2; ++v)
          totals[r][v] = fma(quad_total(sums[r][v], scales[v]), scale, totals[r][v]);
      }
    }
  }
  UNROLLED_FOR (int v = 0; v < 2; ++v) {
    const int column = panel * kInt8Panel + v * kLanes;
    const f32v unit = load(matrix.units() + column), bias = load(matrix.bias() + column);
    UNROLLED_FOR (int r = 0; r < R; ++r)
      store_some(out + int64_t{r} * matrix.n + column, fma(totals[r][v], unit, bias),
                 matrix.n - column);
  }
}

inline void int8_linear(Pool& pool, float* out, const float* x, const Matrix& matrix, int rows,
                        void* scratch) {
  const int k = matrix.k;
  pool.run_rows(rows, kInt8Rows, [&](int row) {
    quantize_row(chunks_of_row(scratch, row, k), x + int64_t{row} * k, matrix);
  });
  for_each_tile<kInt8Rows>(
      pool, matrix, rows, group_count(k), [&](int panel, int row, int count, Lookahead ahead) {
        constexpr int kAll = ceil_div(sizeof(Int8Block), kCacheLine), kSome = ceil_div(kAll, 3);
        with_rows<kInt8Rows>(count, [&]<int R>() {
          const auto tile =
              ahead.stride > kSome * kCacheLine ? int8_tile<R, kAll> : int8_tile<R, kSome>;
          tile(out + int64_t{row} * matrix.n, chunks_of_row(scratch, row, k), matrix, panel, ahead);
        });
      });
}

inline void linear(Pool& pool, float* out, const float* x, Matrix matrix, int rows, void* scratch) {
  if (matrix.format == Format::int8) return int8_linear(pool, out, x, matrix, rows, scratch);
  with_element(matrix.format, [&]<class W>() {
    for_each_tile<kFloatRows>(
        pool, matrix, rows, matrix.k, [&](int panel, int row, int count, Lookahead ahead) {
          with_rows<kFloatRows>(count, [&]<int R>() {
            float_tile<R, W>(out + int64_t{row} * matrix.n, x + int64_t{row} * matrix.k, matrix,
                             panel, ahead);
          });
        });
  });
}

}  // namespace TAILRACE_SET
