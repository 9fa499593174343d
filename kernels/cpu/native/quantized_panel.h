// Multiplies rows of activations by one panel of a checkpoint's quantized matrix, chunk by chunk.
//
// A chunk is unpacked once into a buffer. For one or two rows, codes are instead unpacked in
// registers during the product: FP8 codes here, and integer codes in streamed.h. Both paths do the
// same arithmetic in the same order, so a row's result doesn't depend on the other rows.
#pragma once

#include "chunk_factors.h"
#include "panel.h"

namespace TAILRACE_SET {

constexpr int kStreamedRows = 2;

// A panel and the rows of staged inputs that it multiplies, as one chunk after another.
template <class Input>
struct Chunks {
  const Quantization& format;
  const char* weights;
  const Input* x;
  int64_t x_stride;  // From one chunk to the next.
  int left = format.blocks();

  int blocks() const { return std::min(left, kChunkBlocks); }
  bool last() const { return left <= kChunkBlocks; }
  const char* codes() const { return weights + format.codes_at; }
  void next() { weights += format.chunk_bytes(), x += x_stride, left -= kChunkBlocks; }
};

// Writes one row of a panel's results from its complete totals.
template <int V>
ALWAYS_INLINE void put_totals(Outputs out, int row, const f32v (&totals)[V], const float* bias,
                              float unit) {
  UNROLLED_FOR (int v = 0; v < V; ++v)
    out.put(row, v * kLanes, fma(totals[v], splat(unit), load(bias + v * kLanes)));
}

// A panel's running totals for each row, and where they go once they are complete.
template <int V>
struct Totals {
  f32v values[kBlockRows][V];
  Outputs out;
  const float* bias;
  float unit;

  Totals(int rows, Outputs out, const float* bias, float unit) : out(out), bias(bias), unit(unit) {
    std::memset(values, 0, rows * sizeof values[0]);
  }

  ALWAYS_INLINE void write(int first, int end) const {
    const Outputs to = out;
    for (int r = first; r < end; ++r) put_totals(to, r, values[r], bias, unit);
  }
};

// Prefetches `distance` bytes ahead of a panel, a little at each of the `steps` on a whole chunk.
struct ChunkAhead {
  int distance, stride;
  const char* next = nullptr;

  ChunkAhead(const Quantization& format, int distance, int steps)
      : distance(distance), stride(ceil_div(format.chunk_bytes(), steps)) {}

  void begin(const char* chunk) { next = chunk + distance; }
  ALWAYS_INLINE void step() {
    // Over many rows a step is one line, and a branch taken around it would cost 2%.
    __builtin_prefetch(next, 0, 2);
    for (int at = kCacheLine; __builtin_expect(at < stride, 0); at += kCacheLine)
      __builtin_prefetch(next + at, 0, 2);
    next += stride;
  }
};

// Adds the products of a chunk's block `block`. Groups of `Size` inputs are summed as integers.
template <int Size, int R, class Codes, class Factors>
ALWAYS_INLINE void add_code_block(f32v (&totals)[R][2], const RoundedChunk* x, int block,
                                  const Codes& codes, const Factors& chunk) {
  UNROLLED_FOR (int first = 0; first < kQuads; first += Size / 4) {
    const int subgroup = 2 * block + first / 4;
    i32v sums[R][2];
    UNROLLED_FOR (int r = 0; r < R; ++r)
      sums[r][0] = sums[r][1] = Factors::kBiased ? splat(x[r].biases[subgroup]) : i32v{};
    UNROLLED_FOR (int q = first; q < first + Size / 4; ++q) {
      const i32v w[2] = {codes.quad(q, 0), codes.quad(q, 1)};
      UNROLLED_FOR (int r = 0; r < R; ++r) {
        const i32v quad = splat(x[r].quads[kQuads * block + q]);
        UNROLLED_FOR (int v = 0; v < 2; ++v) sums[r][v] = quad_dot(sums[r][v], w[v], quad);
      }
    }
    UNROLLED_FOR (int r = 0; r < R; ++r) {
      const f32v scale = splat(x[r].scales[subgroup]);
      UNROLLED_FOR (int v = 0; v < 2; ++v) {
        if constexpr (Factors::kFolded)
          totals[r][v] = fma(quad_total(sums[r][v], chunk.fine(subgroup, v)), scale, totals[r][v]);
        else
          totals[r][v] = fma(quad_sum(sums[r][v]) * scale, chunk.scale(subgroup, v), totals[r][v]);
      }
    }
  }
}

// Adds the products of a chunk of `blocks` to `totals`.
template <int R, int Size, class Factors>
__attribute__((noinline)) void integer_tile(f32v (*totals)[2], const RoundedChunk* x, int blocks,
                                            IntegerCodes<8> codes, const Factors& chunk,
                                            ChunkAhead& later) {
  ChunkAhead ahead = later;
  f32v sums[R][2];
  begin_chunk<Factors>(sums, totals);
  for (int block = 0; block < blocks; ++block, codes.next_block()) {
    ahead.step();
    // The next tile's inputs. A block of rows has more of them than the core's own caches hold.
    constexpr int kShare = R * sizeof *x / kChunkBlocks;
    UNROLLED_FOR (int at = 0; at < kShare; at += kCacheLine)
      __builtin_prefetch(reinterpret_cast<const char*>(x + R) + block * kShare + at);
    add_code_block<Size>(sums, x, block, codes, chunk);
  }
  end_chunk(totals, sums, x, chunk);
  later.next = ahead.next;
}

template <int Size, class Factors, class Codes>
void integer_panel(Totals<2>& totals, Chunks<RoundedChunk> at, int rows, Codes codes) {
  const int passes = ceil_div(rows, kQuantizedRows);
  const int distance = passes == 1 && Codes::kBits == 8 ? kStreamAhead : at.format.chunk_bytes();
  ChunkAhead ahead(at.format, distance, passes * kChunkBlocks);
  i32v unpacked[kChunkBlocks][kQuads][2];
  IntegerCodes<8> bytes(nullptr, at.format);
  Factors factors;
  for (; at.left > 0; at.next()) {
    const int blocks = at.blocks();
    factors.read(at.weights, at.format, blocks);
    ahead.begin(at.weights);
    bytes.block = codes.block = at.codes();
    if constexpr (Codes::kBits < 8) {
      for (int block = 0; block < blocks; ++block, codes.next_block()) {
        UNROLLED_FOR (int i = 0; i < 2 * kQuads; ++i)
          unpacked[block][i / 2][i % 2] = codes.quad(i / 2, i % 2);
      }
      bytes.block = reinterpret_cast<const char*>(unpacked);
    }
    for (int row = 0; row < rows; row += kQuantizedRows)
      with_rows<kQuantizedRows>(rows - row, [&]<int R>() {
        integer_tile<R, Size>(totals.values + row, at.x + row, blocks, bytes, factors, ahead);
        // These stores miss the cache, and the next tile hides the wait.
        if (at.last()) totals.write(row, row + R);
      });
  }
}

// Calls f.operator()<Size>(codes), with the number of inputs that the format sums as integers.
template <class F>
ALWAYS_INLINE void with_summed_codes(const Quantization& format, const F& f) {
  with_integer_codes(nullptr, format, [&]<class Codes>(Codes codes) {
    if constexpr (may_sum_blocks(Codes::kBits)) {
      if (format.sums_blocks()) return f.template operator()<kGroup>(codes);
    }
    f.template operator()<kSubgroup>(codes);
  });
}

inline void multiply_codes(Totals<2>& totals, Chunks<RoundedChunk> at, int rows) {
  with_summed_codes(at.format, [&]<int Size, class Codes>(Codes codes) {
    with_factors<Size, Codes>(at.format, [&]<class Factors>() {
      using Converted = std::conditional_t<Factors::kFolded, FoldedFactors<Factors>, ChunkFactors>;
      integer_panel<Size, Converted>(totals, at, rows, codes);
    });
  });
}

constexpr int kPanelVectors = kPanel / kLanes;

// Calls use(k, v, weights) for each of a chunk's FP8 weights, in order of k.
template <class Use>
ALWAYS_INLINE void for_each_fp8(const Chunks<FloatChunk>& at, ChunkAhead ahead, const Use& use) {
  Multipliers<kPanel> scales;
  scales.read(at.weights, &at.format.factors[0]);
  const char* codes = at.codes();
  ahead.begin(at.weights);
  for (int subgroup = 0, count = 2 * at.blocks(); subgroup < count; ++subgroup) {
    ahead.step();
    f32v scale[kPanelVectors];
    UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
      scale[v] = load(scales.of_subgroup(subgroup) + v * kLanes) * kFp8Unit;
    for (int k = subgroup * kSubgroup; k < (subgroup + 1) * kSubgroup; k += 2) {
      UNROLLED_FOR (int i = 0; i < 2 * kPanelVectors; ++i) {
        const int odd = i / kPanelVectors, v = i % kPanelVectors;
        use(k + odd, v, fp8_codes(codes + k * kPanel, odd, v) * scale[v]);
      }
    }
  }
}

template <int R>
__attribute__((noinline)) void fp8_tile(f32v (*totals)[kPanelVectors], const FloatChunk* x,
                                        const float* weights, int depth, Lookahead ahead) {
  constexpr int V = tile_vectors(R);
  for (int first = 0; first < kPanelVectors; first += V) {
    f32v sums[R][V];
    UNROLLED_FOR (int i = 0; i < R * V; ++i) sums[i / V][i % V] = totals[i / V][first + i % V];
    accumulate(sums, x->values, std::size(x->values), weights + first * kLanes, depth, ahead);
    UNROLLED_FOR (int i = 0; i < R * V; ++i) totals[i / V][first + i % V] = sums[i / V][i % V];
  }
}

inline void add_fp8_panel(f32v (*totals)[kPanelVectors], Chunks<FloatChunk> at, int rows) {
  ChunkAhead ahead(at.format, kStreamAhead, kChunkSubgroups);
  if (rows <= kStreamedRows)
    return with_rows<kStreamedRows>(rows, [&]<int R>() {
      f32v sums[R][kPanelVectors] = {};
      for (; at.left > 0; at.next())
        for_each_fp8(at, ahead, [&](int k, int v, f32v weights) __attribute__((always_inline)) {
          UNROLLED_FOR (int r = 0; r < R; ++r)
            sums[r][v] = fma(splat(at.x[r].values[k]), weights, sums[r][v]);
        });
      UNROLLED_FOR (int i = 0; i < R * kPanelVectors; ++i)
        totals[i / kPanelVectors][i % kPanelVectors] = sums[i / kPanelVectors][i % kPanelVectors];
    });
  alignas(64) float unpacked[kChunk][kPanel];
  const int bytes = at.format.chunk_bytes();
  const int stride = ceil_div(bytes, kChunk * ceil_div(rows, kFloatRows));
  for (ahead.stride = 0; at.left > 0; at.next()) {  // The tiles prefetch instead.
    for_each_fp8(at, ahead, [&](int k, int v, f32v w) { store(unpacked[k] + v * kLanes, w); });
    const char* next = at.weights + bytes;
    for (int row = 0; row < rows; row += kFloatRows, next += stride * kChunk)
      with_rows<kFloatRows>(rows - row, [&]<int R>() {
        fp8_tile<R>(totals + row, at.x + row, unpacked[0], at.blocks() * kGroup, {next, stride});
      });
  }
}

inline void multiply_codes(Totals<kPanelVectors>& totals, Chunks<FloatChunk> at, int rows) {
  add_fp8_panel(totals.values, at, rows);
  totals.write(0, rows);
}

// The inputs are `rows`, at most kBlockRows, of the `capacity` that were staged, from `first` on.
template <int V, class Input>
void multiply_chunks(Outputs out, const char* staged, int capacity, int first, int rows,
                     const Matrix& matrix, int panel) {
  const Quantization& format = matrix.quantization;
  const Input* x = reinterpret_cast<const Input*>(staged) + first;
  Totals<V> totals(rows, out, matrix.bias() + panel * V * kLanes, format.unit);
  multiply_codes(totals, Chunks<Input>{format, matrix.panel<char>(panel), x, capacity}, rows);
}

}  // namespace TAILRACE_SET
