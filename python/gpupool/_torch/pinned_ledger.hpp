// The pool's part of torch.cuda.host_memory_stats.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <gpupool.h>

#include "blocks.hpp"

namespace gpupool {

class PinnedLedger {
 public:
  // The caller of these two holds books. The first reports whether a new peak is live.
  bool allocated(size_t bytes) {
    int64_t peak = bytes_.peak;
    count_.increase(1);
    bytes_.increase(rounded(bytes));
    return bytes_.peak > peak;
  }

  void freed(size_t bytes) {
    count_.decrease(1);
    bytes_.decrease(rounded(bytes));
  }

  // PyTorch resets the peaks of host and device apart, and the pool resets them together. So the
  // pool's peak counts only if it has changed, and therefore was reached, since the last call.
  void followPool(const gpupool_stats& pool) {
    std::lock_guard lock(books);
    int64_t change = pool.pinned_bytes - held_.current;
    change < 0 ? held_.decrease(-change) : held_.increase(change);
    if (std::exchange(pool_peak_, pool.peak_pinned_bytes) != pool.peak_pinned_bytes) {
      held_.peak = std::max(held_.peak, pool_peak_);
    }
  }

  // Peaks are added up, as the native allocator adds up those of its sizes.
  void addTo(at::HostStats& total) {
    std::lock_guard lock(books);
    add(total.active_requests, count_);
    add(total.allocations, count_);
    add(total.active_bytes, bytes_);
    add(total.allocated_bytes, held_);
  }

  void reset(void (at::Stat::*how)()) {
    std::lock_guard lock(books);
    for (at::Stat* stat : {&count_, &bytes_, &held_}) (stat->*how)();
  }

 private:
  static void add(at::Stat& sum, const at::Stat& part) {
    sum.current += part.current;
    sum.peak += part.peak;
    sum.allocated += part.allocated;
    sum.freed += part.freed;
  }

  at::Stat count_, bytes_;  // of PyTorch's live blocks
  at::Stat held_;           // by the pool
  int64_t pool_peak_ = 0;
};

}  // namespace gpupool
