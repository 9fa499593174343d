// A mixture of QSRT's experts, in the same stages as experts.h.
//
// Every matrix has its own input scales, which come before the Hadamard transform. So a token's
// input is transformed twice for each of its experts.
#pragma once

#include "experts.h"
#include "qsrt_panel.h"

namespace TAILRACE_SET {

// One layer's experts, in memory that the caller owns. QsrtWeights in kernels/qsrt.py gives the
// shapes of the scales.
struct Qsrt {
  static constexpr int kDown = 2;

  int count, hidden, channels;
  const Codebook* book;
  uint16_t* strips;     // [count][3 matrices][panels][strips]
  const uint8_t* bits;  // [count][gate and up, down][records]
  const f16 *channel_scales, *hidden_scales;

  int records() const { return channels / kRecord; }
  const uint8_t* bits_of(int expert, int matrix) const {
    return bits + (2 * expert + (matrix == kDown)) * records();
  }
  // The bits that a row of weights has in the records before `record`. A pair has six.
  int bits_before(int expert, int matrix, int record) const {
    return record / 2 * 6 + record % 2 * bits_of(expert, matrix)[record / 2 * 2];
  }

  // `index` counts panels of channels in the gate and up projections, and of `hidden` in down.
  QsrtPanel panel(int expert, int matrix, int index) const {
    constexpr int kPanels = kRecord / kStrip;
    const uint16_t* first = strips + (int64_t{expert} * 3 + matrix) * channels * hidden * 3 / 16;
    const uint8_t* own = bits_of(expert, matrix);
    if (matrix == kDown) return {first + index * channels / kTile * 3 * kStrip, records(), own, 1};
    const int record = index / kPanels;
    const int before =
        bits_before(expert, matrix, record) * kPanels + index % kPanels * own[record];
    return {first + before * (hidden / kTile) * kStrip, hidden / kRecord, own + record, 0};
  }

  // A row of `wide` holds the gate's inputs and up's, and later the outputs. A row of `narrow`
  // holds the products of both, and later the activations.
  Mixture work(int pairs, uintptr_t scratch) const {
    const Matrix both{Format::float32, 2 * hidden, 2 * channels, count};
    return {both, both, pairs, scratch};
  }
  int64_t own_bytes() const { return int64_t{std::max(hidden, channels)} * sizeof(i32v); }
};

inline int64_t qsrt_scratch_bytes(const Qsrt& layer, int threads, int active, int tokens) {
  return layer.work(tokens * active, 0).bytes + threads * layer.own_bytes();
}

// `codes` is as in QsrtWeights.
inline void pack_qsrt(Pool& pool, Qsrt layer, const uint8_t* codes) {
  const int tiles = layer.hidden / kTile, atoms = layer.channels / kStrip;
  pool.run(layer.count * atoms * 3, [&](int piece, int) {
    const int matrix = piece % 3, atom = piece / 3 % atoms, expert = piece / 3 / atoms;
    const uint8_t* tile = codes + int64_t{piece} * 12 * layer.hidden;
    for (int second = 0; second < 2; ++second) {
      const int record = atom / kRecordTiles * 2 + second, within = atom % kRecordTiles;
      const int bits = layer.bits_of(expert, matrix)[record];
      for (int along = 0; along < tiles; ++along, tile += 32 * bits) {
        const bool down = matrix == Qsrt::kDown;
        const int output = down ? along : record * kRecordTiles + within;
        const int words =
            down ? layer.bits_before(expert, matrix, record) * kRecordTiles + within * bits
                 : along * bits;
        const int64_t first = layer.panel(expert, matrix, output / 2).strips - layer.strips;
        pack_tile(layer.strips + first + words * kStrip + output % 2 * kTile, tile, bits);
      }
    }
  });
}

// A record's width of values.
struct Record {
  static constexpr int kVectors = kRecord / kLanes;
  f32v values[kVectors];

  ALWAYS_INLINE Record(const float* from) {
    UNROLLED_FOR (int i = 0; i < kVectors; ++i) values[i] = load(from + i * kLanes);
  }

  ALWAYS_INLINE Record& scale(const f16* scales, float factor) {
    UNROLLED_FOR (int i = 0; i < kVectors; ++i) values[i] *= widen(scales + i * kLanes) * factor;
    return *this;
  }

  // The unnormalized Hadamard transform.
  ALWAYS_INLINE Record& rotate() {
    UNROLLED_FOR (int i = 0; i < kVectors; ++i) values[i] = mix_lanes(values[i], kRecord);
    mix_vectors();
    return *this;
  }

  // The transform's stages that pair whole vectors.
  template <int Apart = 1>
  ALWAYS_INLINE void mix_vectors() {
    UNROLLED_FOR (int i = 0; i < kVectors; ++i) {
      const f32v a = values[i], b = values[i ^ Apart];
      if (!(i & Apart)) values[i] = a + b, values[i ^ Apart] = a - b;
    }
    if constexpr (2 * Apart < kVectors) mix_vectors<2 * Apart>();
  }

  // Writes a product's inputs.
  ALWAYS_INLINE void stage(float* to, const f16* scales, bool a8) {
    scale(scales, 1).rotate();
    UNROLLED_FOR (int i = 0; i < kVectors; ++i) store(to + i * kLanes, values[i]);
    if (a8) round_group(to);
  }

  // Turns a product's sums into its outputs. This normalizes both of its transforms.
  ALWAYS_INLINE Record& finish(const f16* scales) {
    return rotate().scale(scales, kLevelUnit / kRecord);
  }
};

// See CodedCall in kernels/interface.py.
inline void mix_qsrt(Pool& pool, float* out, const float* x, Qsrt layer, const int32_t* choices,
                     const float* weights, const int32_t* in_prompt, int tokens, int active,
                     bool add, bool a8, Activation activation, uintptr_t scratch) {
  constexpr int kPairsPerTile = 4;
  const int hidden = layer.hidden, channels = layer.channels, pairs = tokens * active;
  Mixture work = layer.work(pairs, scratch);
  const auto taken = [&](int t) { return !in_prompt || in_prompt[t] != a8; };
  const auto wide = [&](int pair) { return work.wide + work.rows[pair] * work.wide_stride; };
  const auto of_hidden = [&](int pair, int matrix) {
    return layer.hidden_scales + (int64_t{choices[pair]} * 3 + matrix) * hidden;
  };
  const auto buffer = [&](int thread) {
    return reinterpret_cast<i32v*>(scratch + work.bytes + thread * layer.own_bytes());
  };

  work.sort(layer.count,
            [&](int pair) { return taken(pair / active) ? choices[pair] : Mixture::kNoExpert; });

  pool.run_rows(pairs, kPairsPerTile, [&](int pair) {
    if (work.rows[pair] == Mixture::kNoExpert) return;
    const float* inputs = x + int64_t{pair / active} * hidden;
    for (int matrix = 0; matrix < 2; ++matrix)
      for (int i = 0; i < hidden; i += kRecord)
        Record(inputs + i).stage(wide(pair) + matrix * hidden + i, of_hidden(pair, matrix) + i, a8);
  });

  const int panels = channels / kStrip;
  work.for_each_panel(pool, 2 * panels, [&](Run run, int panel, int thread) {
    const Outputs products{work.narrow + panel * kStrip, work.narrow_stride, kStrip};
    const int matrix = panel / panels;
    multiply_qsrt(products.from(run.first),
                  work.wide + run.first * work.wide_stride + matrix * hidden, work.wide_stride,
                  run.rows, layer.panel(run.expert, matrix, panel % panels), *layer.book, a8,
                  buffer(thread));
  });

  work.for_each_row(pool, [&](int expert, int row) {
    float* own = work.narrow + row * work.narrow_stride;
    const f16* scales = layer.channel_scales + int64_t{expert} * 3 * channels;
    for (int i = 0; i < channels; i += kRecord) {
      Record gate(own + i), up(own + channels + i);
      gate.finish(scales + i), up.finish(scales + channels + i);
      activation.with_unit(true, [&](auto unit) {
        for (int v = 0; v < Record::kVectors; ++v)
          gate.values[v] = unit(gate.values[v], up.values[v]);
      });
      gate.stage(own + i, scales + Qsrt::kDown * channels + i, a8);
    }
  });

  work.for_each_panel(pool, hidden / kStrip, [&](Run run, int panel, int thread) {
    const Outputs outputs{work.wide + panel * kStrip, work.wide_stride, kStrip};
    multiply_qsrt(outputs.from(run.first), work.narrow + run.first * work.narrow_stride,
                  work.narrow_stride, run.rows, layer.panel(run.expert, Qsrt::kDown, panel),
                  *layer.book, a8, buffer(thread));
  });

  pool.run_rows(tokens, kRowsPerTile, [&](int t) {
    if (!taken(t)) return;
    float* to = out + int64_t{t} * hidden;
    if (!add) std::fill_n(to, hidden, 0.f);
    for (int pair = t * active; pair < (t + 1) * active; ++pair) {
      if (work.rows[pair] == Mixture::kNoExpert) continue;
      for (int i = 0; i < hidden; i += kRecord) {
        Record own(wide(pair) + i);
        own.finish(of_hidden(pair, Qsrt::kDown) + i);
        UNROLLED_FOR (int v = 0; v < Record::kVectors; ++v) {
          float* at = to + i + v * kLanes;
          store(at, fma(splat(weights[pair]), own.values[v], load(at)));
        }
      }
    }
  });
}

}  // namespace TAILRACE_SET
