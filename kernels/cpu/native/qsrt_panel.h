// Multiplies rows of activations by one panel (32 outputs) of a QSRT matrix.
//
// For one row, the weights are decoded a strip at a time during the product. For more, the panel is
// decoded once into a buffer. Both paths sum the same levels in the same order, so a row's result
// doesn't depend on the other rows.
#pragma once

#include "pair.h"
#include "panel.h"
#include "qsrt_code.h"

namespace TAILRACE_SET {

// A strip is multiplied in eight steps. Each takes inputs i and i + 4, and two vectors of outputs.
constexpr int kSteps = kTile / 2;
constexpr int step_input(int step) { return step % 2 + step / 2 % 2 * 8 + step / 4 * 2; }
constexpr int step_symbol(int step, int half) { return step % 4 + half * 4 + step / 4 * 8; }

// Only x86 multiplies pairs of 16-bit integers. On the a8 path, other sets multiply rounded floats.
constexpr bool kIntegerPairs = std::is_integral_v<Multiplier>;

// Rounds a record's width of activations to int8, in place. As integer pairs, element i holds the
// codes of i and i + 4, and the scale takes the unused element 4. Reads 4 floats past the group.
constexpr int kScaleAt = 4;
inline void round_group(float* x) {
  f32v largest = {}, poison = {};
  for (int i = 0; i < kRecord; i += kLanes)
    largest = max(largest, abs(load(x + i))), poison += load(x + i) * 0.f;
  const float scale = std::max(max_lanes(largest) / kLargestCode, 1e-18f) + sum_lanes(poison);
  const auto codes = [&, inverse = 1 / scale](int i) {
    return round_to_int(load(x + i) * inverse);
  };
  for (int i = 0; i < kRecord; i += kLanes) {
    if constexpr (kIntegerPairs) store(x + i, ((u32v)codes(i) & 0xffff) | (u32v)codes(i + 4) << 16);
    else store(x + i, to_float(codes(i)) * scale);
  }
  if constexpr (kIntegerPairs) x[kScaleAt] = scale;
}

// A panel's strips are contiguous. A block is those of 128 inputs, which share a symbol width.
struct QsrtPanel {
  const uint16_t* strips;
  int blocks;
  const uint8_t* bits;
  int bits_step;  // 0 if all its blocks have the first's width.

  // Calls use.operator()<Bits>(block, its strips) for each block.
  template <class Use>
  ALWAYS_INLINE void for_each_block(const Use& use) const {
    const uint16_t* at = strips;
    for (int block = 0; block < blocks; ++block) {
      const int own = bits[block * bits_step];
      if (own == 3) use.template operator()<3>(block, at);
      else if (own == 2) use.template operator()<2>(block, at);
      else use.template operator()<4>(block, at);
      at += own * kRecordTiles * kStrip;
    }
  }
};

template <int Bits>
struct CodedBlock {
  const Codebook& book;
  const uint16_t* strips;
  int lane;

  ALWAYS_INLINE StripDecoder<Bits> open(int index) const {
    const uint16_t* strip = strips + index * Bits * kStrip;
    Lookahead{reinterpret_cast<const char*>(strip) + kStreamAhead, 0}.step<Bits>();
    return {book, {strip, lane}};
  }
};

// [strips][symbols] vectors of levels.
struct DecodedBlock {
  const i32v* at;

  ALWAYS_INLINE DecodedBlock open(int index) const { return {at + index * kTile}; }
  ALWAYS_INLINE i32v levels(int n) const { return at[n]; }
};

template <int R, class Block>
__attribute__((noinline)) void add_floats(f32v (*totals)[2], const float* x, int64_t stride,
                                          Block block) {
  f32v sums[R][2];
  UNROLLED_FOR (int i = 0; i < 2 * R; ++i) sums[i / 2][i % 2] = totals[i / 2][i % 2];
  for (int index = 0; index < kRecordTiles; ++index, x += kTile) {
    const auto strip = block.open(index);
    UNROLLED_FOR (int step = 0; step < kSteps; ++step) {
      const i32v both[2] = {strip.levels(step_symbol(step, 0)), strip.levels(step_symbol(step, 1))};
      UNROLLED_FOR (int second = 0; second < 2; ++second) {
        f32v w[2];
        UNROLLED_FOR (int v = 0; v < 2; ++v)
          w[v] = to_float((second ? both[v] : (i32v)((u32v)both[v] << 16)) >> 16);
        UNROLLED_FOR (int r = 0; r < R; ++r) {
          const f32v factor = splat(x[r * stride + step_input(step) + 4 * second]);
          UNROLLED_FOR (int v = 0; v < 2; ++v) sums[r][v] = fma(factor, w[v], sums[r][v]);
        }
      }
    }
  }
  UNROLLED_FOR (int i = 0; i < 2 * R; ++i) totals[i / 2][i % 2] = sums[i / 2][i % 2];
}

#if !defined(TAILRACE_PORTABLE) && !defined(TAILRACE_NEON)
template <int R, class Block>
__attribute__((noinline)) void add_pairs(f32v (*totals)[2], const float* x, int64_t stride,
                                         Block block) {
  PairSum sums[R][2] = {};
  for (int index = 0; index < kRecordTiles; ++index) {
    const auto strip = block.open(index);
    UNROLLED_FOR (int step = 0; step < kSteps; ++step) {
      const i32v w[2] = {strip.levels(step_symbol(step, 0)), strip.levels(step_symbol(step, 1))};
      UNROLLED_FOR (int r = 0; r < R; ++r) {
        const float* pair = x + r * stride + index * kTile + step_input(step);
        UNROLLED_FOR (int v = 0; v < 2; ++v)
          sums[r][v] = pair_dot(sums[r][v], w[v], reinterpret_cast<const Multiplier*>(pair));
      }
    }
  }
  UNROLLED_FOR (int r = 0; r < R; ++r) {
    const f32v scale = splat(x[r * stride + kScaleAt]);
    UNROLLED_FOR (int v = 0; v < 2; ++v)
      totals[r][v] = fma(pair_total(sums[r][v]), scale, totals[r][v]);
  }
}
#endif

template <int R, class Block>
ALWAYS_INLINE void add_block(f32v (*totals)[2], const float* x, int64_t stride, Block block,
                             [[maybe_unused]] bool a8) {
#if !defined(TAILRACE_PORTABLE) && !defined(TAILRACE_NEON)
  if (a8) return add_pairs<R>(totals, x, stride, block);
#endif
  add_floats<R>(totals, x, stride, block);
}

template <int Bits>
__attribute__((noinline)) void decode_block(i32v* __restrict to, CodedBlock<Bits> block) {
  for (int index = 0; index < kRecordTiles; ++index, to += kTile) {
    const auto strip = block.open(index);
    UNROLLED_FOR (int n = 0; n < kTile; ++n) to[n] = strip.levels(n);
  }
}

// The results are in levels. `buffer` has room for a vector for each of the panel's inputs.
inline void multiply_qsrt(Outputs out, const float* x, int64_t stride, int rows, QsrtPanel panel,
                          const Codebook& book, bool a8, i32v* buffer) {
  for (int lane = 0; lane < kStrip; lane += 2 * kLanes) {
    // In each tile, the first vector has outputs 0 to 7, and the second 8 to 15.
    const auto put = [&](int row, const f32v(&totals)[2]) {
      constexpr int kRun = std::min(kLanes, 8);
      for (int i = 0; i < 2 * kLanes; i += kRun) {
        const int at = lane / 2 + i % kLanes, output = at / 8 * kTile + i / kLanes * 8 + at % 8;
        std::memcpy(out.from(row).data + output, reinterpret_cast<const float*>(totals) + i,
                    kRun * sizeof(float));
      }
    };
    if (rows == 1) {
      f32v totals[2] = {};
      panel.for_each_block([&]<int Bits>(int block, const uint16_t* strips) {
        add_block<1>(&totals, x + block * kRecord, 0, CodedBlock<Bits>{book, strips, lane}, a8);
      });
      put(0, totals);
      continue;
    }
    panel.for_each_block([&]<int Bits>(int block, const uint16_t* strips) {
      decode_block(buffer + block * kRecord, CodedBlock<Bits>{book, strips, lane});
    });
    // Tiles have equal heights, because a short one would wait on its own sums.
    const int height = ceil_div(rows, ceil_div(rows, kFloatRows));
    for (int row = 0; row < rows; row += height) {
      with_rows<kFloatRows>(std::min(height, rows - row), [&]<int R>() {
        f32v totals[R][2] = {};
        for (int at = 0; at < panel.blocks * kRecord; at += kRecord)
          add_block<R>(totals, x + row * stride + at, stride, DecodedBlock{buffer + at}, a8);
        for (int r = 0; r < R; ++r) put(row + r, totals[r]);
      });
    }
  }
}

}  // namespace TAILRACE_SET
