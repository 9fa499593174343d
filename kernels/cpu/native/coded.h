// A mixture of trellis-coded experts, in the same stages as experts.h.
//
// The experts of a layer share their Hadamard rotations of the hidden dimension. A token's input is
// therefore rotated only once, and so is the sum of its experts' outputs.
#pragma once

#include "coded_panel.h"
#include "experts.h"

namespace TAILRACE_SET {

// One layer's coded experts, in memory that the caller owns. CodedWeights in kernels/trellis.py
// gives the shapes of the float arrays.
struct Coded {
  int bits, count, atoms, matrices, hidden, rotation;
  const int8_t* tables = nullptr;
  const uint8_t* expand = nullptr;  // [count][atoms][matrices - 1][blocks]
  const uint8_t* reduce = nullptr;  // [count][blocks][atoms], so that a panel is contiguous
  const float *scales = nullptr, *biases = nullptr;
  const float *input_scales = nullptr, *output_scales = nullptr, *output_bias = nullptr;

  int blocks() const { return group_count(hidden); }
  int padded() const { return blocks() * kGroup; }

  CodedPanel expand_panel(int expert, int atom, int matrix) const {
    const int64_t index = (int64_t{expert} * atoms + atom) * (matrices - 1) + matrix;
    return {expand + index * blocks() * bits * kStreams, blocks(), bits * kStreams, 1};
  }
  CodedPanel reduce_panel(int expert, int block) const {
    const int64_t bytes = int64_t{atoms} * bits * kStreams;
    return {reduce + (int64_t{expert} * blocks() + block) * bytes, atoms, bytes, block ? 0 : atoms};
  }

  // The scratch of one thread, which holds either a decoded panel or one token's floats.
  int64_t own_bytes() const { return int64_t{std::max(blocks(), atoms)} * kDecodedBlock; }
  // A plain matrix that takes its inputs in the same form as the gate and up projections.
  Matrix inputs(bool a8) const {
    return {a8 ? Format::int8 : Format::float32, atoms * kAtom, padded(), count};
  }
  Mixture work(bool a8, int pairs, uintptr_t scratch) const {
    return {inputs(a8), {inputs(a8).format, padded(), atoms * kAtom, count}, pairs, scratch};
  }
};

inline int64_t coded_scratch_bytes(const Coded& coded, int threads, int active, int tokens) {
  return coded.work(true, tokens * active, 0).bytes + threads * coded.own_bytes();
}

// Applies the unnormalized Hadamard rotation to each run of `size` values. The result is written in
// place, or as int8 to `quantized` if that is not null.
inline void rotate_runs(float* row, int width, int size, Int8Chunk* quantized) {
  for (int distance = kGroup; distance < size; distance *= 2) {
    for (int first = 0; first < width; first += 2 * distance) {
      for (float *a = row + first, *b = a + distance, *end = b; a < end; a += kLanes, b += kLanes) {
        const f32v left = load(a), right = load(b);
        store(a, left + right), store(b, left - right);
      }
    }
  }
  for (int left = width / kGroup; left > 0; left -= kLanes, row += kLanes * kGroup) {
    const int count = std::min(left, kLanes);
    float across[kGroup][kLanes] = {};
    for (int g = 0; g < count; ++g) {
      UNROLLED_FOR (int i = 0; i < kGroup; ++i) across[i][g] = row[g * kGroup + i];
    }
    Groups groups = load<Groups>(across);
    groups.rotate();
    if (quantized) {
      quantize_groups(*quantized, groups);
      quantized += kInt8Rows;
      continue;
    }
    store(across, groups);
    for (int g = 0; g < count; ++g) {
      UNROLLED_FOR (int i = 0; i < kGroup; ++i) row[g * kGroup + i] = across[i][g];
    }
  }
}

// Computes one atom's activations for `rows` rows, times the scales of its down projection.
inline void activate_atom(float* to, int64_t stride, const float (*products)[kBlockRows][kAtom],
                          int rows, const Coded& coded, int64_t atom, Activation activation) {
  const int last = coded.matrices - 1;
  const float* scales = coded.scales + atom * coded.matrices * kAtom;
  activation.with_unit(last == 2, [=, &coded](auto unit) __attribute__((flatten)) {
    for (int i = 0; i < kAtom; i += kLanes) {
      const auto product = [&](int matrix, int row) {
        const f32v bias =
            coded.biases ? load(coded.biases + (atom * last + matrix) * kAtom + i) : f32v{};
        return fma(load(products[matrix][row] + i), load(scales + matrix * kAtom + i), bias);
      };
      const f32v scale = load(scales + last * kAtom + i) * (1 / std::sqrt(float{kAtom}));
      for (int row = 0; row < rows; ++row)
        store(to + row * stride + i, unit(product(0, row), product(last - 1, row)) * scale);
    }
  });
}

// Without `choices`, every token takes the one expert. See CodedCall in kernels/interface.py.
inline void mix_coded(Pool& pool, float* out, const float* x, Coded coded, const int32_t* choices,
                      const float* weights, const int32_t* in_prompt, int tokens, int active,
                      bool add, bool a8, Activation activation, uintptr_t scratch) {
  const int hidden = coded.hidden, padded = coded.padded(), narrow = coded.atoms * kAtom;
  const float norm = 1 / std::sqrt(static_cast<float>(coded.rotation));
  const Tables tables(coded.tables, a8 ? 128 : 0);
  Mixture work = coded.work(a8, tokens * active, scratch);
  const auto own = [&](int thread) {
    return reinterpret_cast<uint8_t*>(scratch + work.bytes + thread * coded.own_bytes());
  };
  const auto taken = [&](int t) { return !in_prompt || in_prompt[t] != a8; };
  const auto for_each_token = [&](const auto& body) {
    pool.run(ceil_div(tokens, kRowsPerTile), [&](int tile, int thread) {
      for (int t = tile * kRowsPerTile; t < std::min(tokens, (tile + 1) * kRowsPerTile); ++t)
        if (taken(t)) body(t, reinterpret_cast<float*>(own(thread)));
    });
  };
  const auto multiply = [&](Outputs to, Inputs inputs, Run run, CodedPanel panel, int thread) {
    with_bits(coded.bits, [&]<int Bits>() {
      multiply_coded<Bits>(to, inputs.from(run.first, panel.count * kGroup), run.rows, panel,
                           tables, own(thread));
    });
  };

  work.sort(coded.count, [&](int pair) {
    return !taken(pair / active) ? Mixture::kNoExpert : choices ? choices[pair] : 0;
  });

  for_each_token([&](int t, float* row) {
    const int32_t* rows = work.rows + t * active;
    const int first = work.first_row(rows, active);
    if (first == Mixture::kNoExpert) return;
    for (int i = 0; i < padded; i += kLanes)
      store(row + i, load_some(x + int64_t{t} * hidden + i, hidden - i) *
                         (load(coded.input_scales + i) * norm));
    rotate_runs(row, padded, coded.rotation,
                a8 ? chunks_of_row(work.staged.data, first, padded) : nullptr);
    work.spread(row, coded.inputs(a8), rows, active);
  });

  work.for_each_panel(pool, coded.atoms, [&](Run run, int atom, int thread) {
    alignas(64) float products[2][kBlockRows][kAtom];
    for (int matrix = 0; matrix < coded.matrices - 1; ++matrix)
      multiply({products[matrix][0], kAtom, kAtom}, {work.wide, work.wide_stride, work.staged.data},
               run, coded.expand_panel(run.expert, atom, matrix), thread);
    activate_atom(work.narrow + run.first * work.narrow_stride + atom * kAtom, work.narrow_stride,
                  products, run.rows, coded, int64_t{run.expert} * coded.atoms + atom, activation);
  });

  work.for_each_row(pool, [&](int, int row) {
    rotate_runs(work.narrow + row * work.narrow_stride, narrow, kAtom,
                a8 ? chunks_of_row(work.staged.data, row, narrow) : nullptr);
  });

  work.for_each_panel(pool, coded.blocks(), [&](Run run, int block, int thread) {
    const Outputs outputs{work.wide + block * kAtom, work.wide_stride, kAtom};
    multiply(outputs.from(run.first), {work.narrow, work.narrow_stride, work.staged.data}, run,
             coded.reduce_panel(run.expert, block), thread);
  });

  for_each_token([&](int t, float* row) {
    for (int i = 0; i < padded; i += kLanes) {
      f32v sum = {};
      for (int pair = t * active; pair < (t + 1) * active; ++pair)
        if (work.rows[pair] != Mixture::kNoExpert)
          sum = fma(splat(weights ? weights[pair] : 1.f),
                    load(work.wide + work.rows[pair] * work.wide_stride + i), sum);
      store(row + i, sum);
    }
    rotate_runs(row, padded, coded.rotation, nullptr);
    float* to = out + int64_t{t} * hidden;
    for (int i = 0; i < hidden; i += kLanes) {
      f32v start = add ? load_some(to + i, hidden - i) : f32v{};
      if (coded.output_bias) start += load(coded.output_bias + i);
      store_some(to + i, fma(load(row + i), load(coded.output_scales + i) * norm, start),
                 hidden - i);
    }
  });
}

}  // namespace TAILRACE_SET
