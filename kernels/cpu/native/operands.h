// What a product does with a matrix of any format: stage its inputs, multiply by one of its panels,
// and read one of its rows.
#pragma once

#include "flat_inputs.h"
#include "quantized_matrix.h"
#include "streamed.h"

#if defined(TAILRACE_EXTENSIONS)
#include "amx_bf16.h"
#include "amx_integers.h"
#include "bf16_panel.h"
#elif defined(TAILRACE_I8MM)
#include "patch_panel.h"
#endif

namespace TAILRACE_SET {

// Room for `capacity` rows of inputs in the form that the matrix multiplies, unless that is floats.
struct Staging {
  char* data;
  int capacity;

  static int64_t bytes(const Matrix& matrix, int rows) {
    const int64_t flat = rows * flat_row_bytes(matrix);
    if (matrix.format == Format::int8) return quantized_bytes(rows, matrix.k) + flat;
    if (matrix.format != Format::quantized) return flat;
    return rows * input_chunk_bytes(matrix.quantization) * matrix.quantization.chunks();
  }

  // The rows of flat_inputs.h come last.
  char* flat_row(int row, const Matrix& matrix) const {
    return data + bytes(matrix, capacity) - (capacity - row) * flat_row_bytes(matrix);
  }

  void write(int row, const float* x, const Matrix& matrix) const {
    if (matrix.paired()) return write_bf16_row(flat_row(row, matrix), x, matrix);
    if (matrix.format == Format::int8) {
      Int8Chunk* chunks = chunks_of_row(data, row, matrix.k);
      quantize_row(chunks, x, matrix);
      if (matrix.on_tiles()) write_code_row(flat_row(row, matrix), chunks, matrix);
      return;
    }
    const int64_t size = input_chunk_bytes(matrix.quantization);
    stage_inputs(data + row * size, capacity * size, x, matrix);
  }

  void copy(int from, int to, const Matrix& matrix) const {
    std::copy_n(flat_row(from, matrix), flat_row_bytes(matrix), flat_row(to, matrix));
    if (matrix.paired()) return;
    if (matrix.format == Format::int8) {
      const Int8Chunk* source = chunks_of_row(data, from, matrix.k);
      Int8Chunk* target = chunks_of_row(data, to, matrix.k);
      for (int chunk = 0; chunk < chunk_count(matrix.k); ++chunk)
        target[chunk * kInt8Rows] = source[chunk * kInt8Rows];
      return;
    }
    const int64_t size = input_chunk_bytes(matrix.quantization);
    for (int chunk = 0; chunk < matrix.quantization.chunks(); ++chunk)
      std::memcpy(data + (chunk * capacity + to) * size, data + (chunk * capacity + from) * size,
                  size);
  }
};

#if defined(TAILRACE_EXTENSIONS)
// Multiplies as many of the leading rows as suit the matrix's extension, and returns their number.
inline int multiply_extended(Outputs out, Staging staged, int first, int rows, const Matrix& matrix,
                             int panel) {
  const char* flat = staged.flat_row(first, matrix);
  if (matrix.paired()) {
    (matrix.on_tiles() ? multiply_bf16_on_tiles : multiply_bf16)(out, flat, rows, matrix, panel);
    return rows;
  }
  const int whole = rows - rows % kAmxRows;
  if (!matrix.on_tiles() || !whole) return 0;
  if (matrix.format == Format::int8) {
    const Int8Chunk* chunks = chunks_of_row(staged.data, first, matrix.k);
    multiply_int8_on_tiles(out, chunks, flat, whole, matrix, panel);
    return whole;
  }
  if (matrix.quantization.fp8 || !matrix.quantization.sums_blocks()) return 0;
  const RoundedChunk* chunks = reinterpret_cast<RoundedChunk*>(staged.data) + first;
  multiply_codes_on_tiles(out, chunks, staged.capacity, whole, matrix, panel);
  return whole;
}
#endif

// Multiplies `rows` rows from `first` on, which is a multiple of kInt8Rows. They are read from
// `staged` if the matrix is staged, and otherwise from `x`.
inline void multiply_rows(Outputs out, const float* x, int64_t stride, Staging staged, int first,
                          int rows, const Matrix& matrix, int panel) {
#if defined(TAILRACE_EXTENSIONS)
  if (matrix.extension != Extension::none && matrix.staged()) {
    const int done = multiply_extended(out, staged, first, rows, matrix, panel);
    if (done == rows) return;
    out = out.from(done), first += done, rows -= done;
  }
#elif defined(TAILRACE_I8MM)
  if (suits_patches(matrix, rows))
    return multiply_patches(out, staged.data, staged.capacity, first, rows, matrix, panel);
#endif
  if (matrix.format != Format::quantized) {
    const Inputs inputs{x, stride, matrix.staged() ? staged.data : nullptr};
    return multiply_panel(out, inputs.from(first, matrix.k), rows, matrix, panel);
  }
  const auto multiply = matrix.quantization.fp8 ? multiply_chunks<kPanelVectors, FloatChunk>
                                                : multiply_chunks<2, RoundedChunk>;
  multiply(out, staged.data, staged.capacity, first, rows, matrix, panel);
}

// As `multiply_rows`, for each panel of a gang.
inline void multiply_gang(const GangOutputs& out, const float* x, int64_t stride, Staging staged,
                          int first, int rows, const Matrix& matrix, Gang gang) {
  // These lie apart from the panels, and are read last.
  for (int member = 0, width = matrix.panel_width(); member < gang.size; ++member)
    for (int column = 0; column < width; column += kCacheLine / sizeof(float)) {
      __builtin_prefetch(matrix.bias() + gang.panel(member) * width + column);
      if (matrix.format == Format::int8)
        __builtin_prefetch(matrix.units() + gang.panel(member) * width + column);
    }
  if (!Gangs::streams(matrix, rows)) {
    for (int member = 0; member < gang.size; ++member)
      multiply_rows(out[member], x, stride, staged, first, rows, matrix, gang.panel(member));
  } else if (matrix.format == Format::quantized) {
    const Chunks<RoundedChunk> at{matrix.quantization, matrix.panel<char>(gang.first),
                                  reinterpret_cast<RoundedChunk*>(staged.data) + first,
                                  staged.capacity};
    stream_quantized(out, at, rows, matrix, gang);
  } else {
    with_rows<kGangRows>(rows, [&]<int R>() {
#if defined(TAILRACE_EXTENSIONS)
      if (matrix.paired()) return stream_bf16<R>(out, staged.flat_row(first, matrix), matrix, gang);
#endif
      if (matrix.format == Format::int8)
        return stream_int8<R>(out, chunks_of_row(staged.data, first, matrix.k), matrix, gang);
      with_element(matrix.format, [&]<class W>() {
        stream_floats<R, W>(out, x + first * stride, stride, matrix, gang);
      });
    });
  }
}

// Reads embeddings from the packed form, so that a tied output head is stored once.
inline void embed(Pool& pool, float* out, Matrix table, const int32_t* ids, int rows) {
  pool.run_rows(rows, 4, [&](int row) {
    float* to = out + int64_t{row} * table.k;
    const int column = ids[row];
    if (table.format == Format::int8) return unpack_int8_column(table, column, to);
    if (table.format == Format::quantized)
      return (table.quantization.fp8 ? decode_row<kPanel> : decode_row<kInt8Panel>)(table, column,
                                                                                    to);
    if (table.paired()) {
      const bf16* from = table.panel<bf16>(column / kPanel);
      for (int k = 0; k < table.k; ++k) to[k] = as_float(from[paired_slot(column % kPanel, k)]);
      return;
    }
    with_element(table.format, [&]<class W>() {
      const W* from = table.panel<W>(column / kPanel) + panel_slot<W>(column % kPanel);
      for (int k = 0; k < table.k; ++k) to[k] = as_float(from[k * kPanel]);
    });
  });
}

}  // namespace TAILRACE_SET
