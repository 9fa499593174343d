// Collectives between the ranks of one host, over memory that they all map. kernels/peers.py has
// the rules, and kernels/cpu/collectives.py allocates the memory.
//
// A message goes in rounds. In each, a rank fills its own outbox, publishes the round's number, and
// reads every outbox once its owner has done the same. Rounds alternate between two outboxes, so a
// rank refills one only after all have published the next round, and so have finished reading it.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#include "pool.h"

namespace TAILRACE_SET {

// One rank's part of the shared memory. It starts as zeros.
struct Outboxes {
  static constexpr int64_t kFloats = 1 << 17;  // Small enough to be read from the writer's cache.

  alignas(4096) std::atomic<int64_t> round;
  alignas(4096) float values[2][kFloats];
};

// The words of `Status` in kernels/peers.py, which the host reads and writes at any time.
struct Status {
  std::atomic<int64_t> limit, closed, missing, site, waited;
};

inline int64_t wall_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

// One rank's view of the group.
struct Peers {
  Outboxes* ranks;
  Status* status;
  int rank, size;

  // Sends `count` floats in rounds. For each piece, fill(to, first, floats) writes this rank's
  // values, and take(outbox, first, floats) reads those of any rank r from outbox(r).
  template <class Fill, class Take>
  void exchange(Pool& pool, int64_t count, int site, const Fill& fill, const Take& take) const {
    for (int64_t start = 0; start < count && !status->missing; start += Outboxes::kFloats) {
      const int64_t round = ranks[rank].round.load(std::memory_order_relaxed) + 1;
      const int64_t floats = std::min(Outboxes::kFloats, count - start);
      const auto for_each_piece = [&](const auto& body) {
        pool.run((floats + kPiece - 1) / kPiece, [&](int piece, int) {
          const int64_t at = piece * kPiece;
          const auto outbox = [&](int of) { return ranks[of].values[round & 1] + at; };
          body(outbox, start + at, std::min(kPiece, floats - at));
        });
      };
      for_each_piece([&](auto outbox, int64_t first, int64_t n) { fill(outbox(rank), first, n); });
      if (meet(round, site)) for_each_piece(take);
    }
  }

 private:
  static constexpr int64_t kPiece = 1 << 12;
  // Ranks are seldom further apart than this in a decode step. A longer wait frees the core.
  static constexpr std::chrono::microseconds kSpin{1000}, kNap{50};

  // A bit for each rank that has not published `round`.
  int64_t late(int64_t round) const {
    int64_t bits = 0;
    for (int peer = 0; peer < size; ++peer)
      bits |= int64_t{ranks[peer].round.load(std::memory_order_acquire) < round} << peer;
    return bits;
  }

  // Publishes `round` and waits for every rank to do so. False if the wait failed.
  bool meet(int64_t round, int site) const {
    ranks[rank].round.store(round, std::memory_order_release);
    for (const auto start = std::chrono::steady_clock::now(); late(round);) {
      const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - start;
      if (status->closed || waited.count() >= status->limit) {
        status->site = site, status->waited = waited.count();
        return !(status->missing = late(round));
      }
      if (waited < kSpin) std::this_thread::yield();
      else std::this_thread::sleep_for(kNap);
    }
    return true;
  }
};

inline void all_reduce(Pool& pool, Peers peers, float* x, int64_t count, int site, int64_t* times) {
  if (times) times[0] = wall_nanoseconds();
  peers.exchange(
      pool, count, site,
      [&](float* to, int64_t first, int64_t n) { std::copy_n(x + first, n, to); },
      [&](auto outbox, int64_t first, int64_t n) {
        // Blocks of a fixed size are vectorized, and an outbox always holds whole ones.
        constexpr int kBlock = 64;
        for (int64_t at = 0; at < n; at += kBlock) {
          float sum[kBlock];
          std::copy_n(outbox(0) + at, kBlock, sum);
          for (int rank = 1; rank < peers.size; ++rank)
            for (int i = 0; i < kBlock; ++i) sum[i] += outbox(rank)[at + i];
          std::copy_n(sum, std::min<int64_t>(kBlock, n - at), x + first + at);
        }
      });
  if (times) times[1] = wall_nanoseconds();
}

// Every rank's rows travel as if they were as wide as rank 0's, which are the widest.
inline void all_gather(Pool& pool, Peers peers, float* out, const float* own, int rows, int width,
                       int site) {
  const auto column = [&](int rank) {
    return (int64_t{width} * rank + peers.size - 1) / peers.size;
  };
  const int64_t widest = column(1);
  // Runs copy(offset in the piece, row, column, floats) for each of a rank's rows in a piece.
  const auto for_each_run = [&](int rank, int64_t first, int64_t n, const auto& copy) {
    for (int64_t row = first / widest; row * widest < first + n; ++row) {
      const int64_t from = std::max(first, row * widest);
      const int64_t to = std::min(first + n, row * widest + column(rank + 1) - column(rank));
      if (from < to) copy(from - first, row, from - row * widest, to - from);
    }
  };
  peers.exchange(
      pool, rows * widest, site,
      [&](float* to, int64_t first, int64_t n) {
        const int64_t stride = column(peers.rank + 1) - column(peers.rank);
        for_each_run(peers.rank, first, n, [&](int64_t at, int64_t row, int64_t i, int64_t floats) {
          std::copy_n(own + row * stride + i, floats, to + at);
        });
      },
      [&](auto outbox, int64_t first, int64_t n) {
        for (int rank = 0; rank < peers.size; ++rank)
          for_each_run(rank, first, n, [&](int64_t at, int64_t row, int64_t i, int64_t floats) {
            std::copy_n(outbox(rank) + at, floats, out + row * width + column(rank) + i);
          });
      });
}

// With a `tally`, this is `dispatch` of kernels/peers.py, and otherwise `localize`.
inline void localize(Pool&, int32_t* local, float* weights, const int32_t* ids, int size, int first,
                     int count, int64_t* tally) {
  if (tally) tally[0] = wall_nanoseconds(), std::fill_n(tally + 2, count, 0);
  for (int i = 0; i < size; ++i) {
    const int id = ids[i] - first;
    const bool held = 0 <= id && id < count;
    local[i] = held ? id : tally ? count : 0;
    weights[i] = !held ? 0 : tally ? weights[i] : 1;
    if (held && tally) ++tally[2 + id];
  }
  if (tally) tally[1] = wall_nanoseconds();
}

}  // namespace TAILRACE_SET
