// Multi-head latent attention (MLA), in which all heads share one cache.
//
// Each SIMD lane is a head: a token's queries are transposed into panels, and the cached vectors,
// gathered from their slots, are the rows of the float tile. A task is one panel of one token, so
// nothing depends on the batch, and softmax never crosses lanes.
#pragma once

#include "slots.h"
#include "tile.h"

namespace TAILRACE_SET {

constexpr int kMaxLatentWidth = 640;
constexpr int kLatentSpan = 48;
static_assert(kLatentSpan % kFloatRows == 0);

// Fills a panel from up to kPanel queries that lie end to end. The other lanes are zero.
inline void transpose_queries(float (*panel)[kPanel], const float* queries, int heads, int width,
                              float scale) {
  for (int i = 0; i < width; ++i)
    for (int head = 0; head < kPanel; ++head)
      panel[i][head] = head < heads ? queries[head * width + i] * scale : 0;
}

// out[r] = keys[r] times the panel, for one tile of keys.
template <int Stride>
void score_keys(float (*out)[kPanel], const float (*keys)[Stride], const float (*panel)[kPanel],
                int width) {
  for (int offset = 0; offset < kPanel; offset += 2 * kLanes) {
    f32v sums[kFloatRows][2] = {};
    accumulate(sums, keys[0], Stride, panel[0] + offset, width, NoLookahead{});
    UNROLLED_FOR (int r = 0; r < kFloatRows; ++r)
      UNROLLED_FOR (int v = 0; v < 2; ++v) store(out[r] + offset + v * kLanes, sums[r][v]);
  }
}

// The running softmax of one panel of heads.
struct LatentPanel {
  // An odd number of cache lines, with room for the last tile of outputs to overrun.
  static constexpr int kStride = kMaxLatentWidth + 16;

  alignas(64) float queries[kMaxLatentWidth][kPanel], outputs[kStride][kPanel];
  alignas(64) float keys[kLatentSpan][kStride], weights[kLatentSpan][kPanel];
  alignas(64) float largest[kPanel], totals[kPanel], shrink[kPanel];

  // Turns the first `count` scores into weights, and notes how much the outputs so far must shrink.
  void weigh(int count) {
    for (int at = 0; at < kPanel; at += kLanes) {
      f32v top = load(largest + at);
      for (int key = 0; key < count; ++key) top = max(top, load(weights[key] + at));
      const f32v factor = exp2(load(largest + at) - top);
      f32v total = load(totals + at) * factor;
      for (int key = 0; key < count; ++key) {
        const f32v weight = exp2(load(weights[key] + at) - top);
        store(weights[key] + at, weight);
        total += weight;
      }
      store(largest + at, top), store(totals + at, total), store(shrink + at, factor);
    }
  }

  void add_values(int count, int rank) {
    for (int d = 0; d < rank; d += kFloatRows)
      for (int offset = 0; offset < kPanel; offset += 2 * kLanes) {
        f32v sums[kFloatRows][2];
        UNROLLED_FOR (int r = 0; r < kFloatRows; ++r)
          UNROLLED_FOR (int v = 0; v < 2; ++v)
            sums[r][v] =
                load(outputs[d + r] + offset + v * kLanes) * load(shrink + offset + v * kLanes);
        accumulate<kStride>(sums, keys[0] + d, 1, weights[0] + offset, count, NoLookahead{});
        UNROLLED_FOR (int r = 0; r < kFloatRows; ++r)
          UNROLLED_FOR (int v = 0; v < 2; ++v)
            store(outputs[d + r] + offset + v * kLanes, sums[r][v]);
      }
  }
};

// With `chosen`, a token sees the positions in its row of that [tokens][most] array.
inline void attend_latent(Pool& pool, float* out, const float* plain, const float* rotary,
                          int tokens, int heads, const f16* plain_cache, int rank,
                          const f16* rotary_cache, int rotary_dim, float scale,
                          const int32_t* chosen, int most, const int32_t* rows,
                          const int32_t* positions, const int32_t* block_table, int table_width) {
  const int panels = ceil_div(heads, kPanel);
  pool.run(tokens * panels, [&](int task, int) {
    const int64_t t = task / panels, first = t * heads + task % panels * kPanel;
    const int own_heads = std::min(kPanel, heads - task % panels * kPanel);
    const int length = chosen ? std::min(most, positions[t] + 1) : positions[t] + 1;
    const int32_t* blocks = block_table + int64_t{rows[t]} * table_width;
    const auto slot_at = [&](int key) {
      key = std::min(key, length - 1);
      return slot_of(blocks, chosen ? chosen[t * most + key] : key);
    };

    LatentPanel panel;
    transpose_queries(panel.queries, plain + first * rank, own_heads, rank, scale * kLog2E);
    transpose_queries(panel.queries + rank, rotary + first * rotary_dim, own_heads, rotary_dim,
                      scale * kLog2E);
    std::memset(panel.outputs, 0, round_up(rank, kFloatRows) * sizeof panel.outputs[0]);
    std::fill_n(panel.largest, kPanel, std::numeric_limits<float>::lowest());
    std::fill_n(panel.totals, kPanel, 0.f);

    for (int base = 0; base < length; base += kLatentSpan) {
      const int count = std::min(kLatentSpan, length - base);
      for (int tile = 0; tile < count; tile += kFloatRows) {
        for (int key = tile; key < tile + kFloatRows; ++key) {
          const int64_t slot = slot_at(base + key), later = slot_at(base + key + kFloatRows);
          widen_row(panel.keys[key], plain_cache + slot * rank, rank, plain_cache + later * rank);
          widen_row(panel.keys[key] + rank, rotary_cache + slot * rotary_dim, rotary_dim,
                    rotary_cache + later * rotary_dim);
        }
        score_keys(panel.weights + tile, panel.keys + tile, panel.queries, rank + rotary_dim);
      }
      panel.weigh(count);
      panel.add_values(count, rank);
    }

    for (int d = 0; d < rank; ++d) {
      for (int at = 0; at < kPanel; at += kLanes)
        store(panel.outputs[d] + at, load(panel.outputs[d] + at) / load(panel.totals + at));
    }
    for (int begin = 0; begin < rank; begin += 16)  // A cache line of each head at a time.
      for (int head = 0; head < own_heads; ++head)
        for (int d = begin; d < std::min(rank, begin + 16); ++d)
          out[(first + head) * rank + d] = panel.outputs[d][head];
  });
}

}  // namespace TAILRACE_SET
