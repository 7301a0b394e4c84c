#include <c10/util/ThreadLocalDebugInfo.h>
#include <sys/wait.h>
#include <unistd.h>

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
  pid_t child = fork();
  if (child == 0) {
    alarm(10);
    inherited.clear();
    _Exit(0);
  }
  int status;
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
  EXPECT_EQ(poolStats().live_bytes, kMiB);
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
