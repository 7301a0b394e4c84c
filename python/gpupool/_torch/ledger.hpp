// The figures of torch.cuda.memory_stats for one device, over the pool and the native allocator.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <gpupool.h>

#include <mutex>

namespace gpupool {

using c10::CachingDeviceAllocator::DeviceStats;

// Tensors take what they would under the native allocator, so memory_allocated reads the same.
inline size_t rounded(size_t bytes) {
  using c10::CachingAllocator::kMinBlockSize;
  return (bytes + kMinBlockSize - 1) / kMinBlockSize * kMinBlockSize;
}

inline bool isLarge(size_t bytes) { return bytes > c10::CachingAllocator::kSmallSize; }

class Ledger {
 public:
  void allocated(size_t bytes) { count(bytes, 1); }
  void freed(size_t bytes) { count(bytes, -1); }

  void ranOut() {
    std::lock_guard lock(mutex_);
    stats_.num_ooms++;
  }

  // Takes in each change to the native allocator as it happens, so that peaks are of the sum.
  void follow(const DeviceStats& native) {
    std::lock_guard lock(mutex_);
    for (auto figure : kCounted) {
      for (size_t type : {kAll, kSmall, kLarge}) {
        add((stats_.*figure)[type], (native.*figure)[type].current - (seen_.*figure)[type].current);
      }
    }
    seen_ = native;
  }

  int64_t allocatedBytes() {
    std::lock_guard lock(mutex_);
    return stats_.allocated_bytes[kAll].current;
  }

  DeviceStats read(DeviceStats total, const gpupool_stats& pool) {
    std::lock_guard lock(mutex_);
    for (auto figure : kCounted) total.*figure = stats_.*figure;
    total.num_ooms = stats_.num_ooms;
    total.active = total.allocation;
    total.active_bytes = total.allocated_bytes;

    add(reserved_, pool.reserved_bytes - reserved_.current);
    for (size_t type : {kAll, kLarge}) {
      Stat& sum = total.reserved_bytes[type];
      sum.current += pool.reserved_bytes;
      sum.peak += pool.peak_reserved_bytes;
      sum.allocated += reserved_.allocated;
      sum.freed += reserved_.freed;
    }
    return total;
  }

  void resetPeaks() { reset(&Stat::reset_peak); }

  void resetAccumulated() {
    reset(&Stat::reset_accumulated);
    std::lock_guard lock(mutex_);
    stats_.num_ooms = 0;
  }

 private:
  using Stat = c10::CachingAllocator::Stat;
  using StatType = c10::CachingAllocator::StatType;

  static constexpr auto kAll = static_cast<size_t>(StatType::AGGREGATE);
  static constexpr auto kSmall = static_cast<size_t>(StatType::SMALL_POOL);
  static constexpr auto kLarge = static_cast<size_t>(StatType::LARGE_POOL);
  static constexpr std::array kCounted{&DeviceStats::allocation, &DeviceStats::allocated_bytes,
                                       &DeviceStats::requested_bytes};

  static void add(Stat& stat, int64_t change) {
    change < 0 ? stat.decrease(-change) : stat.increase(change);
  }

  void count(size_t bytes, int64_t sign) {
    std::lock_guard lock(mutex_);
    for (size_t type : {kAll, isLarge(bytes) ? kLarge : kSmall}) {
      add(stats_.allocation[type], sign);
      add(stats_.allocated_bytes[type], sign * static_cast<int64_t>(rounded(bytes)));
      add(stats_.requested_bytes[type], sign * static_cast<int64_t>(bytes));
    }
  }

  void reset(void (Stat::*how)()) {
    std::lock_guard lock(mutex_);
    for (auto figure : kCounted) {
      for (Stat& stat : stats_.*figure) (stat.*how)();
    }
    (reserved_.*how)();
  }

  std::mutex mutex_;
  DeviceStats stats_, seen_;
  Stat reserved_;
};

}  // namespace gpupool
