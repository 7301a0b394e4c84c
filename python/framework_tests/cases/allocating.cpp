#include <c10/util/ThreadLocalDebugInfo.h>

#include "harness.hpp"

CASE(every_way_to_the_allocator_leads_to_the_pool) {
  start();
  EXPECT(cache::name() == "gpupool");
  EXPECT(!install());
  EXPECT(c10::GetAllocator(c10::kCUDA) == cache::get());
  EXPECT(c10::getDeviceAllocator(c10::kCUDA) == cache::get());
  DataPtr small = take(1), large = cache::get()->allocate(3 * kMiB);
  EXPECT_EQ(poolStats().live_bytes, 3 * kMiB + 512);
  EXPECT_EQ(reservedBytes(), poolStats().reserved_bytes);
}

CASE(a_late_install_changes_nothing) {
  cache::init(c10::cuda::device_count());
  EXPECT_WORDS(install(), "already started CUDA");
  EXPECT(cache::name() == "native" && c10::GetAllocator(c10::kCUDA) == cache::get());
}

CASE(an_install_that_would_lose_to_another_allocator_changes_nothing) {
  c10::SetAllocator(c10::kCUDA, cache::get(), 200);
  EXPECT_WORDS(install(), "higher priority");
  EXPECT(cache::name() == "native");
}

PARITY_CASE(blocks_are_aligned_and_have_the_raw_deleter) {
  start();
  std::vector<DataPtr> kept;
  for (size_t bytes : {1, 255, 256, 513, 100000, 1 << 20, 5000001}) {
    const DataPtr& data = kept.emplace_back(take(bytes));
    EXPECT_EQ(addressOf(data) % 512, 0);
    EXPECT(data.get_deleter() == cache::get()->raw_deleter() &&
           cache::get()->is_simple_data_ptr(data));
    EXPECT(data.device() == c10::Device(c10::kCUDA, 0));
  }
  EXPECT(!take(0).get());
}

PARITY_CASE(statistics_count_tensors) {
  start();
  DataPtr small = take(4);
  take(100 * kMiB);
  auto stats = cache::getDeviceStats(0);
  EXPECT_EQ(stats.allocation[0].current, 1);
  EXPECT_EQ(stats.allocation[0].peak, 2);
  EXPECT_EQ(stats.allocation[0].freed, 1);
  EXPECT_EQ(stats.allocated_bytes[0].peak, 100 * kMiB + 512);
  EXPECT_EQ(stats.active_bytes[0].current, 512);
  EXPECT_EQ(stats.requested_bytes[1].current, 4);
  EXPECT_EQ(stats.requested_bytes[2].freed, 100 * kMiB);

  cache::emptyCache();
  EXPECT(reservedBytes() <= int64_t{32 * kMiB});
  cache::resetPeakStats(0);
  cache::resetAccumulatedStats(0);
  stats = cache::getDeviceStats(0);
  EXPECT_EQ(stats.allocated_bytes[0].peak, 512);
  EXPECT_EQ(stats.reserved_bytes[0].peak, reservedBytes());
  EXPECT_EQ(stats.allocation[0].freed, 0);
  small.clear();
  cache::emptyCache();
  EXPECT_EQ(reservedBytes(), 0);
}

PARITY_CASE(raw_blocks_count_too) {
  start();
  void* raw[] = {cache::raw_alloc(kMiB), cache::raw_alloc_with_stream(kMiB, newStream()),
                 cache::raw_alloc_with_stream(kMiB, cudaStreamLegacy)};
  EXPECT_EQ(allocatedBytes(), 3 * kMiB);
  for (void* ptr : raw) cache::raw_delete(ptr);
  EXPECT_EQ(allocatedBytes(), 0);
  EXPECT_WORDS(errorOf([&] { cache::raw_delete(raw[0]); }), "invalid device pointer");
}

PARITY_CASE(a_block_outlives_the_switching_off_of_caching) {
  start();
  DataPtr cached = take(kMiB);
  cache::enable(false);
  DataPtr uncached = take(kMiB);
  EXPECT_EQ(allocatedBytes(), kMiB);
  cached.clear();
  EXPECT_EQ(allocatedBytes(), 0);
}

PARITY_CASE(the_profiler_hears_of_blocks) {
  struct Profiler : c10::MemoryReportingInfoBase {
    void reportMemoryUsage(void*, int64_t change, size_t allocated, size_t reserved,
                           c10::Device) override {
      EXPECT(reserved >= 4096);
      heard.insert(heard.end(), {change, int64_t(allocated)});
    }
    bool memoryProfilingEnabled() const override { return true; }
    std::vector<int64_t> heard;
  };
  start();
  auto profiler = std::make_shared<Profiler>();
  c10::DebugInfoGuard guard(c10::DebugInfoKind::PROFILER_STATE, profiler);
  take(4000);
  EXPECT(profiler->heard == std::vector<int64_t>{4096, 4096, -4096, 0});
}

CASE(a_forked_child_drops_what_it_inherits) {
  start();
  DataPtr inherited = take(kMiB);
  EXPECT(succeedsInAChild([&] { inherited.clear(); }));
  EXPECT_EQ(poolStats().live_bytes, kMiB);
}

CASE(a_forked_child_reads_and_resets_the_figures) {
  start();
  DataPtr inherited = take(kMiB);
  take(8 * kMiB);
  EXPECT(succeedsInAChild([] {
    EXPECT_EQ(cache::getDeviceStats(0).allocated_bytes[0].peak, 9 * kMiB);
    cache::resetPeakStats(0);
    cache::emptyCache();
    EXPECT_EQ(cache::getDeviceStats(0).allocated_bytes[0].peak, kMiB);
  }));
}

// Holds another thread inside an allocation from a MemPool, at one of the calls to its filter.
// The adapter makes the first under its own lock, and the native allocator the second under its.
class HeldAllocation {
 public:
  HeldAllocation(c10::DeviceIndex device, int call) {
    thread_ = std::thread([this, device, call] {
      c10::cuda::CUDAGuard guard(device);
      MempoolId_t id = newPoolId();
      int calls_left = -1;
      cache::beginAllocateToPool(device, id, [&](cudaStream_t) {
        if (--calls_left == 0) held_.set_value(), released_.get_future().wait();
        return true;
      });
      calls_left = call;
      take(1);
      cache::endAllocateToPool(device, id);
    });
    held_.get_future().wait();
  }

  ~HeldAllocation() {
    released_.set_value();
    thread_.join();
  }

 private:
  std::promise<void> held_, released_;
  std::thread thread_;
};

CASE(a_forked_child_drops_a_mem_pool_while_another_thread_was_allocating) {
  start();
  std::optional<MemPool> pool(std::in_place);
  MempoolId_t id = pool->id;
  HeldAllocation held(0, 1);
  EXPECT(succeedsInAChild([&] {
    pool.reset();
    cache::emptyCache(id);
  }));
}

CASE(a_mem_pool_does_not_wait_for_another_devices_allocator) {
  start();
  if (c10::cuda::device_count() < 2) exit(kSkipped);
  MemPool pool;
  HeldAllocation held(1, 2);
  DataPtr data = pool.take(kMiB);
  EXPECT_EQ(allocatedBytes(), kMiB);
  data.clear();
  EXPECT_EQ(allocatedBytes(), 0);
}

PARITY_CASE(a_private_block_is_freed_on_its_own_devices_books) {
  start();
  if (c10::cuda::device_count() < 2) exit(kSkipped);
  DataPtr data;
  {
    c10::cuda::CUDAGuard guard(1);
    MempoolId_t id = newPoolId();
    cache::beginAllocateToPool(1, id, [](cudaStream_t) { return true; });
    data = take(kMiB);
    cache::endAllocateToPool(1, id);
  }
  MemPool().take(1);
  EXPECT_EQ(cache::getDeviceStats(1).allocated_bytes[0].current, kMiB);
  data.clear();
  EXPECT_EQ(cache::getDeviceStats(1).allocated_bytes[0].current, 0);
}

PARITY_CASE(the_reserved_peak_is_of_what_was_held_at_one_time) {
  start();
  auto peak = [] { return cache::getDeviceStats(0).reserved_bytes[0].peak; };
  take(256 * kMiB);
  cache::emptyCache();
  MemPool pool;
  DataPtr held = pool.take(192 * kMiB);
  EXPECT_EQ(peak(), 256 * kMiB);
  take(128 * kMiB);
  cache::emptyCache();
  EXPECT_EQ(peak(), 320 * kMiB);
  cache::resetPeakStats(0);
  EXPECT_EQ(peak(), 192 * kMiB);
}

CASE(a_device_fault_is_an_accelerator_error) {
  start();
  CUDAStream other = newStream();
  take(64 * kMiB);
  // Only the fake GPU accepts this fill, and then faults.
  if (cudaMemsetAsync(nullptr, 0, 512, nullptr) == cudaErrorInvalidValue) _Exit(kSkipped);
  EXPECT(cudaStreamSynchronize(nullptr) == cudaErrorIllegalAddress);
  cudaGetLastError();
  EXPECT_WORDS(errorOf<c10::AcceleratorError>([&] { takeOn(other, 64 * kMiB); }),
               "illegal memory access");
}

CASE(a_mem_pool_can_be_destroyed_after_a_reset) {
  start();
  limitTo(256 * kMiB);
  std::optional<MemPool> pool(std::in_place);
  MempoolId_t id = pool->id;
  pool->take(kMiB);
  EXPECT(!gpupool_close_default_pool("cuda:0"));
  pool.reset();
  cache::emptyCache(id);
  EXPECT_EQ(reservedBytes(), 0);
}

CASE(after_a_reset_frees_are_silent_and_allocations_name_it) {
  struct NoWarnings : c10::WarningHandler {
    void process(const c10::Warning& warning) override {
      failAt(__FILE__, __LINE__, warning.msg());
    }
  } strict;
  c10::WarningUtils::WarningHandlerGuard guard(&strict);
  start();
  DataPtr older = take(kMiB);
  EXPECT(!gpupool_close_default_pool("cuda:0"));
  older.clear();
  EXPECT_WORDS(errorOf([] { take(kMiB); }), "has been reset");
}

// Running out

PARITY_CASE(running_out_gives_the_figures_and_is_recovered_from) {
  start();
  limitTo(256 * kMiB);
  std::vector<size_t> refused;
  cache::attachOutOfMemoryObserver(
      [&](int64_t, size_t bytes, size_t, size_t) { refused.push_back(bytes); });
  DataPtr held = take(192 * kMiB);
  std::string message = errorOf<c10::OutOfMemoryError>([] { take(100 * kMiB); });
  for (const char* words :
       {"CUDA out of memory. Tried to allocate 100.00 MiB. GPU 0 has a total capacity of ",
        " is free. ", "256.00 MiB allowed; ",
        "192.00 MiB is allocated by PyTorch, and 0 bytes "
        "is reserved by PyTorch but unallocated."}) {
    EXPECT_WORDS(message, words);
  }
  if (!on_stock) {
    EXPECT_WORDS(message, "gpupool is out of");
    EXPECT_WORDS(message, "_record_memory_history()");
  }
  EXPECT(refused == std::vector<size_t>{100 * kMiB});
  EXPECT_EQ(cache::getDeviceStats(0).num_ooms, 1);
  held.clear();
  EXPECT(take(240 * kMiB).get());
  EXPECT_WORDS(errorOf<c10::OutOfMemoryError>([] { take(size_t{1} << 62); }), "CUDA out of memory");
}

PARITY_CASE(a_fraction_below_what_is_live_holds_once_that_is_freed) {
  start();
  DataPtr held = take(300 * kMiB);
  limitTo(100 * kMiB);
  held.clear();
  cache::emptyCache();
  EXPECT_WORDS(errorOf<c10::OutOfMemoryError>([] { take(250 * kMiB); }), "100.00 MiB allowed");
}

PARITY_CASE(a_fraction_neither_waits_for_cached_memory_nor_takes_it_away) {
  start();
  Stall stall(c10::cuda::getDefaultCUDAStream());
  uintptr_t cached = addressOf(take(300 * kMiB));
  limitTo(100 * kMiB);
  EXPECT_EQ(addressOf(take(250 * kMiB)), cached);
}

PARITY_CASE(a_fraction_of_zero_allows_nothing) {
  start();
  limitTo(0);
  EXPECT_WORDS(errorOf<c10::OutOfMemoryError>([] { take(1); }), "CUDA out of memory");
}

CASE(the_fraction_and_the_pools_own_limit_do_not_lift_each_other) {
  start();
  auto refusal = [] { return errorOf<c10::OutOfMemoryError>([] { take(200 * kMiB); }); };
  limitTo(128 * kMiB);
  EXPECT(!gpupool_pool_set_limit(defaultPool(), 0));
  EXPECT_WORDS(refusal(), "limit 128");
  EXPECT(!gpupool_pool_set_limit(defaultPool(), 64 * kMiB));
  cache::setMemoryFraction(1, 0);
  EXPECT_WORDS(refusal(), "limit 64");
}

CASE(an_open_mem_pool_does_not_keep_a_dead_ones_memory_from_the_pool) {
  start();
  limitTo(512 * kMiB);
  MemPool().take(400 * kMiB);
  MemPool().use([] { onAnotherThread([] { EXPECT(take(400 * kMiB).get()); }); });
}

CASE(the_pool_and_private_pools_make_room_for_each_other) {
  start();
  limitTo(512 * kMiB);
  take(400 * kMiB);
  {
    MemPool pool;
    DataPtr held = pool.take(400 * kMiB);
    EXPECT_EQ(poolStats().reserved_bytes, 0);
    EXPECT_EQ(cache::getDeviceStats(0).allocated_bytes[0].peak, 400 * kMiB);
    EXPECT_EQ(cache::getDeviceStats(0).num_ooms, 0);
    EXPECT_WORDS(errorOf<c10::OutOfMemoryError>([] { take(400 * kMiB); }),
                 "MemPools hold another 400.00 MiB");
    EXPECT_WORDS(errorOf<c10::OutOfMemoryError>([&] { pool.take(400 * kMiB); }),
                 "400.00 MiB is allocated by PyTorch");
  }
  EXPECT(take(400 * kMiB).get());
  EXPECT(reservedBytes() <= int64_t{512 * kMiB});
}

// cuDNN sizes its workspaces by this.
CASE(cache_info_counts_the_cache_and_no_more_than_the_limit) {
  start();
  DataPtr kept = take(512);
  take(64 * kMiB);
  synchronize();
  takeOn(newStream(), 32 * kMiB);
  limitTo(poolStats().reserved_bytes);
  size_t largest = 0;
  cache::cacheInfo(0, &largest);
  gpupool_stats stats = poolStats();
  EXPECT(stats.cached_bytes > 0);
  EXPECT(stats.cached_bytes <= int64_t(largest) && int64_t(largest) <= stats.reserved_bytes);
}
