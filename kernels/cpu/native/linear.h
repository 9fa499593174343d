// Matrix products: out[rows, n] = x[rows, k] * matrix^T + bias, for each of a stack of matrices.
#pragma once

#include "panel.h"

namespace TAILRACE_SET {

constexpr int kTileBytes = 32 << 10;

inline int64_t linear_scratch_bytes(const Matrix& stack, int rows) {
  return stack.format == Format::int8 ? stack.count * quantized_bytes(rows, stack.k) : 0;
}

// A row of `x` holds the inputs of each matrix in turn, and a row of `out` their outputs.
inline void linear(Pool& pool, float* out, const float* x, Matrix stack, int rows, char* scratch) {
  const bool int8 = stack.format == Format::int8;
  const int n = stack.n, k = stack.k, width = stack.panel_width();
  const auto inputs = [&](int member) {
    return Inputs{x + member * k, stack.count * k,
                  int8 ? scratch + member * quantized_bytes(rows, k) : nullptr};
  };
  if (int8)
    pool.run_rows(stack.count * rows, kInt8Rows, [&](int i) {
      const Inputs own = inputs(i / rows);
      quantize_row(chunks_of_row(own.quantized, i % rows, k), own.floats + i % rows * own.stride,
                   stack);
    });

  const int tile_rows = int8 ? kInt8Rows : kFloatRows, blocks = ceil_div(rows, kBlockRows);
  const int block_rows = round_up(ceil_div(rows, blocks), tile_rows);
  const int per_tile =
      rows > tile_rows ? 1
                       : static_cast<int>(std::max<int64_t>(1, kTileBytes / stack.panel_bytes()));
  const int tiles = ceil_div(stack.panels(), per_tile);
  pool.run(stack.count * blocks * tiles, [&](int tile, int) {
    const int member = tile / tiles / blocks, first = tile / tiles % blocks * block_rows;
    const int begin = tile % tiles * per_tile, end = std::min(stack.panels(), begin + per_tile);
    for (int panel = begin; panel < end; ++panel) {
      const Outputs to{out + member * n + panel * width, stack.count * n, n - panel * width};
      multiply_panel(to.from(first), inputs(member).from(first, k),
                     std::min(block_rows, rows - first), stack.member(member), panel);
    }
  });
}

}  // namespace TAILRACE_SET
