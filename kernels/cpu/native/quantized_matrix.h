// Writes a checkpoint's quantized matrix in the layout of quantization.h, and reads one row back.
#pragma once

#include "matrix.h"

namespace TAILRACE_SET {

// `to` is a column's first word in a block, and `codes` has a byte for each of the block's inputs.
template <int Bits>
ALWAYS_INLINE void pack_block(uint32_t* to, const uint8_t* codes) {
  uint32_t words[Bits] = {};
  UNROLLED_FOR (int q = 0; q < kQuads; ++q) {
    const uint32_t quad = load<uint32_t>(codes + 4 * q);
    for_each_plane<Bits>([&](int plane, int below) __attribute__((always_inline)) {
      const uint32_t mask = ((1u << plane) - 1) * 0x01010101;
      words[below + q * plane / 8] |= (quad >> below & mask) << q * plane % 8;
    });
  }
  UNROLLED_FOR (int word = 0; word < Bits; ++word) to[word * 2 * kLanes] = words[word];
}

// `codes` is [matrix.n, columns], a byte for each.
inline void pack_codes(Pool& pool, Matrix matrix, const uint8_t* codes, const float* bias) {
  const Quantization& format = matrix.quantization;
  const int width = format.panel_width(), whole = format.columns / kGroup;
  if (bias) std::copy_n(bias, matrix.n, matrix.bias());
  const auto each_block = [&](const auto& pack) {
    pool.run_rows(matrix.n, kPanel, [&](int output) {
      const uint8_t* row = codes + int64_t{output} * format.columns;
      char* const panel = matrix.panel<char>(output / width);
      uint8_t last[kGroup] = {};
      std::copy(row + whole * kGroup, row + format.columns, last);
      const int64_t block_bytes = format.block_bytes(), factor_bytes = format.codes_at;
      for (int block = 0, blocks = format.blocks(); block < blocks; ++block)
        pack(panel + (block / kChunkBlocks + 1) * factor_bytes + block * block_bytes,
             output % width, block < whole ? row + block * kGroup : last);
    });
  };
  if (format.fp8)
    return each_block([](char* to, int lane, const uint8_t* from) {
      for (int k = 0; k < kGroup; k += 2) std::memcpy(to + k * kPanel + 2 * lane, from + k, 2);
    });
  with_code_bits(format.bits, [&]<int Bits>() {
    each_block([](char* to, int lane, const uint8_t* from) {
      pack_block<Bits>(reinterpret_cast<uint32_t*>(to) + lane, from);
    });
  });
}

// `values` is [matrix.n, count], with one value for each of the factor's groups. Padding repeats
// the last row and group, so that no divisor is zero.
inline void pack_factor(Pool& pool, Matrix matrix, int index, const char* values, int count) {
  const Quantization& format = matrix.quantization;
  const Factor& factor = format.factors[index];
  const auto copy = [&]<class T>(T) {
    const int width = format.panel_width(), groups = factor.groups(), chunks = format.chunks();
    pool.run_rows(matrix.panels() * width, kPanel, [&](int output) {
      const T* from =
          reinterpret_cast<const T*>(values) + int64_t{std::min(output, matrix.n - 1)} * count;
      char* chunk = matrix.panel<char>(output / width) + factor.at + output % width * sizeof(T);
      const int chunk_bytes = format.chunk_bytes();
      for (int c = 0; c < chunks; ++c, chunk += chunk_bytes)
        for (int g = 0; g < groups; ++g)
          store(chunk + g * width * sizeof(T), from[std::min(c * groups + g, count - 1)]);
    });
  };
  if (factor.size() == 1) copy(uint8_t{});
  else if (factor.size() == 2) copy(uint16_t{});
  else copy(uint32_t{});
}

template <int Width>
void decode_row(const Matrix& matrix, int output, float* out) {
  const Quantization& format = matrix.quantization;
  const int lane = output % Width, v = lane / kLanes;
  const int32_t* order = matrix.order();
  if (order) std::fill_n(out, matrix.k, 0.f);
  const char* chunk = matrix.panel<char>(output / Width);
  for (int first = 0; first < format.columns; first += kChunk, chunk += format.chunk_bytes()) {
    const int count = std::min(kChunk, format.columns - first);
    float codes[kChunk];
    if (format.fp8) {
      for (int k = 0; k < count; ++k)
        codes[k] = fp8_codes(chunk + format.codes_at, k, v)[lane % kLanes] * kFp8Unit;
    } else {
      with_integer_codes(chunk + format.codes_at, format, [&](auto source) {
        for (int k = 0; k < count; k += 4) {
          const uint32_t quad = source.quad(k % kGroup / 4, v)[lane % kLanes];
          for (int i = 0; i < 4; ++i)
            codes[k + i] = (static_cast<float>(quad >> 8 * i & 0xff) - format.zero) * format.unit;
          if ((k + 4) % kGroup == 0) source.next_block();
        }
      });
    }
    Multipliers<Width> scales, offsets;
    scales.read(chunk, &format.factors[0]);
    if (format.has_offsets()) offsets.read(chunk, &format.factors[2]);
    for (int k = 0; k < count; ++k) {
      float weight = codes[k] * scales.of_subgroup(k / kSubgroup)[lane];
      if (format.has_offsets()) weight -= offsets.of_subgroup(k / kSubgroup)[lane];
      if (const int input = order ? order[first + k] : first + k; input >= 0) out[input] = weight;
    }
  }
}

}  // namespace TAILRACE_SET
