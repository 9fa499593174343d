// The short causal convolution. A row's state is its last inputs, [taps - 1][channels], oldest
// first.
#pragma once

#include "elementwise.h"
#include "runs.h"

namespace TAILRACE_SET {

constexpr int kMaxTaps = 8;
constexpr int kTaskChannels = 1024;

// One token's outputs for `count` channels, from each tap's inputs.
template <int Taps>
void convolve_token(float* out, const float* const* inputs, Strided weight, const float* bias,
                    int count, bool silu) {
  const float* from[Taps];
  std::copy_n(inputs, Taps, from);
  const auto sum_taps = [&](int i, int lanes) __attribute__((always_inline)) {
    f32v sum = bias ? load_some(bias + i, lanes) : f32v{};
    UNROLLED_FOR (int tap = 0; tap < Taps; ++tap)
      sum = fma(load_some(from[tap] + i, lanes), load_some(weight[tap] + i, lanes), sum);
    store_some(out + i, sum, lanes);
  };
  const int whole = count / kLanes * kLanes;
  for (int i = 0; i < whole; i += kLanes) sum_taps(i, kLanes);
  if (whole < count) sum_taps(whole, count - whole);
  // In one loop with the sums, too few of these long chains of instructions would overlap.
  for (int i = 0; silu && i < count; i += kLanes)
    store_some(out + i, swish(load_some(out + i, count - i)), count - i);
}

inline void convolve(Pool& pool, Strided out, Strided x, Strided state, int tokens,
                     const int32_t* rows, const int32_t* positions, const int32_t* lengths,
                     bool keep, Strided weight, const float* bias, int taps, int channels,
                     bool silu) {
  static constexpr float kZeros[kTaskChannels] = {};
  const auto runs = find_runs(out, channels, tokens, rows, positions, lengths, keep);
  const int count = static_cast<int>(runs.size()), past = taps - 1;
  // Tasks with the same channels are neighbours, so that a thread reuses their weights.
  pool.run(ceil_div(channels, kTaskChannels) * count, [&](int task, int) {
    const TokenRun run = runs[task % count];
    const int begin = task / count * kTaskChannels;
    const int width = std::min(kTaskChannels, channels - begin);
    const Strided stored{state[run.row] + begin, channels};
    const auto input = [&](int t) -> const float* {
      return t >= run.first ? x[t] + begin : run.fresh ? kZeros : stored[t - run.first + past];
    };
    for (int t = run.first; out.data && t < run.end; ++t) {
      const float* inputs[kMaxTaps];
      for (int tap = 0; tap < taps; ++tap) inputs[tap] = input(t - past + tap);
      with_rows<kMaxTaps>(taps, [&]<int Taps>() {
        convolve_token<Taps>(out[t] + begin, inputs, {weight.data + begin, weight.stride},
                             bias ? bias + begin : nullptr, width, silu);
      });
    }
    for (int i = 0; run.kept_end > run.first && i < past; ++i)
      std::copy_n(input(run.kept_end - past + i), width, stored[i]);
  });
}

}  // namespace TAILRACE_SET
