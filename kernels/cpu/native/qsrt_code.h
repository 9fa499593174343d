// Decodes QSRT's tiles. kernels/qsrt.py is the reference, and defines the terms.
//
// A tile's 256 symbols are cut into 16 runs of 16, and each 16-bit lane follows one run. Two
// neighbouring lanes then always hold inputs i and i + 4 of one output, which is the form that
// `pair_dot` takes. A strip is two tiles side by side, 16 inputs by 32 outputs, stored as
// [Bits words of a run][32 lanes].
#pragma once

#include <utility>

#include "simd.h"

namespace TAILRACE_SET {

constexpr int kTile = 16;
constexpr int kStrip = 2 * kTile;
constexpr int kRecord = 128;
constexpr int kRecordTiles = kRecord / kTile;
constexpr float kLevelUnit = 0x1p-9f;

// The codebook's values as integer levels. `_tables` in kernels/cpu/qsrt.py fills and explains it.
struct Codebook {
  int16_t slopes[64], bases[64], slots[64], inner[64], tail[32];
  int16_t levels[4096], padding[32];
};

// Each set defines the following. `mirrored` reverses a lane's low four bits into its top four.
#if defined(TAILRACE_AVX512) || defined(TAILRACE_AVX512BW)

ALWAYS_INLINE u16v high_product(u16v a, uint16_t b) {
  return (u16v)_mm512_mulhi_epu16((__m512i)a, (__m512i)(b - u16v{}));
}

ALWAYS_INLINE u16v mirrored(u16v v) {
  constexpr u16v kTable = {0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15,
                           0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15};
  return (u16v)_mm512_permutexvar_epi16((__m512i)v, (__m512i)(kTable << 12));
}

// Five permutations find 32 levels in a fraction of the time of two gathers.
ALWAYS_INLINE i32v levels_of(u16v ranks, const Codebook& book) {
  const auto among64 = [](const int16_t* table, u16v index) {
    return (u16v)_mm512_permutex2var_epi16(load<__m512i>(table), (__m512i)index,
                                           load<__m512i>(table + 32));
  };
  const u16v positive = (u16v)((i16v)ranks >> 15), folded = ranks ^ positive;
  const u16v place = folded >> 4, segment = folded >> 9, slope = among64(book.slopes, segment);
  const u16v lined = among64(book.slots, (among64(book.bases, segment) + slope * place) >> 10);
  const u16v tail = (u16v)_mm512_permutexvar_epi16((__m512i)place, load<__m512i>(book.tail));
  const u16v inner = among64(book.inner, place);
  const u16v level = segment == 0 ? tail : slope == 0 ? inner : lined;
  return (i32v)((level ^ positive) - positive);
}

#else

ALWAYS_INLINE u16v mirrored(u16v v) {
  u8v table = {};
  UNROLLED_FOR (int i = 0; i < 4 * kLanes; ++i)
    table[i] = static_cast<uint8_t>((i & 1) << 7 | (i & 2) << 5 | (i & 4) << 3 | (i & 8) << 1);
  return (u16v)look_up(table, (u8v)(v << 8 & 0xf00));
}

#if defined(TAILRACE_AVX2)

ALWAYS_INLINE u16v high_product(u16v a, uint16_t b) {
  return (u16v)_mm256_mulhi_epu16((__m256i)a, (__m256i)(b - u16v{}));
}

ALWAYS_INLINE i32v levels_of(u16v ranks, const Codebook& book) {
  const auto gather = [](const int16_t* table, u32v places) {
    return _mm256_i32gather_epi32(reinterpret_cast<const int*>(table), (__m256i)places, 2);
  };
  const int16_t* table = reinterpret_cast<const int16_t*>(&book) + offsetof(Codebook, levels) / 2;
  return (i32v)_mm256_blend_epi16(gather(table, (u32v)ranks >> 4 & 0xfff),
                                  gather(table - 1, (u32v)ranks >> 20), 0xaa);
}

#else

ALWAYS_INLINE u16v high_product(u16v a, uint16_t b) {
  return (u16v)((((u32v)a & 0xffff) * b) >> 16 | ((((u32v)a >> 16) * b) & 0xffff0000));
}

ALWAYS_INLINE i32v levels_of(u16v ranks, const Codebook& book) {
  const u16v places = ranks >> 4;
  i16v levels = {};
  UNROLLED_FOR (int i = 0; i < 2 * kLanes; ++i) levels[i] = book.levels[places[i]];
  return (i32v)levels;
}

#endif
#endif

// Decodes the 2 * kLanes lanes of a strip from `lane` on.
template <int Bits>
class StripDecoder {
 public:
  // Reads up to a tile's width of words past the strip.
  ALWAYS_INLINE StripDecoder(const Codebook& book, const uint16_t* strip, int lane) : book_(book) {
    UNROLLED_FOR (int i = 0; i < Bits; ++i) words_[i + 1] = load<u16v>(strip + i * kStrip + lane);
    // A run's first windows reach into the run before it. The first run follows the tile's last.
    const uint16_t* last = strip + (Bits - 1) * kStrip + lane;
    u16v lanes = {};
    UNROLLED_FOR (int i = 0; i < 2 * kLanes; ++i) lanes[i] = i;
    const auto first = (lanes + static_cast<uint16_t>(lane)) % kTile == 0;
    words_[0] = first ? load<u16v>(last + kTile - 1) : load<u16v>(last - 1);
  }

  // The levels of symbol `n` of every run. `n` must be a constant.
  ALWAYS_INLINE i32v levels(int n) const {
    constexpr uint16_t kMask = 0xffff >> Bits;
    const u16v now = window(n), history = (window(n - 1) & kMask) ^ now >> (Bits + 11);
    const u16v mixed = history ^ (history << 11 & kMask);
    // The halves of 0x3FA7D929 * mixed + 0xC928FD8E. Taking the low half's carry as 1 is right in
    // the top `Bits` bits, for every window.
    const u16v low = mixed * 0xD929 + 0xFD8E;
    const u16v high = mixed * 0x3FA7 + high_product(mixed, 0xD929) + 0xC929;
    const u16v top = high ^ mirrored(now);
    return levels_of(top ^ ((top ^ low) & kMask), book_);
  }

 private:
  ALWAYS_INLINE u16v window(int n) const {
    const int word = (n + 1) * Bits / 16, taken = (n + 1) * Bits % 16;
    return taken ? words_[word] << taken | words_[word + 1] >> (16 - taken) : words_[word];
  }

  const Codebook& book_;
  u16v words_[Bits + 1];
};

// Rearranges a tile, as a package stores it, into one side of a strip.
inline void pack_tile(uint16_t* side, const uint8_t* tile, int bits) {
  for (int run = 0; run < kTile; ++run) {
    // The string starts with the high half of each little-endian 32-bit word.
    for (int i = 0; i < bits; ++i)
      side[i * kStrip + run] = load<uint16_t>(tile + 2 * ((run * bits + i) ^ 1));
  }
}

}  // namespace TAILRACE_SET
