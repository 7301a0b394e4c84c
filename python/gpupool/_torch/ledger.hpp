// The figures of torch.cuda.memory_stats for one device, over the pool and the native allocator.
#pragma once

#include <gpupool.h>

#include "blocks.hpp"

namespace gpupool {

using c10::CachingDeviceAllocator::DeviceStats;

class Ledger {
 public:
  // The caller of these two holds books.
  void allocated(size_t bytes) { count<1>(bytes); }
  void freed(size_t bytes) { count<-1>(bytes); }

  void ranOut() {
    std::lock_guard lock(books);
    ooms_++;
  }

  // Takes in each change to the native allocator as it happens, so that peaks are of the sum.
  void follow(const DeviceStats& native) {
    std::lock_guard lock(books);
    for (size_t type : {kAll, kSmall, kLarge}) {
      for (size_t figure : kFigures) {
        int64_t now = (native.*kFields[figure])[type].current;
        add(counted_[type][figure], now - std::exchange(seen_[type][figure], now));
      }
    }
  }

  // The pool's peak lay beside these native bytes only if it has risen since the last call.
  void followPool(const gpupool_stats& pool, int64_t native_bytes) {
    std::lock_guard lock(books);
    add(reserved_, pool.reserved_bytes - reserved_.current);
    bool rose = pool.peak_reserved_bytes > std::exchange(pool_peak_, pool.peak_reserved_bytes);
    joint_peak_ = std::max(joint_peak_, (rose ? pool_peak_ : pool.reserved_bytes) + native_bytes);
  }

  int64_t allocatedBytes() {
    std::lock_guard lock(books);
    return counted_[kAll][kBytes].current;
  }

  DeviceStats read(DeviceStats total) {
    std::lock_guard lock(books);
    for (size_t type : {kAll, kSmall, kLarge}) {
      for (size_t figure : kFigures) (total.*kFields[figure])[type] = counted_[type][figure];
    }
    total.num_ooms = ooms_;
    total.active = total.allocation;
    total.active_bytes = total.allocated_bytes;

    for (size_t type : {kAll, kLarge}) {
      Stat& sum = total.reserved_bytes[type];
      sum.current += reserved_.current;
      sum.peak = std::max(sum.current, std::min(sum.peak + pool_peak_, joint_peak_));
      sum.allocated += reserved_.allocated;
      sum.freed += reserved_.freed;
    }
    return total;
  }

  void resetPeaks() {
    std::lock_guard lock(books);
    reset(&Stat::reset_peak);
    pool_peak_ = joint_peak_ = 0;
  }

  void resetAccumulated() {
    std::lock_guard lock(books);
    reset(&Stat::reset_accumulated);
    ooms_ = 0;
  }

 private:
  using Stat = c10::CachingAllocator::Stat;
  using StatType = c10::CachingAllocator::StatType;

  static constexpr auto kAll = static_cast<size_t>(StatType::AGGREGATE);
  static constexpr auto kSmall = static_cast<size_t>(StatType::SMALL_POOL);
  static constexpr auto kLarge = static_cast<size_t>(StatType::LARGE_POOL);

  static constexpr size_t kCount = 0, kBytes = 1, kRequested = 2;
  static constexpr std::array kFigures{kCount, kBytes, kRequested};
  static constexpr std::array kFields{&DeviceStats::allocation, &DeviceStats::allocated_bytes,
                                      &DeviceStats::requested_bytes};

  static void add(Stat& stat, int64_t change) {
    change < 0 ? stat.decrease(-change) : stat.increase(change);
  }

  template <int kSign>
  void count(size_t bytes) {
    auto change = [](Stat& stat, size_t by) { kSign > 0 ? stat.increase(by) : stat.decrease(by); };
    for (size_t type : {kAll, isLarge(bytes) ? kLarge : kSmall}) {
      change(counted_[type][kCount], 1);
      change(counted_[type][kBytes], rounded(bytes));
      change(counted_[type][kRequested], bytes);
    }
  }

  void reset(void (Stat::*how)()) {
    for (auto& figures : counted_) {
      for (Stat& stat : figures) (stat.*how)();
    }
    (reserved_.*how)();
  }

  // By type and then figure, which keeps a small block's counts in three cache lines.
  alignas(64) Stat counted_[3][3];
  int64_t seen_[3][3] = {};  // the native allocator's share
  int64_t ooms_ = 0;
  Stat reserved_;  // by the pool
  int64_t pool_peak_ = 0, joint_peak_ = 0;
};

}  // namespace gpupool
