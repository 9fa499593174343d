// Multiplies rows of activations by one panel of a checkpoint's quantized matrix, chunk by chunk.
//
// For one or two rows, codes are unpacked in registers during the product. For more rows, a chunk
// is unpacked once into a buffer. Both paths do the same arithmetic in the same order, so a row's
// result doesn't depend on the other rows.
#pragma once

#include "panel.h"
#include "quantized_inputs.h"

namespace TAILRACE_SET {

constexpr int kStreamedRows = 2;

// Prefetches the weights that follow a chunk, spread over all the steps that work on the chunk.
struct ChunkAhead {
  const char* next;
  int stride;

  ChunkAhead(const char* chunk, int bytes, int steps, bool streamed)
      : next(chunk + (streamed ? kStreamAhead : bytes)), stride(ceil_div(bytes, steps)) {}

  ALWAYS_INLINE void step() {
    for (int at = 0; at < stride; at += kCacheLine) __builtin_prefetch(next + at, 0, 2);
    next += stride;
  }
};

struct ChunkFactors {
  Multipliers scales, offsets;
  int blocks, offset_groups;
};

template <int R, class Codes>
__attribute__((noinline)) void integer_tile(f32v (*out)[2], const RoundedChunk* x, Codes codes,
                                            const ChunkFactors& chunk, ChunkAhead& later) {
  ChunkAhead ahead = later;
  f32v totals[R][2];
  UNROLLED_FOR (int r = 0; r < R; ++r) totals[r][0] = out[r][0], totals[r][1] = out[r][1];
  for (int block = 0; block < chunk.blocks; ++block, codes.next_block()) {
    ahead.step();
    UNROLLED_FOR (int half = 0; half < 2; ++half) {
      const int subgroup = 2 * block + half;
      i32v sums[R][2];
      UNROLLED_FOR (int r = 0; r < R; ++r) sums[r][0] = sums[r][1] = splat(x[r].biases[subgroup]);
      UNROLLED_FOR (int q = 0; q < 4; ++q) {
        const i32v w[2] = {codes.quad(4 * half + q, 0), codes.quad(4 * half + q, 1)};
        UNROLLED_FOR (int r = 0; r < R; ++r) {
          const i32v quad = splat(x[r].quads[4 * subgroup + q]);
          UNROLLED_FOR (int v = 0; v < 2; ++v) sums[r][v] = quad_dot(sums[r][v], w[v], quad);
        }
      }
      const float* scales = chunk.scales.of_subgroup<kInt8Panel>(subgroup);
      UNROLLED_FOR (int r = 0; r < R; ++r) {
        const f32v scale = splat(x[r].scales[subgroup]);
        UNROLLED_FOR (int v = 0; v < 2; ++v)
          totals[r][v] = fma(quad_sum(sums[r][v]) * scale, load(scales + v * kLanes), totals[r][v]);
      }
    }
  }
  for (int g = 0; g < chunk.offset_groups; ++g) {
    const float* offsets = chunk.offsets.values + g * kInt8Panel;
    UNROLLED_FOR (int r = 0; r < R; ++r) {
      UNROLLED_FOR (int v = 0; v < 2; ++v)
        totals[r][v] = fma(-load(offsets + v * kLanes), splat(x[r].sums[g]), totals[r][v]);
    }
  }
  UNROLLED_FOR (int r = 0; r < R; ++r) out[r][0] = totals[r][0], out[r][1] = totals[r][1];
  later = ahead;
}

inline void integer_chunk(f32v (*totals)[2], const RoundedChunk* x, int rows, const char* chunk,
                          int blocks, const Quantization& format) {
  ChunkFactors factors;
  factors.blocks = blocks, factors.offset_groups = 0;
  factors.scales.read<kInt8Panel>(chunk, &format.factors[0]);
  if (format.has_offsets()) {
    factors.offsets.read<kInt8Panel>(chunk, &format.factors[2]);
    factors.offset_groups = ceil_div(2 * blocks, 1 << factors.offsets.shift);
  }
  const char* codes = chunk + format.codes_at;
  const int passes = ceil_div(rows, kQuantizedRows);
  const bool unpacks = format.bits < 8 && rows > kStreamedRows;
  ChunkAhead ahead(chunk, format.codes_at + blocks * format.block_bytes(), passes * blocks,
                   passes == 1 && !unpacks);
  i32v unpacked[kChunkBlocks][kQuads][2];
  if (format.bits < 8) {
    with_integer_codes(codes, format, [&](auto source) {
      if (!unpacks)
        return with_rows<kStreamedRows>(
            rows, [&]<int R>() { integer_tile<R>(totals, x, source, factors, ahead); });
      for (int block = 0; block < blocks; ++block, source.next_block()) {
        UNROLLED_FOR (int i = 0; i < 2 * kQuads; ++i)
          unpacked[block][i / 2][i % 2] = source.quad(i / 2, i % 2);
      }
    });
    if (!unpacks) return;
    codes = reinterpret_cast<const char*>(unpacked);
  }
  const IntegerCodes<8> bytes(codes, format);
  for (int row = 0; row < rows; row += kQuantizedRows)
    with_rows<kQuantizedRows>(rows - row, [&]<int R>() {
      integer_tile<R>(totals + row, x + row, bytes, factors, ahead);
    });
}

constexpr int kPanelVectors = kPanel / kLanes;

// Calls use(k, v, weights) for each of a chunk's FP8 weights, in order of k.
template <class Use>
ALWAYS_INLINE void for_each_fp8(const char* codes, int blocks, const Multipliers& scales,
                                ChunkAhead& ahead, const Use& use) {
  for (int subgroup = 0; subgroup < 2 * blocks; ++subgroup) {
    ahead.step();
    f32v scale[kPanelVectors];
    UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
      scale[v] = load(scales.of_subgroup<kPanel>(subgroup) + v * kLanes) * kFp8Unit;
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

inline void fp8_chunk(f32v (*totals)[kPanelVectors], const FloatChunk* x, int rows,
                      const char* chunk, int blocks, const Quantization& format) {
  Multipliers scales;
  scales.read<kPanel>(chunk, &format.factors[0]);
  const char* codes = chunk + format.codes_at;
  const int bytes = format.codes_at + blocks * format.block_bytes(), depth = blocks * kGroup;
  if (rows <= kStreamedRows) {
    ChunkAhead ahead(chunk, bytes, 2 * blocks, true);
    return with_rows<kStreamedRows>(rows, [&]<int R>() {
      f32v sums[R][kPanelVectors];
      std::memcpy(sums, totals, sizeof sums);
      for_each_fp8(codes, blocks, scales, ahead, [&](int k, int v, f32v weights) {
        UNROLLED_FOR (int r = 0; r < R; ++r)
          sums[r][v] = fma(splat(x[r].values[k]), weights, sums[r][v]);
      });
      std::memcpy(totals, sums, sizeof sums);
    });
  }
  alignas(64) float unpacked[kChunk][kPanel];
  ChunkAhead none(chunk, 0, 1, false);
  for_each_fp8(codes, blocks, scales, none,
               [&](int k, int v, f32v weights) { store(unpacked[k] + v * kLanes, weights); });
  const int stride = ceil_div(bytes, depth * ceil_div(rows, kFloatRows));
  const char* next = chunk + bytes;
  for (int row = 0; row < rows; row += kFloatRows, next += stride * depth)
    with_rows<kFloatRows>(rows - row, [&]<int R>() {
      fp8_tile<R>(totals + row, x + row, unpacked[0], depth, {next, stride});
    });
}

// `x` has at most kBlockRows rows of each chunk, and its chunks are `stride` bytes apart.
template <int V, class Chunk>
void multiply_chunks(Outputs out, const char* x, int64_t stride, int rows, const Matrix& matrix,
                     int panel,
                     void (*add)(f32v (*)[V], const Chunk*, int, const char*, int,
                                 const Quantization&)) {
  const Quantization& format = matrix.quantization;
  f32v totals[kBlockRows][V];
  std::fill_n(totals[0], rows * V, f32v{});
  const char* chunk = matrix.panel<char>(panel);
  for (int left = format.blocks(); left > 0; left -= kChunkBlocks) {
    add(totals, reinterpret_cast<const Chunk*>(x), rows, chunk, std::min(left, kChunkBlocks),
        format);
    chunk += format.chunk_bytes(), x += stride;
  }
  UNROLLED_FOR (int v = 0; v < V; ++v) {
    const f32v bias = load(matrix.bias() + (panel * V + v) * kLanes);
    for (int r = 0; r < rows; ++r)
      out.put(r, v * kLanes, fma(totals[r][v], splat(format.unit), bias));
  }
}

}  // namespace TAILRACE_SET
