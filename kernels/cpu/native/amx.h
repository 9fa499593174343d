// What the products on AMX share: the shapes of its eight tile registers, and prefetching.
#pragma once

#include <immintrin.h>

#include <array>

#include "panel.h"

namespace TAILRACE_SET {

constexpr int kTileRowBytes = 64;
constexpr int kPanelRowBytes = 2 * kTileRowBytes;  // A panel is two tiles wide, in every format.

// Holds the thread's tile registers. Torch may use them between two of our kernels, so no shapes
// are kept from one panel to the next.
class Tiles {
 public:
  struct Shape {
    int rows, bytes = kTileRowBytes;
  };

  // A register with no rows must not be used.
  void configure(const std::array<Shape, 8>& shapes) {
    for (int i = 0; i < 8; ++i)
      config_.rows[i] = shapes[i].rows, config_.bytes[i] = shapes[i].rows ? shapes[i].bytes : 0;
    // GCC's tile intrinsics don't declare all the memory that they read.
    asm volatile("" : "+m"(config_)::"memory");
    _tile_loadconfig(&config_);
    asm volatile("" : "+m"(config_));
  }

  ~Tiles() { _tile_release(); }

 private:
  struct alignas(64) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16] = {};
    uint8_t rows[16] = {};
  } config_;
};

// Prefetches a panel's worth of memory, a little at each of the `steps` of each pass over its rows.
// A single pass streams its own weights, and several share the prefetch of the next panel.
class PanelAhead {
 public:
  PanelAhead(const Matrix& matrix, int panel, int passes, int steps)
      : next_(matrix.panel<char>(panel) + (passes == 1 ? 4096 : matrix.panel_bytes())),
        stride_(ceil_div(static_cast<int>(matrix.panel_bytes()), passes * steps)) {}

  ALWAYS_INLINE void step() {
    for (int at = 0; at < stride_; at += kCacheLine) __builtin_prefetch(next_ + at, 0, 2);
    next_ += stride_;
  }

 private:
  const char* next_;
  int stride_;
};

}  // namespace TAILRACE_SET
