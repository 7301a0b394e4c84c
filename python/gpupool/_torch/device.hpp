// One device: its pool, and the native allocator's private pools beside it.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <atomic>
#include <optional>

#include "ledger.hpp"
#include "streams.hpp"

namespace gpupool {

using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDACachingAllocator::CUDAAllocator;
using Filter = std::function<bool(cudaStream_t)>;

// The filters of the private pools that are taking allocations now.
class Diversions {
 public:
  void begin(MempoolId_t id, Filter filter) {
    std::lock_guard lock(mutex_);
    filters_.emplace_back(id, std::move(filter));
    any_ = true;
  }

  void end(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto found = std::find_if(filters_.begin(), filters_.end(),
                              [&](const auto& entry) { return entry.first == id; });
    if (found != filters_.end()) filters_.erase(found);
    any_ = !filters_.empty();
  }

  bool any() const { return any_; }

  [[gnu::noinline]] bool select(c10::cuda::CUDAStream stream) {
    std::lock_guard lock(mutex_);
    return std::any_of(filters_.begin(), filters_.end(),
                       [&](const auto& entry) { return entry.second(stream.stream()); });
  }

 private:
  std::atomic<bool> any_ = false;
  std::mutex mutex_;
  std::vector<std::pair<MempoolId_t, Filter>> filters_;
};

class Device {
 public:
  Device(DeviceIndex index, CUDAAllocator& native)
      : index(index),
        pool(defaultPool(index)),
        streams(pool, index),
        native_(native),
        // Asking the runtime also makes the context current, as a first cudaMalloc would have.
        total_bytes_(native.getMemoryInfo(index).second) {
    // PYTORCH_ALLOC_CONF can give the fraction.
    if (double fraction = native.getMemoryFraction(index); fraction < 1) setFraction(fraction);
  }

  gpupool_stats stats() const {
    gpupool_stats stats{sizeof stats};
    check(library().pool_get_stats(pool, &stats));
    return stats;
  }

  gpupool_device_info info() const {
    gpupool_device_info info{sizeof info};
    check(library().pool_get_info(pool, &info));
    return info;
  }

  void trim() const { check(library().pool_trim(pool)); }

  double fraction() const { return fraction_; }

  void setFraction(double fraction) {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "The memory fraction must be from 0 to 1, not ",
                fraction);
    std::lock_guard lock(cap_mutex_);
    if (fraction_ == 1) own_limit_ = info().limit;
    fraction_ = fraction;
    native_.setMemoryFraction(fraction, index);
    limitPool();
  }

  // Under a memory fraction, each allocator may have what the other leaves.
  void limitNative() {
    if (fraction_ == 1) return;
    double left = fraction_ - static_cast<double>(stats().reserved_bytes) / total_bytes_;
    native_.setMemoryFraction(std::max(left, 0.0), index);
  }

  // Follows every call that may have changed the native allocator.
  void nativeChanged() {
    {
      std::lock_guard lock(follow_mutex_);
      DeviceStats native = native_.getDeviceStats(index);
      ledger.follow(native);
      int64_t reserved = native.reserved_bytes.front().current;
      if (native_reserved_.exchange(reserved) == reserved || fraction_ == 1) return;
    }
    std::lock_guard lock(cap_mutex_);
    limitPool();
  }

  int64_t nativeReservedBytes() const { return native_reserved_; }

  const DeviceIndex index;
  const gpupool_pool pool;
  Streams streams;
  Diversions diversions;
  Ledger ledger;

 private:
  static gpupool_pool defaultPool(DeviceIndex index) {
    gpupool_pool pool;
    check(library().default_pool(("cuda:" + std::to_string(index)).c_str(), &pool));
    return pool;
  }

  void limitPool() {
    constexpr int64_t kSmallestLimit = 2 << 20;
    int64_t limit = own_limit_;
    if (fraction_ < 1) {
      auto cap = static_cast<int64_t>(fraction_ * total_bytes_);
      int64_t left = std::max(cap - native_reserved_, kSmallestLimit);
      limit = limit ? std::min(limit, left) : left;
    }
    gpupool_status status = library().pool_set_limit(pool, limit);
    // PyTorch accepts a cap below what is live, and then takes no more.
    if (status == GPUPOOL_ERR_OUT_OF_MEMORY) {
      status = library().pool_set_limit(pool, stats().reserved_bytes);
    }
    check(status);
  }

  CUDAAllocator& native_;
  const size_t total_bytes_;
  std::atomic<int64_t> native_reserved_ = 0;
  std::atomic<double> fraction_ = 1;
  int64_t own_limit_ = 0;  // the pool's, before any fraction
  std::mutex follow_mutex_, cap_mutex_;
};

}  // namespace gpupool
