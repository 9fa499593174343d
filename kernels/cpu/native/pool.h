// The work-stealing thread pool that runs an op's tiles.
//
// An op is done when all its tiles are, whichever threads ran them. There is no barrier, because
// the event loop shares these cores and a barrier would wait for a descheduled thread. Each thread
// starts on a contiguous range of tiles, which keeps its reads of weights sequential, and then
// steals from the far end of the other threads' ranges.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

namespace TAILRACE_SET {

class Pool {
 public:
  explicit Pool(int threads) : ranges_(threads) {
    try {
      for (int thread = 1; thread < threads; ++thread)
        workers_.emplace_back([this, thread] { work(thread); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ~Pool() { stop(); }

  int threads() const { return static_cast<int>(ranges_.size()); }

  // Runs body(tile, thread) for every tile. Only one thread may call at a time; it acts as thread
  // 0.
  template <class Body>
  void run(int tiles, const Body& body) {
    if (tiles == 1 || threads() == 1) {
      for (int tile = 0; tile < tiles; ++tile) body(tile, 0);
      return;
    }
    body_ = &body;
    call_ = [](const void* erased, int tile, int thread) {
      (*static_cast<const Body*>(erased))(tile, thread);
    };
    unfinished_.store(tiles, std::memory_order_relaxed);
    for (uint64_t thread = 0, count = ranges_.size(); thread < count; ++thread) {
      const uint64_t begin = tiles * thread / count, end = tiles * (thread + 1) / count;
      ranges_[thread].bounds.store(end << 32 | begin, std::memory_order_release);
    }
    announce();
    drain(0);
    for (int spins = 1; unfinished_.load(std::memory_order_acquire) != 0; ++spins) relax(spins);
  }

  // Runs body(row) for every row, `per_tile` rows to a tile.
  template <class Body>
  void run_rows(int rows, int per_tile, const Body& body) {
    run((rows + per_tile - 1) / per_tile, [&](int tile, int) {
      for (int row = tile * per_tile; row < rows && row < (tile + 1) * per_tile; ++row) body(row);
    });
  }

 private:
  // How long an idle thread spins before it sleeps: enough to cover the host's work between steps.
  static constexpr std::chrono::microseconds kSpin{1000};

  struct alignas(64) Range {
    std::atomic<uint64_t> bounds{0};  // end << 32 | begin
  };

  static void relax(int spins) {
    if (spins % 64 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // A short stall, where `yield` would do nothing on most cores.
#endif
  }

  // The op cannot end while a claimed tile is unreported, so `body_` is stable after any claim.
  void drain(int thread) {
    int finished = 0;
    for (int offset = 0; offset < threads(); ++offset) {
      std::atomic<uint64_t>& bounds = ranges_[(thread + offset) % threads()].bounds;
      uint64_t seen = bounds.load(std::memory_order_relaxed);
      while (static_cast<uint32_t>(seen) < seen >> 32) {
        const uint64_t rest = offset == 0 ? seen + 1 : seen - (uint64_t{1} << 32);
        if (!bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) continue;
        call_(body_, static_cast<int>(offset == 0 ? seen & 0xffffffff : rest >> 32), thread);
        ++finished;
        seen = rest;
      }
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  void work(int thread) {
    for (uint32_t seen = 0;;) {
      const auto sleep_at = std::chrono::steady_clock::now() + kSpin;
      for (int spins = 1; epoch_.load(std::memory_order_acquire) == seen; ++spins) {
        relax(spins);
        if (spins % 64 == 0 && std::chrono::steady_clock::now() > sleep_at) epoch_.wait(seen);
      }
      seen = epoch_.load(std::memory_order_acquire);
      if (stopping_.load()) return;
      drain(thread);
    }
  }

  void announce() {
    epoch_.fetch_add(1);
    epoch_.notify_all();
  }

  void stop() {
    stopping_.store(true);
    announce();
    for (std::thread& worker : workers_) worker.join();
  }

  std::vector<Range> ranges_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<uint32_t> epoch_{0};
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace TAILRACE_SET
