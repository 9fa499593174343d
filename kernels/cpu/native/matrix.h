// Packed weight matrices: their layout, how they are written, and how one row is read back.
#pragma once

#include <vector>

#include "pool.h"
#include "quantization.h"

namespace TAILRACE_SET {

// `int8` is our own format (quantize.h), and `quantized` is a checkpoint's (quantization.h).
enum class Format { float32, float16, bfloat16, int8, quantized };

// Calls f.operator()<W>() with the element type of a float format.
template <class F>
ALWAYS_INLINE void with_element(Format format, F&& f) {
  if (format == Format::float32) f.template operator()<float>();
  else if (format == Format::float16) f.template operator()<f16>();
  else f.template operator()<bf16>();
}

inline float as_float(float x) { return x; }
inline float as_float(bf16 x) { return std::bit_cast<float>(static_cast<uint32_t>(x) << 16); }
inline float as_float(f16 x) {
  const f16 lanes[kLanes] = {x};
  return widen(lanes)[0];
}

constexpr int kInt8Panel = 2 * kLanes;
constexpr float kLargestScale = 32767;

// One group of every column in an int8 panel. Each column has a float `unit`, and a group's scale
// is an integer multiple of it. AVX2 can then apply the scale in the instruction that widens the
// 16-bit sums.
struct Int8Block {
  uint32_t quads[kQuads][kInt8Panel];  // codes + 128
  uint16_t scales[kInt8Panel];
};

// An [n, k] matrix in memory that the caller owns and has zeroed. The memory holds the panels, then
// a bias for each padded column, then a unit for each. With `damping`, an int8 matrix multiplies
// input i by damping[i] before quantizing it, and stores that input's weights divided by
// damping[i].
//
// A Matrix may be the first of a stack of `count` contiguous matrices of one shape.
struct Matrix {
  Format format;
  int n, k, count;
  char* data = nullptr;
  const float* damping = nullptr;
  Quantization quantization = {};

  // Whether a product first converts its inputs, in scratch memory.
  bool staged() const { return format == Format::int8 || format == Format::quantized; }
  int panel_width() const {
    if (format == Format::quantized) return quantization.panel_width();
    return format == Format::int8 ? kInt8Panel : kPanel;
  }
  int panels() const { return ceil_div(n, panel_width()); }
  int64_t panel_bytes() const {
    if (format == Format::int8) return group_count(k) * sizeof(Int8Block);
    if (format == Format::quantized) return quantization.panel_bytes();
    return int64_t{k} * kPanel * (format == Format::float32 ? 4 : 2);
  }
  int64_t bytes() const {
    const int64_t used = panels() * (panel_bytes() + 2 * sizeof(float) * panel_width()) +
                         (quantization.ordered ? quantization.columns * sizeof(int32_t) : 0);
    return (used + kCacheLine - 1) / kCacheLine * kCacheLine;
  }
  Matrix member(int index) const {
    return {format, n, k, 1, data + index * bytes(), damping, quantization};
  }

  template <class W>
  W* panel(int index) const {
    return reinterpret_cast<W*>(data + index * panel_bytes());
  }
  float* bias() const { return panel<float>(panels()); }
  float* units() const { return bias() + panels() * panel_width(); }
  int32_t* order() const {
    if (!quantization.ordered) return nullptr;
    return reinterpret_cast<int32_t*>(units() + panels() * panel_width());
  }
};

inline void pack_int8_column(const Matrix& matrix, int column, const float* weights) {
  const int groups = group_count(matrix.k);
  std::vector<Groups> rotated(ceil_div(groups, kLanes));
  f32v largest = {};
  for (int first = 0; first < groups; first += kLanes) {
    Groups& chunk = rotated[first / kLanes];
    chunk.gather(weights, matrix.k, first);
    chunk.rotate();
    largest = max(largest, lane_indices() < groups - first ? chunk.scale<false>() : f32v{});
  }
  const float unit = max_lanes(largest) / (kLargestScale - 1);
  matrix.units()[column] = unit / kGroup;  // Both factors of a product are rotated.

  Int8Block* blocks = matrix.panel<Int8Block>(column / kInt8Panel);
  const int lane = column % kInt8Panel;
  for (int first = 0; first < groups; first += kLanes) {
    const Groups& chunk = rotated[first / kLanes];
    const int count = std::min(kLanes, groups - first);
    const i32v scale = round_to_int(chunk.scale<false>() / unit + 0.501f);  // Never rounded down.
    for (int g = 0; g < count; ++g)
      blocks[first + g].scales[lane] = static_cast<uint16_t>(scale[g]);
    i32v sums[2] = {};
    for (int q = 0; q < kQuads; ++q) {
      const u32v quad = chunk.quad(q, 1.f / (to_float(scale) * unit), sums) ^ 0x80808080;
      for (int g = 0; g < count; ++g) blocks[first + g].quads[q][lane] = quad[g];
    }
  }
}

// Fills `matrix` from row-major weights. They must have the matrix's format, unless that is int8.
inline void pack(Pool& pool, Matrix matrix, const void* source, Format source_format,
                 const float* bias) {
  if (bias) std::copy_n(bias, matrix.n, matrix.bias());
  with_element(source_format, [&]<class W>() {
    pool.run_rows(matrix.n, kPanel, [&](int column) {
      const W* weights = static_cast<const W*>(source) + int64_t{column} * matrix.k;
      if (matrix.format == Format::int8) {
        std::vector<float> wide(matrix.k);
        for (int k = 0; k < matrix.k; ++k)
          wide[k] = as_float(weights[k]) / (matrix.damping ? matrix.damping[k] : 1);
        pack_int8_column(matrix, column, wide.data());
      } else {
        W* to = matrix.panel<W>(column / kPanel) + panel_slot<W>(column % kPanel);
        for (int k = 0; k < matrix.k; ++k) to[k * kPanel] = weights[k];
      }
    });
  });
}

inline void unpack_int8_column(const Matrix& matrix, int column, float* out) {
  const int groups = group_count(matrix.k), lane = column % kInt8Panel;
  const Int8Block* blocks = matrix.panel<Int8Block>(column / kInt8Panel);
  for (int first = 0; first < groups; first += kLanes) {
    const int count = std::min(kLanes, groups - first);
    Groups chunk = {};
    for (int g = 0; g < count; ++g) {
      const Int8Block& block = blocks[first + g];
      for (int i = 0; i < kGroup; ++i) {
        const int code = static_cast<int>(block.quads[i / 4][lane] >> i % 4 * 8 & 0xff) - 128;
        chunk.values[i][g] = static_cast<float>(code * block.scales[lane]);
      }
    }
    chunk.rotate();
    for (int i = 0, at = first; i < kGroup; ++i, at += groups)
      store_some(out + at, chunk.values[i] * matrix.units()[column],
                 std::min(count, matrix.k - at));
  }
  for (int i = 0; matrix.damping && i < matrix.k; ++i) out[i] *= matrix.damping[i];
}

}  // namespace TAILRACE_SET
