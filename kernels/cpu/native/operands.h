// What a product does with a matrix of any format: stage its inputs, multiply by one of its panels,
// and read one of its rows.
#pragma once

#include "quantized_matrix.h"
#include "streamed.h"

namespace TAILRACE_SET {

// Room for `capacity` rows of inputs in the form that the matrix multiplies, unless that is floats.
struct Staging {
  char* data;
  int capacity;

  static int64_t bytes(const Matrix& matrix, int rows) {
    if (matrix.format == Format::int8) return quantized_bytes(rows, matrix.k);
    if (matrix.format != Format::quantized) return 0;
    return rows * input_chunk_bytes(matrix.quantization) * matrix.quantization.chunks();
  }

  void write(int row, const float* x, const Matrix& matrix) const {
    if (matrix.format == Format::int8)
      return quantize_row(chunks_of_row(data, row, matrix.k), x, matrix);
    const int64_t size = input_chunk_bytes(matrix.quantization);
    stage_inputs(data + row * size, capacity * size, x, matrix);
  }

  void copy(int from, int to, const Matrix& matrix) const {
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

// Multiplies `rows` rows from `first` on, which is a multiple of kInt8Rows. They are read from
// `staged` if the matrix is staged, and otherwise from `x`.
inline void multiply_rows(Outputs out, const float* x, int64_t stride, Staging staged, int first,
                          int rows, const Matrix& matrix, int panel) {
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
    with_element(table.format, [&]<class W>() {
      const W* from = table.panel<W>(column / kPanel) + panel_slot<W>(column % kPanel);
      for (int k = 0; k < table.k; ++k) to[k] = as_float(from[k * kPanel]);
    });
  });
}

}  // namespace TAILRACE_SET
