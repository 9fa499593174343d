// Decodes the trellis code. kernels/trellis.py is the reference, and defines the terms.
//
// Each byte lane follows a stream of its own, so a stream's earlier symbols are earlier vectors and
// nothing crosses lanes. A step yields a quad of weights for each of a vector's outputs.
#pragma once

#include "quantize.h"

namespace TAILRACE_SET {

constexpr int kAtom = 32;
constexpr int kStreams = 4 * kAtom;
constexpr int kWindow = 12;
constexpr int kLargestLevel = 45;

struct Tables {
  u8v coarse, fine;

  // `both` is the coarse table and then the fine one. `offset` is added to every level.
  Tables(const int8_t* both, int offset) : coarse{}, fine{} {
    for (int i = 0; i < 4 * kLanes; ++i)
      coarse[i] = static_cast<uint8_t>(both[i % 16] + offset), fine[i] = both[16 + i % 16];
  }
};

// Stands in for the predecessor of a matrix's first block.
alignas(64) constexpr uint8_t kNoBlock[4 * kStreams] = {};

// Decodes the weights of kLanes of a block's outputs. The block is [Bits][kStreams] bytes.
template <int Bits>
class Decoder {
 public:
  ALWAYS_INLINE Decoder(const Tables& tables, const uint8_t* block, const uint8_t* previous)
      : tables_(tables), block_(block) {
    UNROLLED_FOR (int age = 1; age < kSymbols; ++age)
      past_[age - 1] = symbol(previous, kQuads - age);
  }

  // Quads must be taken in order, in an unrolled loop.
  ALWAYS_INLINE i32v quad(int q) {
    const u8v now = symbol(block_, q);
    u8v coarse, fine;
    if constexpr (Bits == 4) {
      coarse = (now + past_[0]) + (past_[0] + past_[1]), fine = past_[0];
    } else {
      const u8v half = (now + past_[1]) + (past_[1] + past_[2]);
      coarse = half + half + past_[0], fine = past_[0] + past_[1];
    }
    UNROLLED_FOR (int i = kSymbols - 2; i > 0; --i) past_[i] = past_[i - 1];
    past_[0] = now;
    return (i32v)(look_up(tables_.coarse, coarse) + look_up(tables_.fine, fine));
  }

 private:
  static constexpr int kSymbols = kWindow / Bits;

  static ALWAYS_INLINE u8v symbol(const uint8_t* block, int q) {
    const int byte = q * Bits / 8, shift = q * Bits % 8, inside = std::min(Bits, 8 - shift);
    const uint8_t low = (1 << inside) - 1, high = (1 << Bits) - 1 - low;
    // No instruction set here shifts bytes.
    u8v bits = (u8v)(load<u16v>(block + byte * kStreams) >> shift) & low;
    if (high) bits |= (u8v)(load<u16v>(block + (byte + 1) * kStreams) << inside) & high;
    return bits;
  }

  const Tables& tables_;
  const uint8_t* block_;
  u8v past_[kSymbols - 1];  // The newest first.
};

// Calls f.operator()<Bits>().
template <class F>
ALWAYS_INLINE void with_bits(int bits, F&& f) {
  if (bits == 4) f.template operator()<4>();
  else f.template operator()<3>();
}

}  // namespace TAILRACE_SET
