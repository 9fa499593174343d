// Multiplies rows of bfloat16 by panels of a paired matrix, with AVX-512's bfloat16 dot product.
// Every output is one chain of that instruction in order of depth, whatever the tile around it.
#pragma once

#include "flat_inputs.h"
#include "streamed.h"

namespace TAILRACE_SET {

// sums[r] += the first `pairs` pairs of row r, times those of the panel.
template <int R, class Ahead>
ALWAYS_INLINE void accumulate_bf16(f32v (&sums)[R][2], const char* x, int64_t stride,
                                   const i32v* panel, int pairs, Ahead ahead) {
  for (int64_t pair = 0; pair < pairs; ++pair) {
    ahead.template step<2>();
    const i32v w[2] = {load<i32v>(panel + 2 * pair), load<i32v>(panel + 2 * pair + 1)};
    UNROLLED_FOR (int r = 0; r < R; ++r) {
      const i32v both = splat(load<int32_t>(x + r * stride + 4 * pair));
      UNROLLED_FOR (int v = 0; v < 2; ++v)
        sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)w[v], (__m512bh)both);
    }
  }
}

template <int R>
__attribute__((noinline)) void bf16_tile(Outputs out, const char* x, const Matrix& matrix,
                                         int panel, Lookahead ahead) {
  f32v sums[R][2] = {};
  accumulate_bf16(sums, x, flat_row_bytes(matrix), matrix.panel<i32v>(panel), matrix.depth() / 2,
                  ahead);
  put_floats(out, sums, 0, matrix, panel);
}

inline void multiply_bf16(Outputs out, const char* x, int rows, const Matrix& matrix, int panel) {
  for_each_pass<kFloatRows>(
      matrix, panel, rows, matrix.depth() / 2, [&]<int R>(int row, Lookahead ahead) {
        bf16_tile<R>(out.from(row), x + row * flat_row_bytes(matrix), matrix, panel, ahead);
      });
}

template <int R>
__attribute__((noinline)) void stream_bf16(const GangOutputs& out, const char* x,
                                           const Matrix& matrix, Gang gang) {
  constexpr int kTurn = 4;  // As many bytes as in `stream_floats`.
  const int64_t stride = flat_row_bytes(matrix), step = gang.step * int64_t{matrix.depth()};
  const i32v* weights = matrix.panel<i32v>(gang.first);
  f32v totals[kGangSize][R][2] = {};
  for (int pair = 0, pairs = matrix.depth() / 2; pair < pairs; pair += kTurn)
    for (int member = 0; member < gang.size; ++member) {
      f32v sums[R][2];
      UNROLLED_FOR (int i = 0; i < 2 * R; ++i) sums[i / 2][i % 2] = totals[member][i / 2][i % 2];
      accumulate_bf16(sums, x + 4 * pair, stride, weights + member * step + 2 * pair, kTurn,
                      NoLookahead{});
      UNROLLED_FOR (int i = 0; i < 2 * R; ++i) totals[member][i / 2][i % 2] = sums[i / 2][i % 2];
    }
  for (int member = 0; member < gang.size; ++member)
    put_floats(out[member], totals[member], 0, matrix, gang.panel(member));
}

}  // namespace TAILRACE_SET
