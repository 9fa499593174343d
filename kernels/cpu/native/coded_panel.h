// Multiplies rows of activations by one panel (32 outputs) of a trellis-coded matrix.
//
// For one or two rows, the weights are decoded in registers during the product. For more rows, the
// panel is decoded once into a buffer. Both paths see the same levels in the same order, so a row's
// result doesn't depend on the other rows.
#pragma once

#include "panel.h"
#include "trellis.h"

namespace TAILRACE_SET {

constexpr int kFusedRows = 2;
constexpr int kDecodedBlock = kAtom * kAtom;

// A panel's blocks of code, which are contiguous. There is one for each group of inputs.
struct CodedPanel {
  const uint8_t* blocks;
  int count;
  int64_t back;     // Bytes back from a block to its predecessor in the streams.
  int first_ahead;  // The first block that has a predecessor.
};

template <int Bits>
struct FromCode {
  const Tables& tables;
  CodedPanel panel;

  ALWAYS_INLINE Decoder<Bits> open(int g, int output) const {
    const uint8_t* block = panel.blocks + g * Bits * kStreams + 4 * output;
    return {tables, block, g < panel.first_ahead ? kNoBlock : block - panel.back};
  }
};

struct FromBuffer {
  const uint8_t* at;

  ALWAYS_INLINE FromBuffer open(int g, int output) const {
    return {at + g * kDecodedBlock + 4 * output};
  }
  ALWAYS_INLINE i32v quad(int q) const { return load<i32v>(at + q * kStreams); }
};

// Each tile computes two vectors of outputs, starting at `output`. On the a8 path, the decoded
// levels are offset by 128.
template <int R, int Lines, class Source>
__attribute__((noinline)) void a8_tile(Outputs out, const Int8Chunk* x, Source source, int blocks,
                                       int output, Lookahead ahead) {
  uint16_t ones[kLanes];
  std::fill_n(ones, kLanes, 1);
  const QuadScale one = quad_scale(ones);
  f32v totals[R][2] = {};
  for (int first = 0; first < blocks; first += kLanes, x += kInt8Rows) {
    for (int g = 0, count = std::min(blocks - first, kLanes); g < count; ++g) {
      ahead.step<Lines>();
      auto left = source.open(first + g, output), right = source.open(first + g, output + kLanes);
      i32v sums[R][2];
      UNROLLED_FOR (int r = 0; r < R; ++r) sums[r][0] = sums[r][1] = splat(x[r].biases[g]);
      UNROLLED_FOR (int q = 0; q < kQuads; ++q) {
        const i32v w[2] = {left.quad(q), right.quad(q)};
        UNROLLED_FOR (int r = 0; r < R; ++r) {
          const i32v quad = splat(x[r].quad(q, g));
          UNROLLED_FOR (int v = 0; v < 2; ++v) sums[r][v] = quad_dot(sums[r][v], w[v], quad);
        }
      }
      UNROLLED_FOR (int r = 0; r < R; ++r) {
        const f32v scale = splat(x[r].scales[g]);
        UNROLLED_FOR (int v = 0; v < 2; ++v)
          totals[r][v] = fma(quad_total(sums[r][v], one), scale, totals[r][v]);
      }
    }
  }
  UNROLLED_FOR (int r = 0; r < R; ++r) {
    UNROLLED_FOR (int v = 0; v < 2; ++v) out.put(r, output + v * kLanes, totals[r][v]);
  }
}

template <int R, int Lines, class Source>
__attribute__((noinline)) void a16_tile(Outputs out, const float* x, int64_t stride, Source source,
                                        int blocks, int output, Lookahead ahead) {
  f32v sums[R][2] = {};
  for (int g = 0; g < blocks; ++g, x += kGroup) {
    ahead.step<Lines>();
    auto left = source.open(g, output), right = source.open(g, output + kLanes);
    const auto take = [&](int q) __attribute__((always_inline)) {
      const u32v quads[2] = {(u32v)left.quad(q), (u32v)right.quad(q)};
      UNROLLED_FOR (int i = 0; i < 4; ++i) {
        f32v w[2];
        UNROLLED_FOR (int v = 0; v < 2; ++v)
          w[v] = to_float((i32v)(quads[v] << (24 - 8 * i)) >> 24);
        UNROLLED_FOR (int r = 0; r < R; ++r) {
          const f32v factor = splat(x[r * stride + 4 * q + i]);
          UNROLLED_FOR (int v = 0; v < 2; ++v) sums[r][v] = fma(factor, w[v], sums[r][v]);
        }
      }
    };
    if constexpr (std::is_same_v<Source, FromBuffer>) {
      for (int q = 0; q < kQuads; ++q) take(q);
    } else {
      UNROLLED_FOR (int q = 0; q < kQuads; ++q) take(q);
    }
  }
  UNROLLED_FOR (int r = 0; r < R; ++r) {
    UNROLLED_FOR (int v = 0; v < 2; ++v) out.put(r, output + v * kLanes, sums[r][v]);
  }
}

// Runs tiles of up to `Most` rows. Each tile prefetches a part of the memory after the panel.
template <int Bits, int Most, bool A8, class Source>
void coded_tiles(Outputs out, Inputs x, int rows, CodedPanel panel, Source source) {
  constexpr int kBytes = Bits * kStreams, kAcross = kAtom / (2 * kLanes);
  constexpr int kLines = ceil_div(kBytes / kAcross, kCacheLine);
  const int passes = ceil_div(rows, Most) * kAcross, stride = ceil_div(kBytes, passes);
  const char* next = reinterpret_cast<const char*>(panel.blocks) +
                     (passes == 1 ? kStreamAhead : panel.count * kBytes);
  for (int row = 0; row < rows; row += Most) {
    for (int output = 0; output < kAtom; output += 2 * kLanes, next += stride * panel.count) {
      with_rows<Most>(rows - row, [&]<int R>() {
        if constexpr (A8)
          a8_tile<R, kLines>(out.from(row), chunks_of_row(x.quantized, row, panel.count * kGroup),
                             source, panel.count, output, {next, stride});
        else
          a16_tile<R, kLines>(out.from(row), x.floats + row * x.stride, x.stride, source,
                              panel.count, output, {next, stride});
      });
    }
  }
}

// `buffer` has room for the decoded panel.
template <int Bits>
void multiply_coded(Outputs out, Inputs x, int rows, CodedPanel panel, const Tables& tables,
                    uint8_t* buffer) {
  const FromCode<Bits> code{tables, panel};
  if (rows <= kFusedRows) {
    if (x.quantized) return coded_tiles<Bits, kFusedRows, true>(out, x, rows, panel, code);
    return coded_tiles<Bits, kFusedRows, false>(out, x, rows, panel, code);
  }
  const Tables held = tables;  // Without a local copy, every store would reload the tables.
  for (int g = 0; g < panel.count; ++g) {
    for (int output = 0; output < kAtom; output += kLanes) {
      Decoder<Bits> decoder = FromCode<Bits>{held, panel}.open(g, output);
      i32v quads[kQuads];
      UNROLLED_FOR (int q = 0; q < kQuads; ++q) quads[q] = decoder.quad(q);
      UNROLLED_FOR (int q = 0; q < kQuads; ++q)
        store(buffer + g * kDecodedBlock + q * kStreams + 4 * output, quads[q]);
    }
  }
  if (x.quantized) coded_tiles<Bits, kInt8Rows, true>(out, x, rows, panel, FromBuffer{buffer});
  else coded_tiles<Bits, kFloatRows, false>(out, x, rows, panel, FromBuffer{buffer});
}

}  // namespace TAILRACE_SET
