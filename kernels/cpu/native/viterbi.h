// Finds the trellis code nearest to a matrix, by Viterbi search with one stream in each lane.
//
// Costs are integers, so every kernel set finds the same code. A state is a window without its
// oldest symbol. A cost's low bits hold the oldest symbol of its own state, so the minimum over a
// state's predecessors also says which of them won.
#pragma once

#include <vector>

#include "pool.h"
#include "trellis.h"

namespace TAILRACE_SET {

template <int Bits>
class Viterbi {
 public:
  Viterbi(const int8_t* levels, int steps)
      : levels_(levels), steps_(steps), costs_(2 * kStates), winners_(steps * kStates / 8) {}

  // `values` is [steps][kStreams] in units of a level, and is overwritten with the chosen levels.
  // `codes` is [steps * Bits / 8][kStreams], and must be zeroed. `starts` is the state that each
  // stream begins in. All three point at the first lane.
  void encode(uint8_t* codes, float* values, const int32_t* starts) {
    Costs *before = costs_.data(), *after = before + kStates;
    for (int state = 0; state < kStates; ++state)
      before[state].lanes = splat(kUnreached | (state & kLowest));
    for (int lane = 0; lane < kLanes; ++lane)
      before[starts[lane] & (kStates - 1)].lanes[lane] &= kLowest;
    for (int step = 0; step < steps_; ++step, std::swap(before, after))
      advance(after, before, load(values + step * kStreams), &winners_[step * kStates / 8]);

    for (int lane = 0; lane < kLanes; ++lane) {
      int state = 0;
      for (int other = 1; other < kStates; ++other)
        if (before[other].lanes[lane] < before[state].lanes[lane]) state = other;
      for (int step = steps_ - 1; step >= 0; --step) {
        const uint32_t eight = winners_[(step * kStates + state) / 8].lanes[lane];
        const int window = state << Bits | (eight >> state % 8 * 4 & kLowest);
        values[step * kStreams + lane] = levels_[window];
        const int bits = window >> (kWindow - Bits) << step * Bits % 8;
        uint8_t* byte = codes + step * Bits / 8 * kStreams + lane;
        byte[0] |= static_cast<uint8_t>(bits);
        if (bits >> 8) byte[kStreams] |= static_cast<uint8_t>(bits >> 8);
        state = window % kStates;
      }
    }
  }

 private:
  static constexpr int kBranches = 1 << Bits, kLowest = kBranches - 1;
  static constexpr int kStates = 1 << (kWindow - Bits), kStride = kStates / kBranches;
  // Values are resolved to an eighth of a level, and clipped so that no sum overflows.
  static constexpr int kFine = 8, kFurthest = 160, kUnreached = 1 << 29;

  struct Costs {
    i32v lanes;
  };

  ALWAYS_INLINE void advance(Costs* after, const Costs* before, f32v value, Costs* winners) const {
    const f32v clipped = min(max(value, splat(-1.f * kFurthest)), splat(1.f * kFurthest));
    // Costs are kept relative to state 0's, once it has been reached.
    const i32v x = round_to_int(clipped * float{kFine}), first = before[0].lanes & ~kLowest;
    const i32v floor = first < kUnreached / 2 ? first : i32v{};
    i32v all_errors[2 * kLargestLevel + 1];
    i32v* errors = all_errors + kLargestLevel;
    for (int level = -kLargestLevel; level <= kLargestLevel; ++level) {
      const i32v miss = x - level * kFine;
      errors[level] = miss * miss * kBranches - floor;
    }
    std::fill_n(winners, kStates / 8, Costs{});
    // The states that differ only in their newest symbol share their predecessors.
    for (int middle = 0; middle < kStride; ++middle) {
      i32v from[kBranches];
      UNROLLED_FOR (int i = 0; i < kBranches; ++i) from[i] = before[middle * kBranches + i].lanes;
      for (int state = middle; state < kStates; state += kStride) {
        const int8_t* levels = levels_ + state * kBranches;
        i32v best = from[0] + errors[levels[0]];
        UNROLLED_FOR (int i = 1; i < kBranches; ++i) {
          const i32v cost = from[i] + errors[levels[i]];
          best = cost < best ? cost : best;
        }
        winners[state / 8].lanes |= (i32v)((u32v)(best & kLowest) << state % 8 * 4);
        after[state].lanes = (best & ~kLowest) | (state & kLowest);
      }
    }
  }

  const int8_t* levels_;
  int steps_;
  std::vector<Costs> costs_, winners_;
};

// `values` is [matrices][steps][kStreams], and `starts` is [matrices][kStreams]. `levels` holds the
// level of every window.
inline void encode(Pool& pool, uint8_t* codes, float* values, const int32_t* starts, int matrices,
                   int steps, const int8_t* levels, int bits) {
  constexpr int kParts = kStreams / kLanes;
  with_bits(bits, [&]<int Bits>() {
    std::vector<Viterbi<Bits>> searches(pool.threads(), {levels, steps});
    pool.run(matrices * kParts, [&](int tile, int thread) {
      const int64_t first = int64_t{tile / kParts} * steps * kStreams,
                    lane = tile % kParts * kLanes;
      searches[thread].encode(codes + first * Bits / 8 + lane, values + first + lane,
                              starts + int64_t{tile} * kLanes);
    });
  });
}

}  // namespace TAILRACE_SET
