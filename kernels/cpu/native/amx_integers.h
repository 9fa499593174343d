// Multiplies rows of int8 codes by a panel of an int8 or quantized matrix, on AMX.
//
// Each group of 32 inputs has scales of its own, so AMX only sums a group, and vectors scale the
// sums. That takes 4 vector instructions for 16 sums, where VNNI takes 11. The sums are exact and
// are scaled as in the VNNI tiles, so those can take the rows that don't fill a tile here.
#pragma once

#include "amx.h"
#include "flat_inputs.h"
#include "quantized_panel.h"

namespace TAILRACE_SET {

// Their totals stay in 24 of the 32 vector registers.
constexpr int kAmxRows = 12;
static_assert(kAmxRows == 2 * kInt8Rows);

using GroupSums = i32v[kAmxRows][2];

// Registers 0 to 3 are the sums of two groups, 4 and 5 their inputs, and 6 and 7 the weights.
inline void configure_for_groups(Tiles& tiles) {
  constexpr Tiles::Shape kSums{kAmxRows}, kInputs{kAmxRows, kGroup}, kWeights{kQuads};
  tiles.configure({kSums, kSums, kSums, kSums, kInputs, kInputs, kWeights, kWeights});
}

// Calls use(group, its sums) in order. While one group is multiplied, the one before it is stored
// and the one before that is used, so that none of the three waits for another.
template <class Use>
ALWAYS_INLINE void for_each_group(int groups, const char* x, int64_t x_stride, const char* weights,
                                  int group_bytes, PanelAhead& ahead, const Use& use) {
  GroupSums sums[2];
  for (int g = 0; g < groups + 2; ++g) {
    if (g < groups) {
      ahead.step();
      _tile_loadd(6, weights + g * group_bytes, kPanelRowBytes);
      _tile_loadd(7, weights + g * group_bytes + kTileRowBytes, kPanelRowBytes);
      if (g % 2 == 0) {
        _tile_loadd(4, x + g * kGroup, x_stride);
        _tile_zero(0);
        _tile_dpbsud(0, 4, 6);
        _tile_zero(1);
        _tile_dpbsud(1, 4, 7);
      } else {
        _tile_loadd(5, x + g * kGroup, x_stride);
        _tile_zero(2);
        _tile_dpbsud(2, 5, 6);
        _tile_zero(3);
        _tile_dpbsud(3, 5, 7);
      }
    }
    if (g <= groups && g % 2 == 1) {
      _tile_stored(0, &sums[0][0][0], kPanelRowBytes);
      _tile_stored(1, &sums[0][0][1], kPanelRowBytes);
    } else if (g <= groups && g > 0) {
      _tile_stored(2, &sums[1][0][0], kPanelRowBytes);
      _tile_stored(3, &sums[1][0][1], kPanelRowBytes);
    }
    if (g >= 2) use(g - 2, sums[g % 2]);
  }
}

// `rows` is a multiple of kAmxRows. `codes` has the same rows as `chunks`.
__attribute__((noinline)) inline void multiply_int8_on_tiles(Outputs out, const Int8Chunk* chunks,
                                                             const char* codes, int rows,
                                                             const Matrix& matrix, int panel) {
  const Int8Block* blocks = matrix.panel<Int8Block>(panel);
  const int groups = group_count(matrix.k);
  const int64_t stride = flat_row_bytes(matrix), per_row = chunk_count(matrix.k);
  PanelAhead ahead(matrix, panel, rows / kAmxRows, groups);
  Tiles tiles;
  configure_for_groups(tiles);
  for (int first = 0; first < rows; first += kAmxRows) {
    f32v totals[kAmxRows][2] = {};
    const auto add = [&](unsigned g, const GroupSums& sums) __attribute__((always_inline)) {
      const Int8Chunk* upper = chunks + first * per_row + g / kLanes * kInt8Rows;
      const Int8Chunk* lower = upper + kInt8Rows * per_row;
      const QuadScale scales[2] = {quad_scale(blocks[g].scales),
                                   quad_scale(blocks[g].scales + kLanes)};
      UNROLLED_FOR (int r = 0; r < kAmxRows; ++r) {
        const Int8Chunk& x = (r < kInt8Rows ? upper : lower)[r % kInt8Rows];
        UNROLLED_FOR (int v = 0; v < 2; ++v)
          totals[r][v] = fma(quad_total(sums[r][v] + x.biases[g % kLanes], scales[v]),
                             splat(x.scales[g % kLanes]), totals[r][v]);
      }
    };
    for_each_group(groups, codes + first * stride, stride, matrix.panel<char>(panel),
                   sizeof(Int8Block), ahead, add);
    put_int8(out.from(first), totals, matrix, panel);
  }
}

// Adds the products of one chunk, whose codes are a byte each, to the totals of kAmxRows rows.
__attribute__((noinline)) inline void add_chunk_on_tiles(f32v (*out)[2], const RoundedChunk* x,
                                                         int blocks, const char* bytes,
                                                         const ChunkFactors& chunk,
                                                         PanelAhead& ahead) {
  f32v totals[kAmxRows][2];
  begin_chunk<ChunkFactors>(totals, out);
  const auto add = [&](int block, const GroupSums& sums) __attribute__((always_inline)) {
    UNROLLED_FOR (int r = 0; r < kAmxRows; ++r) {
      const f32v scale = splat(x[r].scales[2 * block]);
      UNROLLED_FOR (int v = 0; v < 2; ++v)
        totals[r][v] = fma(quad_sum(sums[r][v] + x[r].biases[2 * block]) * scale,
                           chunk.scale(2 * block, v), totals[r][v]);
    }
  };
  for_each_group(blocks, reinterpret_cast<const char*>(x->quads), sizeof *x, bytes,
                 kQuads * kPanelRowBytes, ahead, add);
  end_chunk(out, totals, x, chunk);
}

// For a format that `sums_blocks`. `rows` is a multiple of kAmxRows, of `capacity` that were
// staged.
inline void multiply_codes_on_tiles(Outputs out, const RoundedChunk* x, int capacity, int rows,
                                    const Matrix& matrix, int panel) {
  const Quantization& format = matrix.quantization;
  Totals<2> totals(rows, out, matrix.bias() + panel * kInt8Panel, format.unit);
  PanelAhead ahead(matrix, panel, rows / kAmxRows, format.blocks());
  i32v unpacked[kChunkBlocks][kQuads][2];
  ChunkFactors factors;
  Tiles tiles;
  configure_for_groups(tiles);
  for (Chunks<RoundedChunk> at{format, matrix.panel<char>(panel), x, capacity}; at.left > 0;
       at.next()) {
    factors.read(at.weights, format, at.blocks());
    const char* bytes = at.codes();
    with_integer_codes(bytes, format, [&]<class Codes>(Codes codes) {
      if constexpr (Codes::kBits < 8 && may_sum_blocks(Codes::kBits)) {
        for (int block = 0; block < at.blocks(); ++block, codes.next_block()) {
          UNROLLED_FOR (int i = 0; i < 2 * kQuads; ++i)
            unpacked[block][i / 2][i % 2] = codes.quad(i / 2, i % 2);
        }
        bytes = reinterpret_cast<const char*>(unpacked);
      }
    });
    for (int row = 0; row < rows; row += kAmxRows) {
      add_chunk_on_tiles(totals.values + row, at.x + row, at.blocks(), bytes, factors, ahead);
      if (at.last()) totals.write(row, row + kAmxRows);
    }
  }
}

}  // namespace TAILRACE_SET
