// Matrix products: out[rows, n] = x[rows, k] * matrix^T + bias, for each of a stack of matrices.
#pragma once

#include "operands.h"
#include "rowwise.h"

namespace TAILRACE_SET {

constexpr int kTileBytes = 32 << 10;

inline int64_t linear_scratch_bytes(const Matrix& stack, int rows) {
  return stack.count * Staging::bytes(stack, rows);
}

// A row of `x` holds the inputs of each matrix in turn, and a row of `out` their outputs.
inline void linear(Pool& pool, Strided out, const float* x, Matrix stack, int rows, char* scratch) {
  const int n = stack.n, k = stack.k, width = stack.panel_width();
  const int64_t stride = stack.count * k, each = Staging::bytes(stack, rows);
  const auto staged = [&](int member) { return Staging{scratch + member * each, rows}; };
  if (stack.staged())
    pool.run_rows(stack.count * rows, kInt8Rows, [&](int i) {
      const int member = i / rows, row = i % rows;
      staged(member).write(row, x + member * k + row * stride, stack.member(member));
    });

  const int tile_rows = stack.staged() ? kInt8Rows : kFloatRows;
  const int blocks = ceil_div(rows, kBlockRows);
  const int block_rows = round_up(ceil_div(rows, blocks), tile_rows);
  const Gangs gangs(stack, rows, ceil_div(2 * pool.threads(), stack.count));
  const int64_t gang_bytes = gangs[0].size * stack.panel_bytes();
  const int per_tile =
      rows > tile_rows ? 1 : static_cast<int>(std::max<int64_t>(1, kTileBytes / gang_bytes));
  const int tiles = ceil_div(gangs.count, per_tile);
  pool.run(stack.count * blocks * tiles, [&](int tile, int) {
    const int member = tile / tiles / blocks, first = tile / tiles % blocks * block_rows;
    const int begin = tile % tiles * per_tile, end = std::min(gangs.count, begin + per_tile);
    const Matrix matrix = stack.member(member);
    const Outputs to{out[first] + member * n, out.stride, n};
    for (int i = begin; i < end; ++i)
      multiply_gang(gangs[i].within(to, width), x + member * k, stride, staged(member), first,
                    std::min(block_rows, rows - first), matrix, gangs[i]);
  });
}

}  // namespace TAILRACE_SET
