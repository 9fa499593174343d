// Multiplies rows of bfloat16 by a panel of a paired matrix, on AMX.
//
// The instruction sums the even and the odd inputs of a step apart, and only then adds them to the
// total, which no vector instruction does. So a single row takes AMX too. Rows never mix, and every
// step is 32 inputs, so a row's bits don't depend on the height of its tile.
#pragma once

#include "amx.h"
#include "flat_inputs.h"

namespace TAILRACE_SET {

// Registers 0 and 1 are the sums of the upper 16 rows, and 2 and 3 those of the lower. 4 and 5 are
// their inputs, and 6 and 7 are the weights.
inline void multiply_bf16_on_tiles(Outputs out, const char* x, int rows, const Matrix& matrix,
                                   int panel) {
  constexpr int kHalf = 16, kPass = 2 * kHalf;
  const int64_t stride = flat_row_bytes(matrix);
  const int steps = matrix.depth() / kPairedStep;
  const float* bias = matrix.bias() + panel * kPanel;
  PanelAhead ahead(matrix, panel, ceil_div(rows, kPass), steps);
  Tiles tiles;
  for (int first = 0; first < rows; first += kPass, x += kPass * stride) {
    const int count = std::min(kPass, rows - first);
    const int upper = std::min(kHalf, count), lower = count - upper;
    if (first == 0 || count < kPass)
      tiles.configure({{{upper}, {upper}, {lower}, {lower}, {upper}, {lower}, {16}, {16}}});
    _tile_zero(0);
    _tile_zero(1);
    if (lower) {
      _tile_zero(2);
      _tile_zero(3);
    }
    const char* weights = matrix.panel<char>(panel);
    for (int step = 0; step < steps; ++step, weights += kPairedStep / 2 * kPanelRowBytes) {
      ahead.step();
      _tile_loadd(4, x + step * kTileRowBytes, stride);
      _tile_loadd(6, weights, kPanelRowBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, weights + kTileRowBytes, kPanelRowBytes);
      _tile_dpbf16ps(1, 4, 7);
      if (!lower) continue;
      _tile_loadd(5, x + kHalf * stride + step * kTileRowBytes, stride);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    f32v sums[kPass][2];
    _tile_stored(0, &sums[0][0], sizeof sums[0]);
    _tile_stored(1, &sums[0][1], sizeof sums[0]);
    if (lower) {
      _tile_stored(2, &sums[kHalf][0], sizeof sums[0]);
      _tile_stored(3, &sums[kHalf][1], sizeof sums[0]);
    }
    for (int r = 0; r < count; ++r) {
      UNROLLED_FOR (int v = 0; v < 2; ++v)
        out.put(first + r, v * kLanes, sums[r][v] + load(bias + v * kLanes));
    }
  }
}

}  // namespace TAILRACE_SET
