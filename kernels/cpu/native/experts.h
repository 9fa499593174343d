// The mixture-of-experts MLP. `expand` is the gate and up projections, and `reduce` is the down
// projection.
//
// Each pair of a token and a chosen expert becomes a row. Rows are sorted by expert, so an expert's
// weights are read once for all of its tokens. A row's products don't depend on the other rows, and
// a token's rows are summed only at the end, in order of choice.
#pragma once

#include <utility>

#include "elementwise.h"
#include "operands.h"

namespace TAILRACE_SET {

// Neighbouring rows of one expert, at most kBlockRows.
struct Run {
  int expert, first, rows;
};

// The layout of the scratch memory. An expert's rows start at a multiple of kInt8Rows.
struct Mixture {
  static constexpr int kNoExpert = -1;

  int pairs, run_count = 0;
  int64_t wide_stride, narrow_stride, bytes = 0;
  int32_t* next_rows;  // [experts]
  int32_t* rows;       // [pairs]: the row of each choice
  Run* runs;
  float* wide;     // [rows][wide_stride]: inputs, unless they are staged, and then outputs
  float* narrow;   // [rows][narrow_stride]: activations
  Staging staged;  // Inputs, and then activations. Null unless a matrix is staged.

  Mixture(const Matrix& expand, const Matrix& reduce, int pairs, uintptr_t scratch)
      : pairs(pairs), wide_stride(stride(reduce.n)), narrow_stride(stride(reduce.k)) {
    const auto take = [&]<class T>(T*& part, int64_t count) {
      part = reinterpret_cast<T*>(scratch + bytes);
      bytes += (count * sizeof(T) + kCacheLine - 1) / kCacheLine * kCacheLine;
    };
    const int used = std::min(reduce.count, pairs), most_rows = pairs + used * (kInt8Rows - 1);
    take(next_rows, reduce.count);
    take(rows, pairs);
    take(runs, used + pairs / kBlockRows);
    take(wide, most_rows * wide_stride);
    take(narrow, most_rows * narrow_stride);
    staged = {nullptr, most_rows};
    if (expand.staged() || reduce.staged())
      take(staged.data,
           std::max(Staging::bytes(expand, most_rows), Staging::bytes(reduce, most_rows)));
  }

  // An odd number of cache lines. Otherwise a tile's rows would all map to one cache set.
  static int stride(int width) { return (ceil_div(width, 16) | 1) * 16; }

  // A pair whose `expert_of` is kNoExpert, or `experts`, gets kNoExpert for a row.
  template <class Choice>
  void sort(int experts, const Choice& expert_of) {
    std::fill_n(next_rows, experts, 0);
    for (int pair = 0; pair < pairs; ++pair) {
      const int expert = expert_of(pair);
      if ((rows[pair] = expert < experts ? expert : kNoExpert) != kNoExpert) ++next_rows[expert];
    }
    for (int expert = 0, first = 0; expert < experts; ++expert) {
      const int count = std::exchange(next_rows[expert], first);
      if (!count) continue;
      // Runs have equal lengths, because a short run would stall on loading its weights.
      const int length = round_up(ceil_div(count, ceil_div(count, kBlockRows)), kInt8Rows);
      for (int done = 0; done < count; done += length)
        runs[run_count++] = {expert, first + done, std::min(length, count - done)};
      first += round_up(count, kInt8Rows);
    }
    for (int pair = 0; pair < pairs; ++pair)
      if (rows[pair] != kNoExpert) rows[pair] = next_rows[rows[pair]]++;
  }

  // The first of a token's rows, which `own` lists, or kNoExpert if it has none.
  static int first_row(const int32_t* own, int active) {
    return *std::find_if(own, own + active - 1, [](int row) { return row != kNoExpert; });
  }

  // Copies a token's inputs to each of its rows, which `own` lists. Floats are copied from `x`.
  // Staged inputs are copied from the token's first row.
  void spread(const float* x, const Matrix& expand, const int32_t* own, int active) const {
    for (int i = 0, first = first_row(own, active); i < active; ++i) {
      if (own[i] == kNoExpert) continue;
      if (!expand.staged()) std::copy_n(x, expand.k, wide + own[i] * wide_stride);
      else if (own[i] != first) staged.copy(first, own[i], expand);
    }
  }

  // Runs body(expert, row) for every row.
  template <class Body>
  void for_each_row(Pool& pool, const Body& body) const {
    pool.run(run_count, [&](int i, int) {
      for (int row = runs[i].first, end = row + runs[i].rows; row < end; ++row)
        body(runs[i].expert, row);
    });
  }

  // Runs body(run, panel, thread) for every panel of every run's expert.
  template <class Body>
  void for_each_panel(Pool& pool, int panels, const Body& body) const {
    // Stolen tiles are taken backwards, so the first panel of each has not been prefetched.
    const int all = run_count * panels, per_tile = std::clamp(all / (128 * pool.threads()), 1, 8);
    pool.run(ceil_div(all, per_tile), [&](int tile, int thread) {
      for (int i = tile * per_tile; i < std::min(all, (tile + 1) * per_tile); ++i)
        body(runs[i / panels], i % panels, thread);
    });
  }

  // Runs body(run, gang) for every gang of every run's expert. The mean run decides their size.
  template <class Body>
  void for_each_gang(Pool& pool, const Matrix& stack, const Body& body) const {
    if (!run_count) return;
    const Gangs gangs(stack, pairs / run_count, ceil_div(2 * pool.threads(), run_count));
    for_each_panel(pool, gangs.count, [&](Run run, int i, int) { body(run, gangs[i]); });
  }
};

inline int64_t mix_scratch_bytes(const Matrix& expand, const Matrix& reduce, int pairs) {
  return Mixture(expand, reduce, pairs, 0).bytes;
}

// If `gated`, each panel of `expand` holds gate columns in its first half and the matching up
// columns in its second, so only the activations are ever written to the scratch.
inline void mix_experts(Pool& pool, float* out, const float* x, Matrix expand, Matrix reduce,
                        const int32_t* choices, const float* weights, int tokens, int active,
                        bool add, bool gated, Activation activation, uintptr_t scratch) {
  const int hidden = reduce.n, width = expand.panel_width(), made = gated ? width / 2 : width;
  Mixture work(expand, reduce, tokens * active, scratch);
  work.sort(reduce.count, [&](int pair) { return choices[pair]; });
  pool.run_rows(tokens, kRowsPerTile, [&](int t) {
    const float* inputs = x + int64_t{t} * hidden;
    const int32_t* rows = work.rows + t * active;
    const bool ordered = expand.quantization.ordered;  // Then each expert has its own order.
    for (int i = 0, first = work.first_row(rows, active); expand.staged() && i < active; ++i)
      if (rows[i] != Mixture::kNoExpert && (ordered || rows[i] == first))
        work.staged.write(rows[i], inputs, expand.member(choices[t * active + i]));
    if (!ordered) work.spread(inputs, expand, rows, active);
  });

  work.for_each_gang(pool, expand, [&](Run run, Gang gang) {
    alignas(64) float products[kGangSize * kBlockRows][kPanel];
    GangOutputs each;
    for (int member = 0; member < gang.size; ++member)
      each[member] = {products[member * run.rows], kPanel, width};
    multiply_gang(each, work.wide, work.wide_stride, work.staged, run.first, run.rows,
                  expand.member(run.expert), gang);
    activation.with_unit(gated, [=, &each, &work](auto unit) __attribute__((flatten)) {
      const int up = gated ? made : 0;
      for (int member = 0; member < gang.size; ++member) {
        const int column = gang.panel(member) * made, columns = std::min(made, reduce.k - column);
        const float* from = each[member].data;
        float* to = work.narrow + run.first * work.narrow_stride + column;
        for (int row = 0; row < run.rows; ++row, from += kPanel, to += work.narrow_stride)
          for (int i = 0; i < columns; i += kLanes)
            store(to + i, unit(load(from + i), load(from + up + i)));
      }
    });
  });

  if (reduce.staged())
    work.for_each_row(pool, [&](int expert, int row) {
      work.staged.write(row, work.narrow + row * work.narrow_stride, reduce.member(expert));
    });

  work.for_each_gang(pool, reduce, [&](Run run, Gang gang) {
    const Outputs outputs{work.wide, work.wide_stride, hidden};
    multiply_gang(gang.within(outputs.from(run.first), reduce.panel_width()), work.narrow,
                  work.narrow_stride, work.staged, run.first, run.rows, reduce.member(run.expert),
                  gang);
  });

  pool.run_rows(tokens, kRowsPerTile, [&](int t) {
    float* to = out + int64_t{t} * hidden;
    for (int i = 0; i < hidden; i += kLanes) {
      f32v sum = add ? load_some(to + i, hidden - i) : f32v{};
      for (int pair = t * active; pair < (t + 1) * active; ++pair)
        if (work.rows[pair] != Mixture::kNoExpert)
          sum = fma(splat(weights[pair]),
                    load_some(work.wide + work.rows[pair] * work.wide_stride + i, hidden - i), sum);
      store_some(to + i, sum, hidden - i);
    }
  });
}

}  // namespace TAILRACE_SET
