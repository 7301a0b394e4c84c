// One device: its pool, and the native allocator's private pools beside it.
#pragma once

#include "diversions.hpp"
#include "ledger.hpp"
#include "pinned_ledger.hpp"

namespace gpupool {

class Device {
 public:
  Device(DeviceIndex index, CUDAAllocator& native)
      : index(index),
        pool(defaultPool(index)),
        framework(newFramework(pool)),
        diversions(framework, index),
        native_(native),
        // Asking the runtime also makes the context current, as a first cudaMalloc would have.
        total_bytes_(native.getMemoryInfo(index).second) {
    // PYTORCH_ALLOC_CONF can give the fraction.
    if (double fraction = native.getMemoryFraction(index); fraction < 1) setFraction(fraction);
  }

  // Asks the pool what it holds. Where it cannot answer, as after a reset, the last answer serves.
  int64_t measureReservedBytes() {
    gpupool_stats stats{sizeof stats};
    if (library->pool_get_stats(pool, &stats) != GPUPOOL_OK) return pool_reserved_;
    ledger.followPool(stats, native_reserved_);
    pinned_ledger.followPool(stats);
    return pool_reserved_ = stats.reserved_bytes;
  }

  int64_t reservedBytes() const { return pool_reserved_; }  // as last measured

  gpupool_device_info info() const {
    gpupool_device_info info{sizeof info};
    check(library->pool_get_info(pool, &info));
    return info;
  }

  // Programs parse the native allocator's message, so this one starts with its figures and words.
  std::string explainShortage(size_t bytes, const char* why) {
    using c10::CachingAllocator::format_size;
    gpupool_stats held{sizeof held};
    check(library->pool_get_stats(pool, &held));
    int64_t native_live = native_.getDeviceStats(index).allocated_bytes.front().current;
    int64_t idle = held.reserved_bytes - held.live_bytes + native_reserved_ - native_live;
    return c10::str("CUDA out of memory. Tried to allocate ", format_size(bytes), ". GPU ",
                    int{index}, " has a total capacity of ", format_size(total_bytes_),
                    " of which ", format_size(info().free_bytes), " is free. ",
                    fraction_ < 1 ? format_size(fraction_ * total_bytes_) + " allowed; " : "",
                    "Of the allocated memory ", format_size(ledger.allocatedBytes()),
                    " is allocated by PyTorch, and ", format_size(std::max<int64_t>(idle, 0)),
                    " is reserved by PyTorch but unallocated. ", why,
                    native_reserved_
                        ? ". CUDA graphs and MemPools hold another " + format_size(native_reserved_)
                        : "",
                    ". To see the stacks that allocated it all, call "
                    "torch.cuda.memory._record_memory_history() "
                    "at the start and torch.cuda.memory._dump_snapshot() after this error.");
  }

  double fraction() const { return fraction_; }

  void setFraction(double fraction) {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "The memory fraction must be from 0 to 1, not ",
                fraction);
    std::lock_guard lock(mutex_);
    fraction_ = fraction;
    native_.setMemoryFraction(fraction, index);
    limitPool();
  }

  // Under a memory fraction, each allocator may have what the other leaves.
  void limitNative() {
    if (fraction_ == 1) return;
    double left = fraction_ - static_cast<double>(measureReservedBytes()) / total_bytes_;
    native_.setMemoryFraction(std::max(left, 0.0), index);
  }

  // This follows frees and precedes the return of a new block, so it must not throw.
  void nativeChanged() {
    std::lock_guard lock(mutex_);
    DeviceStats native = native_.getDeviceStats(index);
    ledger.follow(native);
    int64_t reserved = native.reserved_bytes.front().current;
    if (reserved == native_reserved_) return;
    measureReservedBytes();  // the sum may have peaked on either side of the change
    native_reserved_ = reserved;
    measureReservedBytes();
    limitPool();
  }

  int64_t nativeReservedBytes() const { return native_reserved_; }

  const DeviceIndex index;
  const gpupool_pool pool;
  const gpupool_framework framework;
  Diversions diversions;
  Ledger ledger;
  PinnedLedger pinned_ledger;

 private:
  static gpupool_pool defaultPool(DeviceIndex index) {
    if (!library) library.emplace();
    gpupool_pool pool;
    check(library->default_pool(("cuda:" + std::to_string(index)).c_str(), &pool));
    return pool;
  }

  static gpupool_framework newFramework(gpupool_pool pool) {
    gpupool_framework framework;
    check(library->pool_new_framework(pool, "PyTorch", &framework));
    return framework;
  }

  // The call fails only once the pool has closed.
  void limitPool() {
    int64_t left = static_cast<int64_t>(fraction_ * total_bytes_) - native_reserved_;
    library->framework_set_limit(framework, fraction_ < 1 ? std::max<int64_t>(left, 1) : 0);
  }

  CUDAAllocator& native_;
  const size_t total_bytes_;
  std::atomic<int64_t> pool_reserved_ = 0, native_reserved_ = 0;
  std::atomic<double> fraction_ = 1;
  std::mutex mutex_;
};

}  // namespace gpupool
