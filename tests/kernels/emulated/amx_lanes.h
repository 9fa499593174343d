// The AMX instructions that the kernels use. Each traps where the real one would fault.
#pragma once

#include <cstring>

#include "avx512_lanes.h"

struct EmulatedTile {
  int rows, bytes;
  uint8_t data[16][64];

  template <class T>
  T at(int row, int index) const {
    T value;
    std::memcpy(&value, data[row] + index * sizeof(T), sizeof(T));
    return value;
  }
};

inline thread_local EmulatedTile emulated_tiles[8];

inline void emulated_require(bool condition) {
  if (!condition) __builtin_trap();
}

inline EmulatedTile& emulated_tile(int index) {
  emulated_require(index < 8 && emulated_tiles[index].rows && emulated_tiles[index].bytes % 4 == 0);
  return emulated_tiles[index];
}

inline void _tile_release() { std::memset(emulated_tiles, 0, sizeof emulated_tiles); }

__attribute__((noinline)) inline void _tile_loadconfig(const void* from) {
  const uint8_t* config = static_cast<const uint8_t*>(from);
  emulated_require(config[0] == 1);
  // The row to start at, the reserved bytes, and the shapes of registers that don't exist.
  for (int i = 1; i < 64; ++i)
    if (i < 16 || (i >= 32 && i < 48) || i >= 56) emulated_require(config[i] == 0);
  for (int i = 0; i < 8; ++i) {
    const int rows = config[48 + i], bytes = config[16 + 2 * i] | config[17 + 2 * i] << 8;
    emulated_require(rows <= 16 && bytes <= 64 && !rows == !bytes);
    emulated_tiles[i] = {rows, bytes, {}};
  }
}

inline void _tile_zero(int index) { std::memset(emulated_tile(index).data, 0, 16 * 64); }

__attribute__((noinline)) inline void _tile_loadd(int index, const void* from, long stride) {
  EmulatedTile& tile = emulated_tile(index);
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(tile.data[row], static_cast<const char*>(from) + row * stride, tile.bytes);
}

__attribute__((noinline)) inline void _tile_stored(int index, void* to, long stride) {
  const EmulatedTile& tile = emulated_tile(index);
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, tile.data[row], tile.bytes);
}

// Replaces each sum with update(sum, a, b, its row, its column).
template <class Sum, class Update>
void emulated_product(int to, int left, int right, const Update& update) {
  EmulatedTile &c = emulated_tile(to), &a = emulated_tile(left), &b = emulated_tile(right);
  emulated_require(to != left && to != right && left != right);
  emulated_require(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows);
  for (int m = 0; m < c.rows; ++m)
    for (int n = 0; n < c.bytes / 4; ++n) {
      const Sum sum = update(c.at<Sum>(m, n), a, b, m, n);
      std::memcpy(c.data[m] + 4 * n, &sum, 4);
    }
}

__attribute__((noinline)) inline void _tile_dpbsud(int to, int left, int right) {
  emulated_product<uint32_t>(
      to, left, right,
      [](uint32_t sum, const EmulatedTile& a, const EmulatedTile& b, int m, int n) {
        for (int i = 0; i < a.bytes; ++i)
          sum += a.at<int8_t>(m, i) * b.at<uint8_t>(i / 4, 4 * n + i % 4);
        return sum;
      });
}

__attribute__((noinline)) inline void _tile_dpbf16ps(int to, int left, int right) {
  emulated_product<float>(
      to, left, right, [](float sum, const EmulatedTile& a, const EmulatedTile& b, int m, int n) {
        float chains[2] = {};  // Of the even inputs, and of the odd.
        for (int i = 0; i < a.bytes / 2; ++i)
          chains[i % 2] = emulated_bf16_fma(a.at<uint16_t>(m, i),
                                            b.at<uint16_t>(i / 2, 2 * n + i % 2), chains[i % 2]);
        return emulated_flush(emulated_flush(sum) + emulated_flush(chains[0] + chains[1]));
      });
}
