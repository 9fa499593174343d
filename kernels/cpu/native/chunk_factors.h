// The scales and offsets of one chunk of a quantized panel, in the forms that products read.
//
// Most forms give a float `scale` for each group. A `kFolded` one gives a small integer, `fine`,
// which the instruction that widens the 16-bit sums applies for nothing. Its products are summed
// over the chunk, and then multiplied by the chunk's `coarse` scale. Unless a form is `kBiased`,
// its format's `quad_bias` is zero, and products skip it.
#pragma once

#include "quantized_inputs.h"

namespace TAILRACE_SET {

// Any format's factors, converted to floats.
struct ChunkFactors {
  static constexpr bool kFolded = false, kBiased = true;
  Multipliers<kInt8Panel> scales, offsets;
  int offset_groups;

  ALWAYS_INLINE void read(const char* chunk, const Quantization& format, int blocks) {
    offset_groups = 0;
    scales.read(chunk, &format.factors[0]);
    if (!format.has_offsets()) return;
    offsets.read(chunk, &format.factors[2]);
    offset_groups = ((2 * blocks - 1) >> offsets.shift) + 1;
  }

  ALWAYS_INLINE f32v scale(int subgroup, int v) const {
    return load(scales.of_subgroup(subgroup) + v * kLanes);
  }
  ALWAYS_INLINE f32v offset(int group, int v) const {
    return load(offsets.values[group] + v * kLanes);
  }
};

// The factors of GGUF's K types: a byte for each group of `Size` inputs, times a float16 for the
// chunk. Unsigned ones come with offsets of the same form. Converting them as they are used, where
// ChunkFactors takes a pass of its own, saves a quarter of one row's time.
template <int Size, bool Signed>
struct ByteFactors {
  static constexpr bool kFolded = !kWideSums, kBiased = Signed || kWideSums;
  static constexpr int kShift = Size / kGroup, kGroups = kChunk / Size;
  static constexpr int kFineBytes = kGroups * kInt8Panel;
  static constexpr int kPairBytes = kFineBytes + sizeof(f16) * kInt8Panel;
  static constexpr int offset_groups = Signed ? 0 : kGroups;
  f32v coarse[2], coarse_offset[2];
  const uint8_t* bytes;

  static bool describe(const Quantization& format) {
    const auto fits = [](const Factor* pair) {
      return pair[0].type == (Signed ? Number::int8 : Number::uint8) && pair[0].shift == kShift &&
             pair[1].type == Number::float16 && pair[1].groups() == 1 && !pair[1].divides;
    };
    return format.columns % kChunk == 0 && fits(&format.factors[0]) &&
           (Signed ? !format.has_offsets() : format.zero == 0 && fits(&format.factors[2]));
  }

  ALWAYS_INLINE void read(const char* chunk, const Quantization&, int) {
    bytes = reinterpret_cast<const uint8_t*>(chunk);
    const f16* scales = reinterpret_cast<const f16*>(chunk + kFineBytes);
    UNROLLED_FOR (int v = 0; v < 2; ++v) {
      coarse[v] = widen(scales + v * kLanes);
      if constexpr (!Signed) coarse_offset[v] = widen(scales + kPairBytes / 2 + v * kLanes);
    }
  }

  ALWAYS_INLINE i32v byte(int subgroup, int v) const {
    const i32v bits = extend(bytes + (subgroup >> kShift) * kInt8Panel + v * kLanes);
    return Signed ? (bits ^ 128) - 128 : bits;
  }
  ALWAYS_INLINE QuadScale fine(int subgroup, int v) const { return quad_scale(byte(subgroup, v)); }
  ALWAYS_INLINE f32v scale(int subgroup, int v) const {
    return to_float(byte(subgroup, v)) * coarse[v];
  }
  ALWAYS_INLINE f32v offset(int group, int v) const {
    return to_float(extend(bytes + kPairBytes + group * kInt8Panel + v * kLanes)) *
           coarse_offset[v];
  }
};

// Folded ByteFactors, converted once for the many rows that read them.
template <class Bytes>
struct FoldedFactors : Bytes {
  QuadScale fines[Bytes::kGroups][2];
  f32v offsets[Bytes::kGroups][2];

  ALWAYS_INLINE void read(const char* chunk, const Quantization& format, int blocks) {
    Bytes::read(chunk, format, blocks);
    for (int g = 0; g < Bytes::kGroups; ++g) {
      UNROLLED_FOR (int v = 0; v < 2; ++v) {
        fines[g][v] = Bytes::fine(g << Bytes::kShift, v);
        if constexpr (Bytes::offset_groups > 0) offsets[g][v] = Bytes::offset(g, v);
      }
    }
  }

  ALWAYS_INLINE QuadScale fine(int subgroup, int v) const {
    return fines[subgroup >> Bytes::kShift][v];
  }
  ALWAYS_INLINE f32v offset(int group, int v) const { return offsets[group][v]; }
};

// Calls f.operator()<Factors>(). They are ByteFactors for Q4_K, Q5_K and Q6_K, of which most files
// are made.
template <int Size, class Codes, class F>
ALWAYS_INLINE void with_factors(const Quantization& format, const F& f) {
  if constexpr (Codes::kBits == 6 || (Size == kGroup && Codes::kBits < 6 && !Codes::kTabled)) {
    using Bytes = ByteFactors<Size, Codes::kBits == 6>;
    if (Bytes::describe(format)) return f.template operator()<Bytes>();
  }
  f.template operator()<ChunkFactors>();
}

// The sums to which a chunk's products are added.
template <class Factors, int R>
ALWAYS_INLINE void begin_chunk(f32v (&sums)[R][2], const f32v (*totals)[2]) {
  UNROLLED_FOR (int i = 0; i < 2 * R; ++i)
    sums[i / 2][i % 2] = Factors::kFolded ? f32v{} : totals[i / 2][i % 2];
}

// Makes the new totals from a chunk's `sums`, less its offsets.
template <int R, class Factors>
ALWAYS_INLINE void end_chunk(f32v (*totals)[2], const f32v (&sums)[R][2], const RoundedChunk* x,
                             const Factors& chunk) {
  f32v all[R][2];
  UNROLLED_FOR (int i = 0; i < 2 * R; ++i) {
    const int r = i / 2, v = i % 2;
    if constexpr (Factors::kFolded) all[r][v] = fma(sums[r][v], chunk.coarse[v], totals[r][v]);
    else all[r][v] = sums[r][v];
  }
  const auto subtract = [&](int g) __attribute__((always_inline)) {
    UNROLLED_FOR (int i = 0; i < 2 * R; ++i)
      all[i / 2][i % 2] = fma(-chunk.offset(g, i % 2), splat(x[i / 2].sums[g]), all[i / 2][i % 2]);
  };
  if constexpr (std::is_same_v<Factors, ChunkFactors>) {
    for (int g = 0; g < chunk.offset_groups; ++g) subtract(g);
  } else {
    UNROLLED_FOR (int g = 0; g < Factors::offset_groups; ++g) subtract(g);
  }
  UNROLLED_FOR (int i = 0; i < 2 * R; ++i) totals[i / 2][i % 2] = all[i / 2][i % 2];
}

}  // namespace TAILRACE_SET
