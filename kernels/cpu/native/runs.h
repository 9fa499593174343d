// How the recurrent kernels divide a batch. kernels/recurrent.py has the rules that they obey.
#pragma once

#include <vector>

#include "rowwise.h"

namespace TAILRACE_SET {

// One request's consecutive tokens in a batch.
struct TokenRun {
  int row;
  int first, end;  // The tokens to compute.
  int kept_end;    // The row's state advances over the tokens before this one.
  bool fresh;      // The run starts from a zero state.
};

// Lists the runs that have work to do, and zeroes the padding tokens' `width` outputs.
inline std::vector<TokenRun> find_runs(Strided out, int width, int tokens, const int32_t* rows,
                                       const int32_t* positions, const int32_t* lengths,
                                       bool keep) {
  std::vector<TokenRun> runs;
  for (int first = 0, end = 0; first < tokens; first = end) {
    const int row = rows[first];
    while (end < tokens && rows[end] == row) ++end;
    if (row == kPaddingRow) {
      for (int t = first; out.data && t < end; ++t) std::fill_n(out[t], width, 0.f);
      continue;
    }
    int kept_end = first;
    while (keep && kept_end < end && positions[kept_end] < lengths[row]) ++kept_end;
    if (out.data || kept_end > first)
      runs.push_back({row, first, out.data ? end : kept_end, kept_end, positions[first] == 0});
  }
  return runs;
}

}  // namespace TAILRACE_SET
