// Multiplies rows of activations by one panel (a strip of output columns) of a packed matrix. This
// is the unit of work of every matrix product.
#pragma once

#include "matrix.h"
#include "quad.h"

namespace TAILRACE_SET {

// A multiple of every tile height, and few enough rows that their inputs stay in the CPU's cache.
constexpr int kBlockRows = 132;

// The prefetch distance in bytes, when the weights are read in a single pass. On Zen 3, a distance
// of 4 KB loses an eighth of the bandwidth. On Zen 5, the first of AMD's with VP2INTERSECT, it
// gains as much for narrow codes.
#if defined(__x86_64__)
inline const int kStreamAhead =
    (__builtin_cpu_init(), __builtin_cpu_is("amd") && !__builtin_cpu_supports("avx512vp2intersect"))
        ? 1024
        : 4096;
#else
constexpr int kStreamAhead = 4096;
#endif

// Over many rows of float32 weights, a tile that spans the whole panel loads less for each
// multiply. On Zen 3 that is 2 to 4% faster. It reads the panel twice as often, which Intel's
// slower L2 may not keep up with.
#if defined(TAILRACE_AVX2)
inline const bool kPrefersWideTiles = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
constexpr bool kPrefersWideTiles = false;
#endif
constexpr int kWideTileRows = kFloatRows / 2;

// kLanes groups of one row of activations. Chunks are laid out [row tile][chunk][row in the tile].
struct Int8Chunk {
  int32_t codes[kQuads * kLanes];
  int32_t biases[kLanes];
  float scales[kLanes];

#if defined(TAILRACE_I8MM)  // Its matrix instruction reads a group's quads together.
  const int32_t& quad(int q, int group) const { return codes[group * kQuads + q]; }
  ALWAYS_INLINE void set_quads(int q, u32v quads) {
    UNROLLED_FOR (int group = 0; group < kLanes; ++group) codes[group * kQuads + q] = quads[group];
  }
#else
  const int32_t& quad(int q, int group) const { return codes[q * kLanes + group]; }
  ALWAYS_INLINE void set_quads(int q, u32v quads) { store(codes + q * kLanes, quads); }
#endif
};

constexpr int chunk_count(int k) { return ceil_div(group_count(k), kLanes); }

inline int64_t quantized_bytes(int rows, int k) {
  return int64_t{round_up(rows, kInt8Rows)} * chunk_count(k) * sizeof(Int8Chunk);
}

inline Int8Chunk* chunks_of_row(void* scratch, int row, int k) {
  const int within = row % kInt8Rows;
  return static_cast<Int8Chunk*>(scratch) + int64_t{row - within} * chunk_count(k) + within;
}

// `groups` must already be rotated.
ALWAYS_INLINE void quantize_groups(Int8Chunk& to, const Groups& groups) {
  const f32v scale = groups.scale<true>(), inverse = 1.f / scale;
  i32v sums[2] = {};
  for (int q = 0; q < kQuads; ++q) to.set_quads(q, groups.quad(q, inverse, sums));
  store(to.biases, quad_bias(sums[0], sums[1]));
  store(to.scales, scale);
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
    quantize_groups(*to, groups);
  }
}

// The input rows of a product: floats, or quantized if the matrix is int8.
struct Inputs {
  const float* floats;
  int64_t stride;
  void* quantized;

  // `row` is a multiple of kInt8Rows.
  Inputs from(int row, int k) const {
    return {floats + row * stride, stride, quantized ? chunks_of_row(quantized, row, k) : nullptr};
  }
};

// The destination of a panel's results. Columns from `columns` on are padding, and are not stored.
struct Outputs {
  float* data;
  int64_t stride;
  int columns;

  Outputs from(int row) const { return {data + row * stride, stride, columns}; }
  ALWAYS_INLINE void put(int row, int column, f32v v) const {
    store_some(data + row * stride + column, v, columns - column);
  }
};

// Stores the sums of a panel's columns from `offset` on.
template <int R, int V>
ALWAYS_INLINE void put_floats(Outputs out, const f32v (&sums)[R][V], int offset,
                              const Matrix& matrix, int panel) {
  UNROLLED_FOR (int v = 0; v < V; ++v) {
    const int column = offset + v * kLanes;
    const f32v bias = load(matrix.bias() + panel * kPanel + column);
    UNROLLED_FOR (int r = 0; r < R; ++r) out.put(r, column, sums[r][v] + bias);
  }
}

template <int R, class W, class Ahead>
__attribute__((noinline)) void float_tile(Outputs out, const float* x, int64_t x_stride,
                                          const Matrix& matrix, int panel, Ahead ahead) {
  constexpr int V = tile_vectors(R);
  for (int offset = 0; offset < kPanel; offset += V * kLanes) {
    f32v sums[R][V] = {};
    accumulate(sums, x, x_stride, matrix.panel<W>(panel) + offset, matrix.k, ahead);
    put_floats(out, sums, offset, matrix, panel);
  }
}

// Adds the products of group `g` of a chunk.
template <int R>
ALWAYS_INLINE void add_int8_block(f32v (&totals)[R][2], const Int8Chunk* x, int g,
                                  const Int8Block& block) {
  i32v sums[R][2];
  UNROLLED_FOR (int r = 0; r < R; ++r) sums[r][0] = sums[r][1] = splat(x[r].biases[g]);
  UNROLLED_FOR (int q = 0; q < kQuads; ++q) {
    const i32v w[2] = {load<i32v>(block.quads[q]), load<i32v>(block.quads[q] + kLanes)};
    UNROLLED_FOR (int r = 0; r < R; ++r) {
      const i32v quad = splat(x[r].quad(q, g));
      UNROLLED_FOR (int v = 0; v < 2; ++v) sums[r][v] = quad_dot(sums[r][v], w[v], quad);
    }
  }
  const QuadScale scales[2] = {quad_scale(block.scales), quad_scale(block.scales + kLanes)};
  UNROLLED_FOR (int r = 0; r < R; ++r) {
    const f32v scale = splat(x[r].scales[g]);
    UNROLLED_FOR (int v = 0; v < 2; ++v)
      totals[r][v] = fma(quad_total(sums[r][v], scales[v]), scale, totals[r][v]);
  }
}

template <int R>
ALWAYS_INLINE void put_int8(Outputs out, const f32v (&totals)[R][2], const Matrix& matrix,
                            int panel) {
  UNROLLED_FOR (int v = 0; v < 2; ++v) {
    const int column = panel * kInt8Panel + v * kLanes;
    const f32v unit = load(matrix.units() + column), bias = load(matrix.bias() + column);
    UNROLLED_FOR (int r = 0; r < R; ++r) out.put(r, v * kLanes, fma(totals[r][v], unit, bias));
  }
}

template <int R, int Lines>
void int8_tile(Outputs out, const Int8Chunk* x, const Matrix& matrix, int panel, Lookahead ahead) {
  const Int8Block* block = matrix.panel<Int8Block>(panel);
  f32v totals[R][2] = {};
  for (int left = group_count(matrix.k); left > 0; left -= kLanes, x += kInt8Rows) {
    for (int g = 0, count = std::min(left, kLanes); g < count; ++g, ++block) {
      ahead.step<Lines>();
      add_int8_block(totals, x, g, *block);
    }
  }
  put_int8(out, totals, matrix, panel);
}

// Runs tile<R>(row, ahead) over `rows`. Each tile must step its Lookahead `steps` times.
template <int TileRows, class Tile>
ALWAYS_INLINE void for_each_pass(const Matrix& matrix, int panel, int rows, int steps,
                                 const Tile& tile) {
  // A single pass streams the weights. With several passes, each prefetches a part of the next
  // panel, so that memory stays busy while they multiply from the cache.
  const int passes = ceil_div(rows, TileRows), bytes = static_cast<int>(matrix.panel_bytes());
  const char* next = matrix.panel<char>(panel) + (passes == 1 ? kStreamAhead : bytes);
  const int stride = ceil_div(bytes / steps, passes);
  for (int row = 0; row < rows; row += TileRows, next += stride * steps)
    with_rows<TileRows>(
        rows - row, [&]<int R>() { tile.template operator()<R>(row, Lookahead{next, stride}); });
}

inline void multiply_panel(Outputs out, Inputs x, int rows, const Matrix& matrix, int panel) {
  if (matrix.format == Format::int8) {
    constexpr int kAll = ceil_div(sizeof(Int8Block), kCacheLine), kSome = ceil_div(kAll, 3);
    return for_each_pass<kInt8Rows>(
        matrix, panel, rows, group_count(matrix.k), [&]<int R>(int row, Lookahead ahead) {
          const auto tile =
              ahead.stride > kSome * kCacheLine ? int8_tile<R, kAll> : int8_tile<R, kSome>;
          tile(out.from(row), chunks_of_row(x.quantized, row, matrix.k), matrix, panel, ahead);
        });
  }
  if (kPrefersWideTiles && matrix.format == Format::float32 && rows > 4 * kFloatRows)
    return for_each_pass<kWideTileRows>(
        matrix, panel, rows, matrix.k, [&]<int R>(int row, Lookahead ahead) {
          float_tile<R, float>(out.from(row), x.floats + row * x.stride, x.stride, matrix, panel,
                               ShortLookahead{ahead});
        });
  with_element(matrix.format, [&]<class W>() {
    for_each_pass<kFloatRows>(matrix, panel, rows, matrix.k, [&]<int R>(int row, Lookahead ahead) {
      float_tile<R, W>(out.from(row), x.floats + row * x.stride, x.stride, matrix, panel, ahead);
    });
  });
}

}  // namespace TAILRACE_SET
