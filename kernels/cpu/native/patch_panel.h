// Multiplies many rows by one panel of bytes with i8mm's matrix instruction, which does twice the
// work of a dot product. It yields a patch: two outputs for two rows, as [output][row].
//
// The instruction wants eight neighbouring inputs of each output, so a group's weights are shuffled
// into that order once, and stay in registers while every pair of rows passes. Integer sums are
// exact, and the float operations are those of `add_int8_block` and `add_code_block`, in their
// order. So a row has the same bits here as there.
#pragma once

#include "streamed.h"

namespace TAILRACE_SET {

constexpr int kPatches = kInt8Panel / 2;  // For each pair of rows.
static_assert(kBlockRows % 2 == 0);

// One row's part of a group.
struct RowGroup {
  const int32_t* quads;
  const float* scale;
};

// The chunks of a block's rows. An odd last row is paired with itself.
template <class Input>
struct RowPairs {
  const Input* starts[kBlockRows];
  int rows;

  template <class Start>
  RowPairs(int count, const Start& start_of) : rows(round_up(count, 2)) {
    for (int row = 0; row < rows; ++row) starts[row] = start_of(std::min(row, count - 1));
  }
};

// Turns each pair of rows into its patches, in place.
inline void to_patches(f32v (*totals)[2], int rows) {
  for (int row = 0; row < rows; row += 2) {
    const f32v a[2] = {totals[row][0], totals[row][1]};
    const f32v b[2] = {totals[row + 1][0], totals[row + 1][1]};
    UNROLLED_FOR (int v = 0; v < 2; ++v)
      totals[row + v][0] = vzip1q_f32(a[v], b[v]), totals[row + v][1] = vzip2q_f32(a[v], b[v]);
  }
}

inline void to_rows(f32v (*totals)[2], int rows) {
  for (int row = 0; row < rows; row += 2) {
    const f32v a[2] = {totals[row][0], totals[row + 1][0]};
    const f32v b[2] = {totals[row][1], totals[row + 1][1]};
    UNROLLED_FOR (int v = 0; v < 2; ++v)
      totals[row][v] = vuzp1q_f32(a[v], b[v]), totals[row + 1][v] = vuzp2q_f32(a[v], b[v]);
  }
}

// GCC would keep a register of zeros and copy it, which costs a register and a slot.
ALWAYS_INLINE i32v fresh_zeros() {
  i32v zeros;
  asm volatile("movi %0.2d, #0" : "=w"(zeros));
  return zeros;
}

// A group of `Quads` quads of each of the panel's outputs, as the instruction takes them.
template <int Quads>
class PatchWeights {
 public:
  // `levels(q, v)` gives unsigned weights, `zero` above their values.
  template <class Levels>
  ALWAYS_INLINE PatchWeights(const Levels& levels, uint8_t zero, const f32v (&scales)[2]) {
    UNROLLED_FOR (int v = 0; v < 2; ++v) {
      UNROLLED_FOR (int q = 0; q < Quads; q += 2) {
        const i32v a = (i32v)((u8v)levels(q, v) - zero), b = (i32v)((u8v)levels(q + 1, v) - zero);
        values_[q / 2][2 * v] = (int8x16_t)vzip1q_s32(a, b);
        values_[q / 2][2 * v + 1] = (int8x16_t)vzip2q_s32(a, b);
      }
      scales_[2 * v] = vzip1q_f32(scales[v], scales[v]);
      scales_[2 * v + 1] = vzip2q_f32(scales[v], scales[v]);
    }
  }

  // Sets each patch of `totals` to add(total, sum, the weights' scales, the rows' scales).
  template <class GroupOf, class Add>
  ALWAYS_INLINE void multiply(f32v (*totals)[2], int rows, const GroupOf& group_of,
                              const Add& add) const {
    for (int row = 0; row < rows; row += 2) {
      const RowGroup a = group_of(row), b = group_of(row + 1);
      i32v sums[kPatches] = {fresh_zeros(), fresh_zeros(), fresh_zeros(), fresh_zeros()};
      UNROLLED_FOR (int q = 0; q < Quads; q += 4) {
        const uint64x2_t x = load<uint64x2_t>(a.quads + q), y = load<uint64x2_t>(b.quads + q);
        const int8x16_t both[2] = {(int8x16_t)vzip1q_u64(x, y), (int8x16_t)vzip2q_u64(x, y)};
        UNROLLED_FOR (int half = 0; half < 2; ++half) {
          UNROLLED_FOR (int p = 0; p < kPatches; ++p)
            sums[p] = vmmlaq_s32(sums[p], values_[q / 2 + half][p], both[half]);
        }
      }
      f32v row_scales;  // From intrinsics, GCC makes three or four instructions.
      asm("zip1 %0.4s, %1.4s, %2.4s\n\tdup %0.2d, %0.d[0]"
          : "=w"(row_scales)
          : "w"(*a.scale), "w"(*b.scale));
      UNROLLED_FOR (int p = 0; p < kPatches; ++p) {
        f32v& total = totals[row + p / 2][p % 2];
        total = add(total, to_float(sums[p]), scales_[p], row_scales);
      }
    }
  }

 private:
  int8x16_t values_[Quads / 2][kPatches];
  f32v scales_[kPatches];
};

__attribute__((noinline)) inline void int8_patches(Outputs out, void* staged, int first, int rows,
                                                   const Matrix& matrix, int panel) {
  const RowPairs<Int8Chunk> x(
      rows, [&](int row) { return chunks_of_row(staged, first + row, matrix.k); });
  f32v totals[kBlockRows][2];
  std::memset(totals, 0, x.rows * sizeof totals[0]);
  const Int8Block* block = matrix.panel<Int8Block>(panel);
  for (int group = 0, groups = group_count(matrix.k); group < groups; ++group, ++block) {
    prefetch_after<sizeof *block>(block);
    const PatchWeights<kQuads> weights(
        [&](int q, int v) { return load<i32v>(block->quads[q] + v * kLanes); }, 128,
        {quad_scale(block->scales), quad_scale(block->scales + kLanes)});
    weights.multiply(
        totals, x.rows,
        [&](int row) __attribute__((always_inline)) {
          const Int8Chunk& chunk = x.starts[row][group / kLanes * kInt8Rows];
          return RowGroup{&chunk.quad(0, group % kLanes), chunk.scales + group % kLanes};
        },
        [](f32v total, f32v sum, f32v own, f32v inputs) { return fma(sum * own, inputs, total); });
  }
  to_rows(totals, x.rows);
  for (int row = 0; row < rows; ++row)
    put_int8<1>(out.from(row), {{totals[row][0], totals[row][1]}}, matrix, panel);
}

// Adds the products of the chunk that lies `offset` after each row's first.
template <int Size, class Codes>
__attribute__((noinline)) void chunk_patches(f32v (*totals)[2], const RowPairs<RoundedChunk>& x,
                                             int64_t offset, int blocks, Codes codes, uint8_t zero,
                                             const ChunkFactors& chunk) {
  for (int block = 0; block < blocks; ++block, codes.next_block()) {
    prefetch_after<(Codes::kBits + 1) * Codes::kWordBytes>(codes.block);
    UNROLLED_FOR (int first = 0; first < kQuads; first += Size / 4) {
      const int subgroup = 2 * block + first / 4;
      const PatchWeights<Size / 4> weights(
          [&](int q, int v) __attribute__((always_inline)) { return codes.quad(first + q, v); },
          zero, {chunk.scale(subgroup, 0), chunk.scale(subgroup, 1)});
      weights.multiply(
          totals, x.rows,
          [&](int row) __attribute__((always_inline)) {
            const RoundedChunk& own = x.starts[row][offset];
            return RowGroup{own.quads + kQuads * block + first, own.scales + subgroup};
          },
          [](f32v total, f32v sum, f32v own, f32v inputs) {
            return fma(sum * inputs, own, total);
          });
    }
  }
}

inline void quantized_patches(Totals<2>& totals, Chunks<RoundedChunk> at, int rows) {
  const RowPairs<RoundedChunk> x(rows, [&](int row) { return at.x + row; });
  ChunkFactors factors;
  for (; at.left > 0; at.next()) {
    factors.read(at.weights, at.format, at.blocks());
    to_patches(totals.values, x.rows);
    with_summed_codes(at.format, [&]<int Size>(auto codes) {
      codes.block = at.codes();
      chunk_patches<Size>(totals.values, x, at.x - x.starts[0], at.blocks(), codes, at.format.zero,
                          factors);
    });
    to_rows(totals.values, x.rows);
    for (int row = 0; factors.offset_groups && row < rows; ++row) {
      const f32v own[1][2] = {{totals.values[row][0], totals.values[row][1]}};
      end_chunk(totals.values + row, own, at.x + row, factors);
    }
  }
  totals.write(0, rows);
}

// With fewer rows, shuffling the weights costs more than the instruction saves.
inline bool suits_patches(const Matrix& matrix, int rows) {
  return rows > kInt8Rows && matrix.staged() && !matrix.quantization.fp8;
}

// The inputs are `rows`, at most kBlockRows, of the `capacity` that were staged, from `first` on.
inline void multiply_patches(Outputs out, char* staged, int capacity, int first, int rows,
                             const Matrix& matrix, int panel) {
  if (matrix.format == Format::int8) return int8_patches(out, staged, first, rows, matrix, panel);
  const Quantization& format = matrix.quantization;
  const RoundedChunk* x = reinterpret_cast<const RoundedChunk*>(staged) + first;
  Totals<2> totals(round_up(rows, 2), out, matrix.bias() + panel * kInt8Panel, format.unit);
  quantized_patches(totals, {format, matrix.panel<char>(panel), x, capacity}, rows);
}

}  // namespace TAILRACE_SET
