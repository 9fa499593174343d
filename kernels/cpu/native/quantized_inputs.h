// The activations that a checkpoint's quantized matrix multiplies, laid out [chunk][row].
//
// For FP8 codes they stay floats. For integer codes they are rounded to int8 in subgroups of 16,
// and kernels/reference/int8.py has the reference. The codes can't be rotated or bounded as our own
// int8 weights are, so a subgroup's scale alone keeps the sums of AVX2's byte multiply within 16
// bits:
// - The magnitudes in each half of the subgroup (bytes 0-1 of every quad, or bytes 2-3) sum to at
// most
//   255, so a half's dot product with codes from -128 to 127 is at most 32,640.
// - Two neighbours sum to at most 128 in magnitude, so their product never saturates.
#pragma once

#include "matrix.h"
#include "quad.h"

namespace TAILRACE_SET {

constexpr float kLargestHalfSum = 250.5f;  // Rounding 8 values adds at most 4.

struct RoundedChunk {
  int32_t quads[kChunk / 4];
  int32_t biases[kChunkSubgroups];
  float scales[kChunkSubgroups];
  float sums[kChunkSubgroups];  // Of the rounded values in each group of the matrix's offsets.
};

struct FloatChunk {
  float values[kChunk + kCacheLine / sizeof(float)];  // Padded, or rows would share cache sets.
};

inline int64_t input_chunk_bytes(const Quantization& format) {
  return format.fp8 ? sizeof(FloatChunk) : sizeof(RoundedChunk);
}

// Returns the sum of the subgroup's rounded values.
ALWAYS_INLINE float round_subgroup(RoundedChunk& to, int subgroup, const float* x) {
  constexpr int V = kSubgroup / kLanes;
  const auto sum_halves = [](f32v v) {
    if constexpr (kLanes > 8) v += swap_lanes<8 % kLanes>(v);
    if constexpr (kLanes > 4) v += swap_lanes<4 % kLanes>(v);
    return v + swap_lanes<1>(v);
  };
  f32v values[V], largest = {}, halves = {}, sums = {};
  UNROLLED_FOR (int v = 0; v < V; ++v) {
    const f32v a = values[v] = load(x + v * kLanes);
    largest = max(largest, max(abs(a), abs(a + swap_lanes<1>(a))));
    halves += abs(a);
  }
  halves = sum_halves(halves);
  // The floor keeps the inverse finite, and is NaN if any value is not finite.
  const f32v floor = fma(halves + swap_lanes<2>(halves), f32v{}, splat(1e-18f));
  const f32v bound = max(largest * (1 / kLargestCode), halves * (1 / kLargestHalfSum));
  const float scale = to.scales[subgroup] = max_lanes(max(bound, floor));
  UNROLLED_FOR (int v = 0; v < V; ++v) {
    const f32v shifted = values[v] * (1 / scale) + kRounder;
    store_low_bytes(to.quads + subgroup * (kSubgroup / 4) + v * (kLanes / 4), (i32v)shifted);
    sums += shifted - kRounder;
  }
  const i32v codes = round_to_int(sums = sum_halves(sums));
  to.biases[subgroup] = quad_bias(codes, (i32v)swap_lanes<2>((f32v)codes))[0];
  return (sums[0] + sums[2]) * scale;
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
    if (format.fp8) {
      std::copy_n(from, padded, reinterpret_cast<FloatChunk*>(to)->values);
      continue;
    }
    RoundedChunk& chunk = *reinterpret_cast<RoundedChunk*>(to);
    std::fill_n(chunk.sums, kChunkSubgroups, 0.f);
    for (int subgroup = 0, shift = format.factors[2].shift; subgroup < padded / kSubgroup;
         ++subgroup)
      chunk.sums[subgroup >> shift] += round_subgroup(chunk, subgroup, from + subgroup * kSubgroup);
  }
}

}  // namespace TAILRACE_SET
