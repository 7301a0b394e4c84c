// A lock for a few instructions' work. It costs one atomic operation, and no call into libc.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace gpupool {

class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) wait();
  }

  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  // Sleeping lets a holder of lower priority run, which yielding may not.
  [[gnu::cold, gnu::noinline]] void wait() const {
    for (int spins = 0; held_.load(std::memory_order_relaxed); spins++) {
      if (spins > 4000) std::this_thread::sleep_for(std::chrono::microseconds(1));
    }
  }

  std::atomic<bool> held_ = false;
};

}  // namespace gpupool
