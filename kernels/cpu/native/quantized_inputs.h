// The activations that a checkpoint's quantized matrix multiplies, laid out [chunk][row].
//
// For FP8 codes they stay floats. For integer codes they are rounded to int8, in groups of 32 if
// the format `sums_blocks` and otherwise of 16. kernels/reference/int8.py has the reference.
//
// The codes can't be rotated or bounded as our own int8 weights are. So without VNNI, a group's
// scale alone keeps the sums within 16 bits, by two limits that bind only for wide codes:
// - on the sum of magnitudes in each half of the group (bytes 0-1 of every quad, or bytes 2-3), so
//   that the half's dot product with the largest values fits;
// - on the sum of two neighbours, so that their product with the highest levels never saturates.
#pragma once

#include "matrix.h"
#include "quad.h"

namespace TAILRACE_SET {

struct RoundedChunk {
  int32_t quads[kChunk / 4];
  int32_t biases[kChunkSubgroups];  // These two are at the index of a group's first subgroup.
  float scales[kChunkSubgroups];
  float sums[kChunkSubgroups];  // Of the rounded values in each group of the matrix's offsets.
};

struct FloatChunk {
  float values[kChunk + kCacheLine / sizeof(float)];  // Padded, or rows would share cache sets.
};

inline int64_t input_chunk_bytes(const Quantization& format) {
  return format.fp8 ? sizeof(FloatChunk) : sizeof(RoundedChunk);
}

// Rounds `count` values, a multiple of kGroup, in groups of `Size`.
template <int Size>
void round_chunk(RoundedChunk& to, const float* x, int count, const Quantization& format) {
  constexpr int V = Size / kLanes;
  // Rounding adds at most a half to each value.
  const float per_half = 1 / (32767 / format.largest - Size / 4 - 0.5f);
  const float per_pair = 1 / (32767 / std::min(255, format.largest + format.zero) - 1.f);
  const auto sum_halves = [](f32v v) {
    if constexpr (kLanes > 8) v += swap_lanes<8 % kLanes>(v);
    if constexpr (kLanes > 4) v += swap_lanes<4 % kLanes>(v);
    return v + swap_lanes<1>(v);
  };
  std::fill_n(to.sums, kChunkSubgroups, 0.f);
  for (int at = 0, zero = format.zero, shift = format.factors[2].shift; at < count; at += Size) {
    f32v largest = {}, pairs = {}, halves = {}, sums = {};
    UNROLLED_FOR (int v = 0; v < V; ++v) {
      const f32v a = load(x + at + v * kLanes);
      largest = max(largest, abs(a));
      pairs = max(pairs, abs(a + swap_lanes<1>(a)));
      halves += abs(a);
    }
    halves = sum_halves(halves);
    // The floor keeps the inverse finite, and is NaN if any value is not finite.
    const f32v floor = fma(halves + swap_lanes<2>(halves), f32v{}, splat(1e-18f));
    f32v bound = largest * (1 / kLargestCode);
    if constexpr (!kWideSums) bound = max(bound, max(pairs * per_pair, halves * per_half));
    const int subgroup = at / kSubgroup;
    const float scale = to.scales[subgroup] = max_lanes(max(bound, floor));
    UNROLLED_FOR (int v = 0; v < V; ++v) {
      const f32v shifted = load(x + at + v * kLanes) * (1 / scale) + kRounder;
      store_low_bytes(to.quads + (at + v * kLanes) / 4, (i32v)shifted);
      sums += shifted - kRounder;
    }
    const i32v codes = round_to_int(sums = sum_halves(sums));
    to.biases[subgroup] = quad_bias(codes, (i32v)swap_lanes<2>((f32v)codes), zero)[0];
    to.sums[subgroup >> shift] += (sums[0] + sums[2]) * scale;
  }
}

// Writes a row's chunks, `stride` bytes apart, from its `matrix.k` inputs.
inline void stage_inputs(char* to, int64_t stride, const float* x, const Matrix& matrix) {
  const Quantization& format = matrix.quantization;
  const int32_t* order = matrix.order();
  for (int first = 0; first < format.columns; first += kChunk, to += stride) {
    const int count = std::min(kChunk, format.columns - first);
    const int padded = round_up(count, kGroup);
    alignas(64) float gathered[kChunk];
    const float* from = order || count < padded ? gathered : x + first;
    for (int k = 0; from == gathered && k < padded; ++k) {
      const int input = k >= count ? -1 : order ? order[first + k] : first + k;
      gathered[k] = input < 0 ? 0 : x[input];
    }
    if (format.fp8) std::copy_n(from, padded, reinterpret_cast<FloatChunk*>(to)->values);
    else
      (format.sums_blocks()
           ? round_chunk<kGroup>
           : round_chunk<kSubgroup>)(*reinterpret_cast<RoundedChunk*>(to), from, padded, format);
  }
}

}  // namespace TAILRACE_SET
