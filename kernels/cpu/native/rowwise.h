// Ops that treat each token by itself: input building, norms, rotation, and copies and
// pools of rows.
#pragma once

#include "pool.h"
#include "simd.h"

namespace TAILRACE_SET {

constexpr int kBlockSize = 32;
constexpr int kPaddingRow = 0;
constexpr int kRowsPerTile = 4;
// Copying fewer floats than this takes less time than handing them to another thread.
constexpr int kTaskFloats = 16384;

// Rows of floats that need not be adjacent, such as some columns of a wider buffer.
struct Strided {
  float* data;  // Null for an operand that is left out.
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Strided from_column(int column) const { return {data + column, stride}; }
};

// The KV cache slot of `position`, in a sequence whose block table is `blocks`.
ALWAYS_INLINE int64_t slot_of(const int32_t* blocks, unsigned position) {
  return int64_t{blocks[position / kBlockSize]} * kBlockSize + position % kBlockSize;
}

inline void prepare(Pool&, int32_t* tokens, int32_t* rows, int32_t* positions, int32_t* slots,
                    const int32_t* entry_rows, const int32_t* starts, int entries, int32_t* lengths,
                    const int32_t* last_tokens, const int32_t* block_table, int table_width) {
  for (int entry = 0; entry < entries; ++entry) {
    const int row = entry_rows[entry];
    const int32_t* blocks = block_table + int64_t{row} * table_width;
    for (int t = starts[entry]; t < starts[entry + 1]; ++t) {
      const int position = row == kPaddingRow ? 0 : lengths[row]++;
      if (tokens[t] < 0) tokens[t] = last_tokens[row];
      rows[t] = row;
      positions[t] = position;
      slots[t] = static_cast<int32_t>(slot_of(blocks, position));
    }
  }
}

// RMS norm of one vector, or layer norm if `centered`. `out` may be `x`.
inline void normalize(float* out, const float* x, int width, const float* weight, const float* bias,
                      float eps, bool centered) {
  float mean = 0;
  if (centered) {
    f32v sum = {};
    for (int i = 0; i < width; i += kLanes) sum += load_some(x + i, width - i);
    mean = sum_lanes(sum) / static_cast<float>(width);
  }
  f32v squares = {};
  for (int i = 0; i < width; i += kLanes) {
    const f32v v = load_some(x + i, width - i, mean) - mean;
    squares = fma(v, v, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / static_cast<float>(width) + eps);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    const f32v shift = bias ? load_some(bias + i, left) : f32v{};
    store_some(out + i,
               fma((load_some(x + i, left) - mean) * scale, load_some(weight + i, left), shift),
               left);
  }
}

// x = (x + delta_scale * delta) * scale
inline void add_delta(float* x, const float* delta, int width, float delta_scale, float scale) {
  for (int i = 0, left = width; left > 0; i += kLanes, left -= kLanes)
    store_some(x + i, (load_some(x + i, left) + delta_scale * load_some(delta + i, left)) * scale,
               left);
}

inline void norm(Pool& pool, float* out, float* residual, const float* delta, float delta_scale,
                 float residual_scale, int rows, int width, const float* weight, const float* bias,
                 float eps, bool centered, bool normalizes) {
  // A norm of each head has rows too short to be worth handing out a few at a time.
  pool.run_rows(rows, std::max(kRowsPerTile, 2048 / width), [&](int row) {
    const int64_t start = int64_t{row} * width;
    float* x = residual + start;
    if (delta) add_delta(x, delta + start, width, delta_scale, residual_scale);
    if (normalizes) return normalize(out + start, x, width, weight, bias, eps, centered);
    for (int i = 0, left = width; left > 0; i += kLanes, left -= kLanes)
      store_some(out + start + i, load_some(x + i, left) * load_some(weight + i, left), left);
  });
}

// `angles` holds rotated / 2 cosines, then as many sines, for the start of each half of the head.
inline void rotate_head(float* head, const float* angles, int head_dim, int rotated) {
  for (int i = 0, half = head_dim / 2, pairs = rotated / 2; i < pairs; i += kLanes) {
    const int left = pairs - i;
    const f32v a = load_some(head + i, left), b = load_some(head + half + i, left);
    const f32v cos = load_some(angles + i, left), sin = load_some(angles + pairs + i, left);
    store_some(head + i, a * cos - b * sin, left);
    store_some(head + half + i, b * cos + a * sin, left);
  }
}

inline void rotate(Pool& pool, Strided x, int rows, int heads, int head_dim, const float* rope,
                   const int32_t* positions) {
  pool.run_rows(rows, kRowsPerTile, [&](int row) {
    const float* angles = rope + int64_t{positions[row]} * head_dim;
    for (int h = 0; h < heads; ++h) rotate_head(x[row] + h * head_dim, angles, head_dim, head_dim);
  });
}

// Rotates neighbouring pairs in the last `rotated` dimensions of each head. `angles` holds
// rotated / 2 cosines, then as many sines.
inline void rotate_pairs(float* x, int heads, int dim, const float* angles, int rotated,
                         bool inverse) {
  const f32v signs = (lane_indices() & 1) == int{inverse} ? splat(-1.f) : splat(1.f);
  const auto each_twice = [](const float* from, int count) {
    f32v v = {};
    UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane)
      v[lane] = from[std::min(lane, count - 1) / 2];
    return v;
  };
  // All heads share the factors, which are laid out for kShared dimensions at a time.
  constexpr int kShared = 64;
  for (int begin = 0; begin < rotated; begin += kShared) {
    const int count = std::min(kShared, rotated - begin);
    f32v cos[kShared / kLanes], sin[kShared / kLanes];
    for (int i = 0; i < count; i += kLanes) {
      cos[i / kLanes] = each_twice(angles + (begin + i) / 2, count - i);
      sin[i / kLanes] = each_twice(angles + (rotated + begin + i) / 2, count - i) * signs;
    }
    for (int h = 1; h <= heads; ++h)
      for (int i = 0; i < count; i += kLanes) {
        float* at = x + h * dim - rotated + begin + i;
        const f32v v = load_some(at, count - i);
        store_some(at, v * cos[i / kLanes] + swap_lanes<1>(v) * sin[i / kLanes], count - i);
      }
  }
}

inline void rotate_tail(Pool& pool, float* x, int rows, int heads, int dim, const float* rope,
                        int rotated, const int32_t* positions, bool inverse) {
  pool.run_rows(rows, ceil_div(kTaskFloats, std::max(1, heads * rotated)), [&](int row) {
    rotate_pairs(x + int64_t{row} * heads * dim, heads, dim,
                 rope + int64_t{positions[row]} * rotated, rotated, inverse);
  });
}

inline void select(Pool& pool, float* out, const float* x, const int32_t* indices, int rows,
                   int width) {
  pool.run_rows(rows, 8 * kRowsPerTile, [&](int row) {
    std::copy_n(x + int64_t{indices[row]} * width, width, out + int64_t{row} * width);
  });
}

// out[i] = the mean or the maximum of the rows bounds[2 * i] to bounds[2 * i + 1]. NaN spreads.
inline void pool_rows(Pool& pool, Strided out, Strided x, const int32_t* bounds, int rows,
                      int width, bool maximum) {
  pool.run_rows(rows, 1, [&](int row) {
    const int begin = bounds[2 * row], end = bounds[2 * row + 1];
    float* to = out[row];
    std::copy_n(x[begin], width, to);
    for (int t = begin + 1; t < end; ++t)
      for (int i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
        const f32v kept = load_some(to + i, left), v = load_some(x[t] + i, left);
        store_some(to + i, maximum ? (v == v ? max(v, kept) : v) : kept + v, left);
      }
    for (int i = 0, left = width; !maximum && left > 0; i += kLanes, left -= kLanes)
      store_some(to + i, load_some(to + i, left) / static_cast<float>(end - begin), left);
  });
}

// Copies `size` bytes from each row of `flat` to its block of `memory`, or the reverse.
inline void copy_blocks(Pool& pool, char* memory, int64_t memory_stride, char* flat,
                        int64_t flat_stride, const int32_t* blocks, int count, int64_t size,
                        bool to_blocks) {
  constexpr int64_t kPiece = 256 << 10;
  const int pieces = static_cast<int>((size + kPiece - 1) / kPiece);
  pool.run(count * pieces, [&](int tile, int) {
    const int64_t i = tile / pieces, at = tile % pieces * kPiece;
    char *block = memory + blocks[i] * memory_stride + at, *row = flat + i * flat_stride + at;
    std::memcpy(to_blocks ? block : row, to_blocks ? row : block, std::min(kPiece, size - at));
  });
}

}  // namespace TAILRACE_SET
