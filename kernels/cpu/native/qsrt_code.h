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
  int16_t levels[4096];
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

#elif defined(TAILRACE_AVX2)

ALWAYS_INLINE u16v high_product(u16v a, uint16_t b) {
  return (u16v)_mm256_mulhi_epu16((__m256i)a, (__m256i)(b - u16v{}));
}

ALWAYS_INLINE u16v mirrored(u16v v) {
  u8v table = {};
  UNROLLED_FOR (int i = 0; i < 4 * kLanes; ++i)
    table[i] = static_cast<uint8_t>((i & 1) << 7 | (i & 2) << 5 | (i & 4) << 3 | (i & 8) << 1);
  return (u16v)look_up(table, (u8v)(v << 8 & 0xf00));
}

#elif defined(TAILRACE_NEON)

ALWAYS_INLINE u16v high_product(u16v a, uint16_t b) {
  return vuzp2q_u16((u16v)vmull_n_u16(vget_low_u16(a), b), (u16v)vmull_high_n_u16(a, b));
}

ALWAYS_INLINE u16v mirrored(u16v v) { return (u16v)vrbitq_u8((u8v)v) << 8 & 0xf000; }

#else

// By long multiplication of bytes, which needs only 16-bit lanes.
ALWAYS_INLINE u16v high_product(u16v a, uint16_t b) {
  const u16v high = a >> 8, low = a & 0xff;
  const uint16_t b_high = b >> 8, b_low = b & 0xff;
  const u16v middle = high * b_low + (low * b_low >> 8), other = low * b_high + (middle & 0xff);
  return high * b_high + (middle >> 8) + (other >> 8);
}

ALWAYS_INLINE u16v mirrored(u16v v) {
  return ((v & 5) * 0x8800 & 0xa000) | ((v & 10) * 0x2200 & 0x5000);
}

#endif

// The ranks in the 2 * kLanes lanes of a strip from `lane` on.
template <int Bits>
class StripRanks {
 public:
  // Reads up to a tile's width of words past the strip.
  ALWAYS_INLINE StripRanks(const uint16_t* strip, int lane) {
    UNROLLED_FOR (int i = 0; i < Bits; ++i) words_[i + 1] = load<u16v>(strip + i * kStrip + lane);
    // A run's first windows reach into the run before it. The first run follows the tile's last.
    const uint16_t* last = strip + (Bits - 1) * kStrip + lane;
    u16v lanes = {};
    UNROLLED_FOR (int i = 0; i < 2 * kLanes; ++i) lanes[i] = i;
    const auto first = (lanes + static_cast<uint16_t>(lane)) % kTile == 0;
    words_[0] = first ? load<u16v>(last + kTile - 1) : load<u16v>(last - 1);
  }

  // Of symbol `n` of every run. `n` must be a constant.
  ALWAYS_INLINE u16v at(int n) const {
    constexpr uint16_t kMask = 0xffff >> Bits;
    const u16v now = window(n), history = (window(n - 1) & kMask) ^ now >> (Bits + 11);
    const u16v mixed = history ^ (history << 11 & kMask);
    // The halves of 0x3FA7D929 * mixed + 0xC928FD8E. Taking the low half's carry as 1 is right in
    // the top `Bits` bits, for every window.
    const u16v low = mixed * 0xD929 + 0xFD8E;
    const u16v high = mixed * 0x3FA7 + high_product(mixed, 0xD929) + 0xC929;
    const u16v top = high ^ mirrored(now);
    return top ^ ((top ^ low) & kMask);
  }

 private:
  ALWAYS_INLINE u16v window(int n) const {
    const int word = (n + 1) * Bits / 16, taken = (n + 1) * Bits % 16;
    return taken ? words_[word] << taken | words_[word + 1] >> (16 - taken) : words_[word];
  }

  u16v words_[Bits + 1];
};

// `levels(n)` gives the levels of symbol `n` of every run.
#if defined(TAILRACE_AVX512) || defined(TAILRACE_AVX512BW)

template <int Bits>
struct StripDecoder {
  const Codebook& book;
  StripRanks<Bits> ranks;

  ALWAYS_INLINE i32v levels(int n) const { return levels_of(ranks.at(n), book); }
};

#else

constexpr int kDecoded = kTile * 2 * kLanes;

// Replaces places in the codebook with their levels. On Zen 5, these plain loads make a product
// 1.5 times as fast as AVX2's gathers do.
__attribute__((noinline)) inline void look_up_levels(uint16_t* __restrict places,
                                                     const Codebook& book) {
  const char* before = reinterpret_cast<const char*>(&book) + offsetof(Codebook, levels) - 2;
  UNROLLED_FOR (int i = 0; i < kDecoded; i += 2) {
    // One load puts the second level in the high half, and another replaces the low half.
    uint32_t both = load<uint32_t>(before + 2 * size_t{places[i + 1]});
#if defined(__x86_64__)
    asm("movw %1, %w0" : "+r"(both) : "m"(book.levels[places[i]]));  // Compilers shift and mask.
#else
    both = (both & 0xffff0000) | static_cast<uint16_t>(book.levels[places[i]]);
#endif
    store(places + i, both);
  }
}

template <int Bits>
class StripDecoder {
 public:
  ALWAYS_INLINE StripDecoder(const Codebook& book, StripRanks<Bits> ranks) {
    UNROLLED_FOR (int n = 0; n < kTile; ++n) store(levels_ + n * 2 * kLanes, ranks.at(n) >> 4);
    look_up_levels(levels_, book);
  }

  ALWAYS_INLINE i32v levels(int n) const { return load<i32v>(levels_ + n * 2 * kLanes); }

 private:
  alignas(i32v) uint16_t levels_[kDecoded];
};

#endif

// Rearranges a tile, as a package stores it, into one side of a strip.
inline void pack_tile(uint16_t* side, const uint8_t* tile, int bits) {
  for (int run = 0; run < kTile; ++run) {
    // The string starts with the high half of each little-endian 32-bit word.
    for (int i = 0; i < bits; ++i)
      side[i * kStrip + run] = load<uint16_t>(tile + 2 * ((run * bits + i) ^ 1));
  }
}

}  // namespace TAILRACE_SET
