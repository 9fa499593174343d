// Products of so few rows that reading the weights takes all the time.
//
// A core's hardware prefetcher runs only so far ahead in one stream of memory. So a thread reads
// several panels side by side, a few cache lines of each in turn: two Zen 3 cores read 29 GB/s in
// one stream each, and 45 GB/s in four. Each output gets the same arithmetic as in the tall tiles.
#pragma once

#include "quantized_panel.h"

namespace TAILRACE_SET {

constexpr int kGangSize = 4;
constexpr int kGangRows = 4;

// Where the results of each of a gang's panels go.
using GangOutputs = std::array<Outputs, kGangSize>;

// Panels that are read side by side. They lie `step` apart, so that the gang that starts at the
// next panel continues each stream.
struct Gang {
  int first, step, size;

  int panel(int member) const { return first + member * step; }

  // For results that keep their columns. `all` is the whole matrix's.
  GangOutputs within(Outputs all, int panel_width) const {
    GangOutputs each;
    for (int member = 0; member < size; ++member) {
      const int column = panel(member) * panel_width;
      each[member] = {all.data + column, all.stride, all.columns - column};
    }
    return each;
  }
};

// Divides a matrix's panels into gangs, for a product of `rows` rows.
struct Gangs {
  int panels, count;

  // `wanted` is the number of gangs that keeps all threads busy.
  Gangs(const Matrix& matrix, int rows, int wanted) : panels(matrix.panels()) {
    const int size = streams(matrix, rows) ? std::clamp(panels / wanted, 1, kGangSize) : 1;
    count = ceil_div(panels, size);
  }

  Gang operator[](int index) const { return {index, count, ceil_div(panels - index, count)}; }

  static bool streams(const Matrix& matrix, int rows) {
    if (matrix.paired() && matrix.on_tiles()) return false;
    if (matrix.format != Format::quantized) return rows <= kGangRows;
    return rows <= kStreamedRows && !matrix.quantization.fp8;
  }
};

// Integer products gain a few percent by this. Float ones lose more than that.
template <int Bytes>
ALWAYS_INLINE void prefetch_after(const void* at) {
  UNROLLED_FOR (int line = 0; line < Bytes; line += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(at) + kStreamAhead / 2 + line, 0, 2);
}

template <int R, class W>
__attribute__((noinline)) void stream_floats(const GangOutputs& out, const float* x,
                                             int64_t x_stride, const Matrix& matrix, Gang gang) {
  constexpr int V = tile_vectors(R), kTurn = 16 / sizeof(W), kTiles = kPanelVectors / V;
  f32v totals[kGangSize][kTiles][R][V] = {};
  for (int k = 0; k < matrix.k; k += kTurn) {
    const int depth = std::min(kTurn, matrix.k - k);
    for (int member = 0; member < gang.size; ++member) {
      const W* weights = matrix.panel<W>(gang.panel(member)) + k * kPanel;
      for (int tile = 0; tile < kTiles; ++tile) {
        f32v sums[R][V];
        UNROLLED_FOR (int i = 0; i < R * V; ++i)
          sums[i / V][i % V] = totals[member][tile][i / V][i % V];
        accumulate(sums, x + k, x_stride, weights + tile * V * kLanes, depth, NoLookahead{});
        UNROLLED_FOR (int i = 0; i < R * V; ++i)
          totals[member][tile][i / V][i % V] = sums[i / V][i % V];
      }
    }
  }
  for (int member = 0; member < gang.size; ++member)
    for (int tile = 0; tile < kTiles; ++tile)
      put_floats(out[member], totals[member][tile], tile * V * kLanes, matrix, gang.panel(member));
}

template <int R>
__attribute__((noinline)) void stream_int8(const GangOutputs& out, const Int8Chunk* x,
                                           const Matrix& matrix, Gang gang) {
  const int groups = group_count(matrix.k);
  const Int8Block* blocks = matrix.panel<Int8Block>(gang.first);
  const int64_t step = int64_t{gang.step} * groups;
  f32v totals[kGangSize][R][2] = {};
  for (int left = groups; left > 0; left -= kLanes, x += kInt8Rows)
    for (int g = 0, count = std::min(left, kLanes); g < count; ++g, ++blocks)
      for (int member = 0; member < gang.size; ++member) {
        const Int8Block* block = blocks + member * step;
        prefetch_after<sizeof(Int8Block)>(block);
        add_int8_block(totals[member], x, g, *block);
      }
  for (int member = 0; member < gang.size; ++member)
    put_int8(out[member], totals[member], matrix, gang.panel(member));
}

template <int R, int Size, class Factors, class Codes>
__attribute__((noinline)) void stream_codes(const GangOutputs& out, Chunks<RoundedChunk> at,
                                            Codes codes, const Matrix& matrix, Gang gang) {
  const int64_t step = gang.step * matrix.panel_bytes();
  const int ahead = ceil_div(at.format.chunk_bytes(), kChunkBlocks);
  f32v totals[kGangSize][R][2] = {}, sums[kGangSize][R][2];
  Factors factors[kGangSize];
  for (; at.left > 0; at.next()) {
    const int blocks = at.blocks();
    for (int member = 0; member < gang.size; ++member) {
      factors[member].read(at.weights + member * step, at.format, blocks);
      begin_chunk<Factors>(sums[member], totals[member]);
    }
    for (int block = 0; block < blocks; ++block)
      for (int member = 0; member < gang.size; ++member) {
        prefetch_after<(Codes::kBits + 1) * Codes::kWordBytes>(at.codes() + member * step +
                                                               block * ahead);
        codes.block = at.codes() + member * step + block * Codes::kBits * Codes::kWordBytes;
        add_code_block<Size>(sums[member], at.x, block, codes, factors[member]);
      }
    for (int member = 0; member < gang.size; ++member)
      end_chunk(totals[member], sums[member], at.x, factors[member]);
  }
  for (int member = 0; member < gang.size; ++member) {
    const float* bias = matrix.bias() + gang.panel(member) * kInt8Panel;
    UNROLLED_FOR (int r = 0; r < R; ++r)
      put_totals(out[member], r, totals[member][r], bias, at.format.unit);
  }
}

inline void stream_quantized(const GangOutputs& out, Chunks<RoundedChunk> at, int rows,
                             const Matrix& matrix, Gang gang) {
  with_summed_codes(at.format, [&]<int Size, class Codes>(Codes codes) {
    with_rows<kStreamedRows>(rows, [&]<int R>() {
      with_factors<Size, Codes>(at.format, [&]<class Factors>() {
        stream_codes<R, Size, Factors>(out, at, codes, matrix, gang);
      });
    });
  });
}

}  // namespace TAILRACE_SET
