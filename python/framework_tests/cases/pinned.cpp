// Pinned memory: reused after the streams that were recorded for it, and otherwise at once.
#include <c10/core/AllocatorConfig.h>

#include "harness.hpp"

// A small block and a large one take different paths.
constexpr size_t kPinnedSizes[] = {512, 8 * kMiB};

static DataPtr pinFilled(size_t bytes, int value) {
  DataPtr data = pin(bytes);
  memset(data.get(), value, bytes);
  return data;
}

// Drops a block that a stalled stream has yet to copy, overwrites what it is then given, and
// returns what the copy brought.
template <typename Record>
static int lateCopy(size_t bytes, CUDAStream stream, Record records) {
  DataPtr out = takeOn(stream, 512), in = pinFilled(bytes, 7);
  std::vector<DataPtr> next;
  {
    records(in);
    Stall stall(stream);
    copy(out, in, stream);
    in.clear();
    for (int i = 0; i < 6; i++) next.push_back(pinFilled(bytes, 9));
  }
  stream.synchronize();
  return valueOf(out);
}

PARITY_CASE(pinned_memory_waits_for_its_copy) {
  start();
  for (CUDAStream stream : {c10::cuda::getDefaultCUDAStream(), newStream(), newExternalStream()}) {
    for (size_t bytes : kPinnedSizes) {
      EXPECT_EQ(lateCopy(bytes, stream, [&](DataPtr& in) { EXPECT(record(in, stream)); }), 7);
      host().empty_cache();
    }
  }
}

PARITY_CASE(a_pinned_block_is_found_by_its_context_or_its_address) {
  start();
  CUDAStream stream = newStream();
  int other;
  auto as_a_slice = [&](DataPtr& in) {
    EXPECT(host().record_event(static_cast<char*>(in.get()) + 8, in.get_context(), stream));
  };
  auto as_from_numpy = [&](DataPtr& in) { EXPECT(host().record_event(in.get(), &other, stream)); };
  for (size_t bytes : kPinnedSizes) {
    EXPECT_EQ(lateCopy(bytes, stream, as_a_slice), 7);
    EXPECT_EQ(lateCopy(bytes, stream, as_from_numpy), 7);
  }
  EXPECT(!host().record_event(&other, &other, stream));
  EXPECT(!host().record_event(nullptr, nullptr, stream));
  EXPECT(!host().is_simple_data_ptr(pin(1)));
}

PARITY_CASE(pinned_memory_with_no_recorded_use_is_reused_at_once) {
  start();
  Stall stall(newStream());
  for (size_t bytes : kPinnedSizes) {
    DataPtr first = pin(bytes);
    uintptr_t freed = addressOf(first);
    EXPECT(first.device().is_cpu());
    onAnotherThread([&] { first.clear(); });
    DataPtr second = pin(bytes);
    EXPECT_EQ(addressOf(second), freed);
    EXPECT(addressOf(pin(bytes)) != freed);
  }
}

CASE(a_dropped_pinned_block_serves_no_larger_request) {
  start();
  DataPtr small = pin(512), neighbour = pinFilled(512, 7);
  small.clear();
  pinFilled(4096, 9);
  EXPECT_EQ(*static_cast<char*>(neighbour.get()), 7);
}

PARITY_CASE(pinning_nothing_gives_null) {
  start();
  DataPtr none = pin(0);
  EXPECT(!none.get() && none.device().is_cpu() && !record(none, newStream()));
  EXPECT_EQ(host().get_stats().active_requests.allocated, 0);
}

CASE(pinned_memory_is_the_pools_and_not_rounded_to_a_power_of_two) {
  start();
  DataPtr data = pin(65 * kMiB);
  EXPECT_EQ(addressOf(data) % 4096, 0);
  EXPECT_EQ(poolStats().pinned_live_bytes, 65 * kMiB);
  EXPECT_EQ(host().get_stats().allocated_bytes.current, poolStats().pinned_bytes);
  EXPECT(poolStats().pinned_bytes < int64_t{72 * kMiB});
}

PARITY_CASE(host_statistics_are_reset_apart_from_the_devices) {
  if (on_stock && !SINCE_TORCH_2(16)) _Exit(kSkipped);  // some count a freed block as active
  start();
  DataPtr kept = pin(32 * kMiB);
  pin(64 * kMiB);
  take(64 * kMiB);
  cache::resetPeakStats(0);
  host().empty_cache();
  at::HostStats stats = host().get_stats();
  EXPECT_EQ(stats.active_requests.current, 1);
  EXPECT_EQ(stats.active_requests.allocated, 2);
  EXPECT_EQ(stats.allocations.current, 1);
  EXPECT_EQ(stats.active_bytes.current, 32 * kMiB);
  EXPECT_EQ(stats.active_bytes.peak, 96 * kMiB);
  EXPECT_EQ(stats.active_bytes.freed, 64 * kMiB);
  EXPECT(stats.allocated_bytes.current < int64_t{40 * kMiB});
  EXPECT(stats.allocated_bytes.peak >= int64_t{96 * kMiB});
  EXPECT(stats.allocated_bytes.freed >= int64_t{64 * kMiB});

  take(128 * kMiB);
  cache::emptyCache();
  host().reset_peak_stats();
  stats = host().get_stats();
  EXPECT_EQ(stats.active_bytes.peak, 32 * kMiB);
  EXPECT_EQ(stats.allocated_bytes.peak, stats.allocated_bytes.current);
  EXPECT_EQ(stats.active_requests.allocated, 2);
  EXPECT(cache::getDeviceStats(0).reserved_bytes[0].peak >= int64_t{128 * kMiB});

  host().reset_accumulated_stats();
  stats = host().get_stats();
  EXPECT_EQ(stats.active_requests.allocated + stats.allocated_bytes.freed, 0);
  EXPECT_EQ(stats.active_requests.current, 1);
}

PARITY_CASE(emptying_the_host_cache_leaves_the_devices) {
  start();
  CUDAStream stream = newStream();
  take(64 * kMiB);
  for (size_t bytes : kPinnedSizes) record(pin(bytes), stream), pin(bytes);
  synchronize();
  host().empty_cache();
  EXPECT_EQ(host().get_stats().allocated_bytes.current, 0);
  EXPECT(reservedBytes() >= int64_t{64 * kMiB});
}

CASE(running_out_of_pinned_memory_is_the_native_kind_of_error) {
  start();
  for (size_t bytes : {size_t{1} << 45, size_t{1} << 50, SIZE_MAX}) {
    EXPECT_WORDS(errorOf<c10::AcceleratorError>([&] { pin(bytes); }),
                 "CUDA error: out of memory. Tried to pin");
  }
  EXPECT(pin(kMiB).get());
  EXPECT_EQ(host().get_stats().active_requests.allocated, 1);
}

CASE(pinned_memory_is_dropped_in_a_child_and_in_a_host_function) {
  start();
  CUDAStream stream = newStream();
  DataPtr data = pin(8 * kMiB);
  record(data, stream);
  EXPECT(succeedsInAChild([&] {
    data.clear();
    host().empty_cache();
    EXPECT_EQ(host().get_stats().active_requests.current, 1);
  }));
  auto drops = [](void* data) { static_cast<DataPtr*>(data)->clear(); };
  C10_CUDA_CHECK(cudaLaunchHostFunc(stream, drops, &data));
  synchronize();
  EXPECT_EQ(poolStats().pinned_live_bytes, 0);
}

CASE(what_is_pinned_before_cuda_starts_stays_native) {
  EXPECT(!install());
  std::vector<DataPtr> early;
  early.push_back(pin(kMiB));
  start();
  EXPECT(record(early[0], newStream()));
  EXPECT_EQ(poolStats().pinned_bytes, 0);
}

CASE(pinned_memory_comes_from_a_started_device_and_serves_the_others) {
  start();
  if (c10::cuda::device_count() < 2) _Exit(kSkipped);
  without_context = 0;
  DataPtr data = pin(kMiB);
  without_context = -1;
  EXPECT_EQ(poolStats().pinned_bytes, 0);
  EXPECT(host().get_stats().allocated_bytes.current >= int64_t{kMiB});

  CUDAStream stream = newStream(0);
  EXPECT_EQ(lateCopy(8 * kMiB, stream, [&](DataPtr& in) { EXPECT(record(in, stream)); }), 7);
}

CASE(threads_that_pin_together_never_share_a_block) {
  start();
  std::vector<std::thread> threads;
  for (int id = 1; id <= 4; id++) {
    threads.emplace_back([id, stream = newStream()] {
      for (int turn = 0; turn < 2000; turn++) {
        DataPtr data = pinFilled(512 << turn % 3, id);
        if (turn % 5 == 0) record(data, stream);
        std::this_thread::yield();
        EXPECT_EQ(*static_cast<char*>(data.get()), id);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  host().empty_cache();
  EXPECT_EQ(poolStats().pinned_bytes, 0);
}

CASE(settings_that_tune_the_native_host_cache_change_nothing) {
  setenv("PYTORCH_ALLOC_CONF",
         "pinned_use_cuda_host_register:True,pinned_num_register_threads:4,"
         "pinned_use_background_threads:True,pinned_reserve_segment_size_mb:64",
         true);
  start();
  DataPtr data = pin(3 * kMiB);
  EXPECT_EQ(poolStats().pinned_live_bytes, 3 * kMiB);
}

#if SINCE_TORCH_2(13)
PARITY_CASE(what_is_too_large_to_cache_is_unpinned_at_its_free) {
  setenv("PYTORCH_ALLOC_CONF", "pinned_max_cached_size_mb:8", true);
  start();
  pin(9 * kMiB);
  EXPECT_EQ(host().get_stats().allocated_bytes.current, 0);
  pin(8 * kMiB);
  EXPECT(host().get_stats().allocated_bytes.current >= int64_t{8 * kMiB});
}
#endif

#if SINCE_TORCH_2(14)
PARITY_CASE(host_snapshots_have_older_blocks_and_a_trace_of_newer_ones) {
  start();
  DataPtr older = pin(kMiB);
  host().record_history(true, nullptr, 100, cache::RecordContext::NEVER, false);
  EXPECT(host().is_history_enabled());
  DataPtr newer = pin(kMiB);
  EXPECT_EQ(host().get_traces().back().addr_, addressOf(newer));
  std::map<uintptr_t, size_t> live;
  for (const auto& segment : host().get_segments()) {
    if (segment.allocated) live[segment.address] = segment.size;
  }
  EXPECT(live == decltype(live){{addressOf(older), kMiB}, {addressOf(newer), kMiB}});
}
#endif

#if SINCE_TORCH_2(16)
CASE(a_host_mem_pool_takes_only_its_threads_allocations) {
  start();
  MempoolId_t id = newPoolId();
  host().create_pool(id);
  host().begin_allocate_current_thread_to_pool(id);
  DataPtr inside = pin(kMiB), beside;
  onAnotherThread([&] { beside = pin(2 * kMiB); });
  EXPECT(host().is_host_mem_pool(id) && host().retain_pool(id));
  EXPECT_EQ(host().get_pool_use_count(id), 3);
  host().end_allocate_current_thread_to_pool(id);
  DataPtr after = pin(4 * kMiB);
  EXPECT_EQ(poolStats().pinned_live_bytes, 6 * kMiB);
  EXPECT(host().get_segments().front().owner_private_pool_id == id);
}
#endif
