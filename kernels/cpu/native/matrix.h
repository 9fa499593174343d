// Packed weight matrices: their layout, how they are written, and how one row is read back.
#pragma once

#include <vector>

#include "pool.h"
#include "quantization.h"

namespace TAILRACE_SET {

// `int8` is our own format (quantize.h), and `quantized` is a checkpoint's (quantization.h).
enum class Format { float32, float16, bfloat16, int8, quantized };

// What a matrix's products use beyond the module's own instructions. Only `avx512` has such tiles.
enum class Extension { none, avx512bf16, amx };
#if defined(TAILRACE_AVX512) && !defined(TAILRACE_OLD_ASSEMBLER)
#define TAILRACE_EXTENSIONS
constexpr bool kHasExtensions = true;
#else
constexpr bool kHasExtensions = false;
#endif
constexpr int kPairedStep = 32;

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
  Extension extension = Extension::none;

  bool on_tiles() const { return kHasExtensions && extension == Extension::amx; }
  // Whether panels are [depth / 2][kPanel] pairs of bfloat16, which multiply inputs of that type.
  bool paired() const {
    return kHasExtensions && format == Format::bfloat16 && extension != Extension::none;
  }
  int depth() const { return paired() ? round_up(k, kPairedStep) : k; }
  // Whether a product first converts its inputs, in scratch memory.
  bool staged() const { return format == Format::int8 || format == Format::quantized || paired(); }
  int panel_width() const {
    if (format == Format::quantized) return quantization.panel_width();
    return format == Format::int8 ? kInt8Panel : kPanel;
  }
  int panels() const { return ceil_div(n, panel_width()); }
  int64_t panel_bytes() const {
    if (format == Format::int8) return group_count(k) * sizeof(Int8Block);
    if (format == Format::quantized) return quantization.panel_bytes();
    return int64_t{depth()} * kPanel * (format == Format::float32 ? 4 : 2);
  }
  int64_t bytes() const {
    const int64_t used = panels() * (panel_bytes() + 2 * sizeof(float) * panel_width()) +
                         (quantization.ordered ? quantization.columns * sizeof(int32_t) : 0);
    return (used + kCacheLine - 1) / kCacheLine * kCacheLine;
  }
  Matrix member(int index) const {
    return {format, n, k, 1, data + index * bytes(), damping, quantization, extension};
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

ALWAYS_INLINE f32v widen_plain(const float* from) { return load(from); }
ALWAYS_INLINE f32v widen_plain(const f16* from) { return widen(from); }
ALWAYS_INLINE f32v widen_plain(const bf16* from) {
  return (f32v)((u32v)extend(reinterpret_cast<const uint16_t*>(from)) << 16);
}

// Quantizes one column at a time, with buffers that it keeps between columns.
class Int8Packer {
 public:
  explicit Int8Packer(const Matrix& matrix)
      : matrix_(matrix),
        groups_(group_count(matrix.k)),
        wide_(groups_ * kGroup + kLanes),
        chunks_(ceil_div(groups_, kLanes)) {}

  template <class W>
  void pack(int column, const W* weights) {
    widen_row(weights);
    f32v largest = {};
    for (int first = 0; first < groups_; first += kLanes) {
      Chunk& chunk = chunks_[first / kLanes];
      UNROLLED_FOR (int i = 0; i < kGroup; ++i)
        chunk.rotated.values[i] = load(wide_.data() + i * groups_ + first);
      chunk.rotated.rotate();
      chunk.scale = chunk.rotated.scale<false>();
      largest = max(largest, lane_indices() < groups_ - first ? chunk.scale : f32v{});
    }
    const float unit = max_lanes(largest) / (kLargestScale - 1);
    matrix_.units()[column] = unit / kGroup;  // Both factors of a product are rotated.
    for (int first = 0; first < groups_; first += kLanes) write(column, first, unit);
  }

 private:
  struct Chunk {
    Groups rotated;
    f32v scale;
  };

  template <class W>
  void widen_row(const W* weights) {
    const float* damping = matrix_.damping;
    float* to = wide_.data();
    int k = 0;
    for (const int whole = matrix_.k - kLanes; k <= whole; k += kLanes) {
      const f32v v = widen_plain(weights + k);
      store(to + k, damping ? v / load(damping + k) : v);
    }
    for (; k < matrix_.k; ++k) to[k] = as_float(weights[k]) / (damping ? damping[k] : 1);
  }

  void write(int column, int first, float unit) const {
    const Chunk& chunk = chunks_[first / kLanes];
    const i32v scale = round_to_int(chunk.scale / unit + 0.501f);  // Never rounded down.
    const f32v inverse = 1.f / (to_float(scale) * unit);
    uint32_t quads[kQuads][kLanes];
    i32v sums[2] = {};
    UNROLLED_FOR (int q = 0; q < kQuads; ++q)
      store(quads[q], chunk.rotated.quad(q, inverse, sums) ^ 0x80808080);
    Int8Block* blocks = matrix_.panel<Int8Block>(column / kInt8Panel) + first;
    const int lane = column % kInt8Panel;
    for (int g = 0, count = std::min(kLanes, groups_ - first); g < count; ++g) {
      blocks[g].scales[lane] = static_cast<uint16_t>(scale[g]);
      UNROLLED_FOR (int q = 0; q < kQuads; ++q) blocks[g].quads[q][lane] = quads[q][g];
    }
  }

  const Matrix& matrix_;
  const int groups_;
  std::vector<float> wide_;  // A column's weights, then zeros.
  std::vector<Chunk> chunks_;
};

// Transposes the first inputs of a whole panel, a vector from each column at a time. Returns how
// many inputs it wrote.
template <class W>
int transpose_panel(W* to, const W* weights, int depth) {
  constexpr int kInLane = 4 / sizeof(W), kStep = kLanes * kInLane;
  const W* at_slot[kPanel];
  for (int column = 0; column < kPanel; ++column)
    at_slot[panel_slot<W>(column)] = weights + int64_t{column} * depth;
  int k = 0;
  for (; k + kStep <= depth; k += kStep) {
    for (int first = 0; first < kPanel; first += kStep) {
      UNROLLED_FOR (int half = 0; half < kInLane; ++half) {
        f32v lanes[kLanes];
        UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
          const W* const* from = at_slot + first + i * kInLane;
          const u32v a = load<u32v>(from[0] + k), b = load<u32v>(from[kInLane - 1] + k);
          // A lane of 16-bit values takes the same input of two neighbouring slots.
          if constexpr (kInLane == 1) lanes[i] = (f32v)a;
          else lanes[i] = (f32v)(half ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16);
        }
        transpose(lanes);
        UNROLLED_FOR (int i = 0; i < kLanes; ++i)
          store(to + (k + i * kInLane + half) * kPanel + first, lanes[i]);
      }
    }
  }
  return k;
}

constexpr int paired_slot(int column, int k) { return (k / 2 * kPanel + column) * 2 + k % 2; }

// Writes a paired panel's first `count` columns.
inline void pack_pairs(bf16* to, const bf16* weights, int count, int depth) {
  int k = 0;
  for (; count == kPanel && k + 2 * kLanes <= depth; k += 2 * kLanes) {
    for (int first = 0; first < kPanel; first += kLanes) {
      f32v lanes[kLanes];
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) lanes[i] = load(weights + (first + i) * depth + k);
      transpose(lanes);
      UNROLLED_FOR (int i = 0; i < kLanes; ++i)
        store(to + paired_slot(first, k) + 2 * i * kPanel, lanes[i]);
    }
  }
  for (; k < depth; ++k)
    for (int i = 0; i < count; ++i) to[paired_slot(i, k)] = weights[i * depth + k];
}

// Fills `matrix` from row-major weights. They must have the matrix's format, unless that is int8.
inline void pack(Pool& pool, Matrix matrix, const void* source, Format source_format,
                 const float* bias) {
  if (bias) std::copy_n(bias, matrix.n, matrix.bias());
  with_element(source_format, [&]<class W>() {
    pool.run(ceil_div(matrix.n, kPanel), [&](int tile, int) {
      const int first = tile * kPanel, count = std::min(kPanel, matrix.n - first);
      const int64_t depth = matrix.k;
      const W* weights = static_cast<const W*>(source) + first * depth;
      if (matrix.format == Format::int8) {
        Int8Packer packer(matrix);
        for (int i = 0; i < count; ++i) packer.pack(first + i, weights + i * depth);
        return;
      }
      W* to = matrix.panel<W>(tile);
      if constexpr (std::is_same_v<W, bf16>) {
        if (matrix.paired()) return pack_pairs(to, weights, count, matrix.k);
      }
      for (int k = count == kPanel ? transpose_panel(to, weights, matrix.k) : 0; k < depth; ++k)
        for (int i = 0; i < count; ++i) to[k * kPanel + panel_slot<W>(i)] = weights[i * depth + k];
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
