// The rule for reuse: at once on the block's own stream, and elsewhere only after all that was
// queued.
#include "harness.hpp"

constexpr size_t kBlockBytes = 16 * kMiB;

// Takes more than is cached, and writes to all of it.
static std::vector<DataPtr> scribbleOn(CUDAStream stream) {
  std::vector<DataPtr> taken;
  for (int i = 0; i < 6; i++) fill(taken.emplace_back(takeOn(stream, kBlockBytes)), 9, stream);
  return taken;
}

static bool covers(const std::vector<DataPtr>& taken, uintptr_t freed) {
  return std::any_of(taken.begin(), taken.end(), [&](const DataPtr& each) {
    return overlap(addressOf(each), freed, kBlockBytes);
  });
}

static uintptr_t drop(DataPtr& data) {
  uintptr_t freed = addressOf(data);
  data.clear();
  return freed;
}

PARITY_CASE(a_stalled_stream_reuses_its_memory_and_no_other_does) {
  start();
  for (CUDAStream own : {c10::cuda::getDefaultCUDAStream(), newStream(), newExternalStream()}) {
    CUDAStream other = newStream();
    {
      Stall stall(own);
      uintptr_t freed = addressOf(takeOn(own, kBlockBytes));
      for (int i = 0; i < 50; i++) EXPECT_EQ(addressOf(takeOn(own, kBlockBytes)), freed);
      EXPECT(!covers(scribbleOn(other), freed));
    }
    synchronize();
    cache::emptyCache();
  }
}

CASE(idle_memory_passes_to_other_streams) {
  start();
  EXPECT(memoryPassesBetweenStreams());
}

PARITY_CASE(a_stream_may_wait_for_a_use_after_the_block_is_dropped) {
  start();
  CUDAStream maker = newStream(), user = newStream(), third = newStream();
  DataPtr x = takeOn(maker, kBlockBytes), out = take(512);
  fill(x, 1, maker);
  synchronize();
  {
    Stall stall(user);
    copy(out, x, user);
    uintptr_t freed = drop(x);
    EXPECT(!covers(scribbleOn(third), freed));
    third.synchronize();
    follow(maker, user);
    EXPECT(covers(scribbleOn(maker), freed));
  }
  EXPECT_EQ(valueOf(out), 1);
}

PARITY_CASE(the_stream_that_is_current_at_a_free_is_not_taken_for_a_user) {
  start();
  CUDAStream maker = newStream(), bystander = newStream();
  DataPtr x = takeOn(maker, kBlockBytes);
  Stall stall(bystander);
  CUDAStreamGuard guard(bystander);
  uintptr_t freed = drop(x);
  EXPECT_EQ(addressOf(takeOn(maker, kBlockBytes)), freed);
}

PARITY_CASE(record_stream_keeps_a_block_from_its_own_stream) {
  start();
  for (CUDAStream user : {newStream(), newExternalStream()}) {
    CUDAStream maker = newStream();
    DataPtr x = takeOn(maker, kBlockBytes), out = take(512);
    fill(x, 1, maker);
    synchronize();
    {
      Stall stall(user);
      cache::recordStream(x, user);
      copy(out, x, user);
      uintptr_t freed = drop(x);
      EXPECT(!covers(scribbleOn(maker), freed));
      maker.synchronize();
    }
    EXPECT_EQ(valueOf(out), 1);
  }
  cache::emptyCache();
  EXPECT_EQ(reservedBytes(), 0);
}

PARITY_CASE(record_stream_on_another_device_delays_reuse_and_not_the_owner) {
  start();
  if (c10::cuda::device_count() < 2) exit(kSkipped);
  CUDAStream maker = newStream(0), user = newStream(1);
  DataPtr x = takeOn(maker, kBlockBytes);
  std::optional<Stall> stall;
  {
    CUDAStreamGuard guard(user);
    stall.emplace(user);
  }
  cache::recordStream(x, user);
  uintptr_t freed = drop(x);
  EXPECT(!covers(scribbleOn(maker), freed));
  maker.synchronize();
  stall.reset();
  user.synchronize();
  cache::emptyCache();
  EXPECT_EQ(reservedBytes(), 0);
}

PARITY_CASE(record_stream_takes_private_and_foreign_memory) {
  start();
  CUDAStream user = newStream();
  int foreign;
  cache::recordStream(DataPtr(&foreign, c10::Device(c10::kCUDA, 0)), user);
  cache::recordStream(take(0), user);
  MemPool pool;
  DataPtr x = pool.take(kBlockBytes);
  {
    Stall stall(user);
    cache::recordStream(x, user);
    uintptr_t freed = drop(x);
    EXPECT(!overlap(addressOf(pool.take(kBlockBytes)), freed, kBlockBytes));
  }
  synchronize();
}

CASE(each_threads_own_stream_is_a_stream_apart) {
  start();
  CUDAStream per_thread = c10::cuda::getStreamFromExternal(cudaStreamPerThread, 0);
  Stall stall(per_thread);
  uintptr_t freed = addressOf(takeOn(per_thread, kBlockBytes));
  std::thread([&] {
    C10_CUDA_CHECK(cudaSetDevice(0));
    EXPECT(!covers(scribbleOn(per_thread), freed));
    per_thread.synchronize();
  }).join();
  EXPECT_EQ(addressOf(takeOn(per_thread, kBlockBytes)), freed);
}

CASE(a_new_stream_with_an_old_handle_gets_nothing_that_is_in_use) {
  start();
  CUDAStream old = newExternalStream();
  cudaStream_t handle = old.stream();
  {
    Stall stall(old);
    DataPtr before = takeOn(old, kBlockBytes), between = takeOn(old, kBlockBytes),
            after = takeOn(old, kBlockBytes), used = take(kBlockBytes);
    cache::recordStream(used, old);
    std::vector<uintptr_t> freed{drop(before)};
    C10_CUDA_CHECK(cudaStreamDestroy(handle));
    freed.insert(freed.end(), {drop(between), drop(used)});
    auto on_default = scribbleOn(c10::cuda::getDefaultCUDAStream());

    CUDAStream heir = newExternalStream();
    if (heir.stream() != handle) _Exit(kSkipped);
    CUDAStreamGuard guard(heir);
    freed.push_back(drop(after));
    auto on_heir = scribbleOn(heir);
    for (uintptr_t each : freed) EXPECT(!covers(on_heir, each) && !covers(on_default, each));
  }
  synchronize();
  cache::emptyCache();
  EXPECT_EQ(reservedBytes(), 0);
}

CASE(a_tensor_may_die_in_a_host_function) {
  start();
  CUDAStream stream = newStream();
  std::vector<DataPtr> doomed = scribbleOn(stream);
  cache::recordStream(doomed[0], newStream());
  auto clear = [](void* all) { static_cast<std::vector<DataPtr>*>(all)->clear(); };
  C10_CUDA_CHECK(cudaLaunchHostFunc(stream, clear, &doomed));
  stream.synchronize();
  EXPECT_EQ(allocatedBytes(), 0);
  EXPECT_EQ(poolStats().live_bytes, 0);
  cache::emptyCache();
  EXPECT_EQ(reservedBytes(), 0);
}
