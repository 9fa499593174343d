// The layout of a checkpoint's quantized matrix. kernels/quantized.py says what the parts mean.
//
// A panel is a run of chunks, each for kChunk of the inputs. A chunk holds its factors, each as
// [groups][panel width], and then its codes, in blocks of kGroup inputs. So one stream of memory
// has all that a product reads.
//
// A block of integer codes is [bits][panel width] words. Byte j of a word belongs to input j of a
// quad. Codes are split into planes of 8, 4, 2 and 1 bits, the lowest bits first, and a plane of p
// bits takes p words, with 8 / p neighbouring quads in each. A block of FP8 codes is
// [kGroup / 2][panel width] pairs of neighbouring inputs.
#pragma once

#include <array>
#include <functional>

#include "quad.h"
#include "quantize.h"
#include "tile.h"

namespace TAILRACE_SET {

constexpr int kChunk = 256;
constexpr int kChunkBlocks = kChunk / kGroup;
constexpr int kSubgroup = 16;  // The smallest group of weights, and of rounded activations.
constexpr int kChunkSubgroups = kChunk / kSubgroup;

// Whether codes of this width ever have their products summed a block at a time.
constexpr bool may_sum_blocks(int bits) {
  return bits == 4 || bits == 5 || (kWideSums && bits == 8);
}

enum class Number { none, int8, uint8, e4m3, e8m0, float16, bfloat16, float32 };

struct Factor {
  Number type = Number::none;
  int shift = 0;  // A group has kSubgroup << shift inputs.
  bool divides = false;
  int at = 0;  // In bytes from the start of a chunk.

  int groups() const { return kChunkSubgroups >> shift; }
  int size() const {
    return type == Number::none ? 0 : type == Number::float32 ? 4 : type >= Number::float16 ? 2 : 1;
  }
};

struct Quantization {
  int bits = 0;
  int zero = 0, largest = 0;  // A level is a code's value plus `zero`; no value is beyond ±largest.
  bool fp8 = false, tabled = false;
  float unit = 1;
  int columns = 0;       // Stored ones, which are the inputs unless it is `ordered`.
  bool ordered = false;  // The matrix's memory ends with the input of each column, or -1.
  std::array<uint8_t, 16> table = {};  // Each code's level.
  std::array<Factor, 4> factors = {};  // Two for the scale, then two for the offset.
  int codes_at = 0;

  int panel_width() const { return fp8 ? kPanel : 2 * kLanes; }
  int blocks() const { return group_count(columns); }
  int chunks() const { return ceil_div(columns, kChunk); }
  int block_bytes() const { return bits * 4 * panel_width(); }
  int chunk_bytes() const { return codes_at + kChunkBlocks * block_bytes(); }
  int64_t panel_bytes() const { return chunks() * codes_at + int64_t{blocks()} * block_bytes(); }
  bool has_offsets() const { return factors[2].type != Number::none; }
  // Whether a block's products can be summed as integers, rather than each subgroup's.
  bool sums_blocks() const {
    return may_sum_blocks(bits) && (kWideSums || largest < 32) && factors[0].shift &&
           (!has_offsets() || factors[2].shift);
  }

  void set_factor(int index, Number type, int group, bool divides) {
    factors.at(index) = {type, std::countr_zero<unsigned>(group / kSubgroup), divides};
    int bytes = 0;
    for (Factor& factor : factors)
      factor.at = bytes, bytes += factor.groups() * panel_width() * factor.size();
    codes_at = round_up(bytes, sizeof(f32v));
  }
};

// Calls f(plane's bits, bits below it) for each plane of a code.
template <int Bits, class F>
ALWAYS_INLINE void for_each_plane(const F& f) {
  UNROLLED_FOR (int plane : {8, 4, 2, 1})
    if (Bits & plane) f(plane, Bits & ~(2 * plane - 1));
}

// Calls f.operator()<bits>().
template <class F>
ALWAYS_INLINE void with_code_bits(int bits, F&& f) {
  if (bits == 2) f.template operator()<2>();
  else if (bits == 3) f.template operator()<3>();
  else if (bits == 4) f.template operator()<4>();
  else if (bits == 5) f.template operator()<5>();
  else if (bits == 6) f.template operator()<6>();
  else f.template operator()<8>();
}

// Reads a chunk's integer codes as quads of levels, which are unsigned bytes.
template <int Bits, bool Tabled = false>
struct IntegerCodes {
  static constexpr int kBits = Bits, kWordBytes = 2 * sizeof(u32v);
  static constexpr bool kTabled = Tabled;
  const char* block;
  u8v table = {};

  ALWAYS_INLINE IntegerCodes(const char* codes, const Quantization& format) : block(codes) {
    if constexpr (Tabled) {
      UNROLLED_FOR (int i = 0; i < kLanes; ++i)
        store(reinterpret_cast<char*>(&table) + 4 * i, load<uint32_t>(&format.table[i % 4 * 4]));
    }
  }

  ALWAYS_INLINE i32v quad(int q, int v) const {
    if constexpr (Bits == 8) return load<i32v>(block + q * kWordBytes + v * sizeof(u32v));
    u32v code = {};
    for_each_plane<Bits>([&](int plane, int below) __attribute__((always_inline)) {
      const int word = below + q * plane / 8, from = q * plane % 8;
      const u32v all = load<u32v>(block + word * kWordBytes + v * sizeof(u32v));
      const uint32_t mask = ((1u << plane) - 1) * 0x01010101 << below;
      code |= (from >= below ? all >> (from - below) : all << (below - from)) & mask;
    });
    return Tabled ? (i32v)look_up(table, (u8v)code) : (i32v)code;
  }

  ALWAYS_INLINE void next_block() { block += Bits * kWordBytes; }
};

// Calls f(codes) with the IntegerCodes of the format.
template <class F>
ALWAYS_INLINE void with_integer_codes(const char* codes, const Quantization& format, const F& f) {
  if (format.tabled) return f(IntegerCodes<4, true>(codes, format));
  with_code_bits(format.bits, [&]<int Bits>() { f(IntegerCodes<Bits>(codes, format)); });
}

// A float16 with an FP8's sign, exponent and mantissa is the FP8's value divided by this.
constexpr float kFp8Unit = 256;

// Vector `v` of the FP8 codes of a chunk's input `k`, divided by kFp8Unit.
ALWAYS_INLINE f32v fp8_codes(const char* codes, int k, int v) {
  const u16v pairs = load<u16v>(codes + 2 * (k / 2 * kPanel + v / 2 * 2 * kLanes));
  const u16v bits = (u16v)((i16v)(k % 2 ? pairs : pairs << 8) >> 1) & 0xbf80;
  return widen(reinterpret_cast<const f16*>(&bits) + v % 2 * kLanes);
}

// Calls each(T(), to_floats), where to_floats reads a vector of such numbers from a pointer to T.
template <class Each>
ALWAYS_INLINE void with_number(Number type, const Each& each) {
  switch (type) {
    case Number::int8:
      return each(uint8_t{}, [](auto at) { return to_float((extend(at) ^ 128) - 128); });
    case Number::uint8:
      return each(uint8_t{}, [](auto at) { return to_float(extend(at)); });
    case Number::e4m3:
      return each(uint8_t{}, [](auto at) {
        const i32v bits = extend(at), size = bits & 127;
        const i32v wide = size < 8 ? (i32v)(to_float(size) * 0x1p-9f) : (size << 20) + (120 << 23);
        return (f32v)((u32v)wide | (u32v)(bits & 128) << 24);
      });
    case Number::e8m0:
      return each(uint8_t{}, [](auto at) {
        const i32v bits = extend(at);
        return (f32v)(bits == 0 ? splat(1 << 22) : bits << 23);
      });
    case Number::float16:
      return each(f16{}, [](auto at) { return widen(at); });
    case Number::bfloat16:
      return each(uint16_t{}, [](auto at) { return (f32v)((u32v)extend(at) << 16); });
    default:
      return each(float{}, [](auto at) { return load(at); });
  }
}

// A chunk's scales, or its offsets, as floats.
template <int Width>
struct Multipliers {
  alignas(64) float values[kChunkSubgroups][Width];
  int shift;

  __attribute__((noinline)) void read(const char* chunk, const Factor* pair) {
    constexpr int V = Width / kLanes;
    const Factor first = pair[0], second = pair[1];
    const bool paired = second.type != Number::none;
    const int outer = paired ? second.groups() : 1;
    const int inner = paired ? 1 << (second.shift - first.shift) : first.groups();
    shift = first.shift;
    float* to = values[0];
    for (int group = 0; group < outer; ++group) {
      f32v coarse[V];
      UNROLLED_FOR (int v = 0; v < V; ++v) coarse[v] = splat(1.f);
      if (paired)
        with_number(second.type, [&]<class T>(T, auto to_floats) __attribute__((always_inline)) {
          const T* from = reinterpret_cast<const T*>(chunk + second.at) + group * Width;
          UNROLLED_FOR (int v = 0; v < V; ++v) coarse[v] = to_floats(from + v * kLanes);
        });
      with_number(first.type, [&]<class T>(T, auto to_floats) __attribute__((always_inline)) {
        const T* from = reinterpret_cast<const T*>(chunk + first.at) + group * inner * Width;
        const auto each = [&](auto apply) __attribute__((always_inline)) {
          for (int g = 0; g < inner; ++g, from += Width, to += Width) {
            UNROLLED_FOR (int v = 0; v < V; ++v)
              store(to + v * kLanes, apply(to_floats(from + v * kLanes), coarse[v]));
          }
        };
        if (second.divides) each(std::divides());
        else each(std::multiplies());
      });
    }
  }

  ALWAYS_INLINE const float* of_subgroup(int subgroup) const { return values[subgroup >> shift]; }
};

}  // namespace TAILRACE_SET
