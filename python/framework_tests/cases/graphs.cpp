#include "harness.hpp"

// Makes the calls that torch.cuda.CUDAGraph makes, in its order.
class Graph {
 public:
  explicit Graph(CUDAStream stream, MempoolId_t pool = newPoolId()) : pool(pool), stream_(stream) {
    CUDAStreamGuard guard(stream);
    divert();
#if SINCE_TORCH_2(11)
    host().begin_allocate_to_pool(pool, [filter = filter()](c10::Stream stream) {
      return filter(CUDAStream(stream));
    });
#endif
    C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    cudaStreamCaptureStatus status;
    C10_CUDA_CHECK(cudaStreamGetCaptureInfo(stream, &status, capture_id_.get()));
#if SINCE_TORCH_2(13)
    cache::markCaptureBegin(0);
#endif
  }

  void divert() { cache::beginAllocateToPool(0, pool, filter()); }

  void invalidate() {
    EXPECT(cudaStreamSynchronize(stream_) != cudaSuccess);
    cudaGetLastError();
  }

  // Reports whether the capture has survived.
  bool end() {
    CUDAStreamGuard guard(stream_);
    bool survived = cudaStreamEndCapture(stream_, &graph_) == cudaSuccess;
    cudaGetLastError();
#if SINCE_TORCH_2(13)
    cache::markCaptureEnd(0);
#endif
    if (survived || SINCE_TORCH_2(13)) cache::endAllocateToPool(0, pool);
#if SINCE_TORCH_2(11)
    if (survived || SINCE_TORCH_2(13)) host().end_allocate_to_pool(pool);
#endif
    if (survived) C10_CUDA_CHECK(cudaGraphInstantiateWithFlags(&exec_, graph_, 0));
    return survived;
  }

  void replay() { C10_CUDA_CHECK(cudaGraphLaunch(exec_, stream_)); }

  void destroy() {
    C10_CUDA_CHECK(cudaGraphExecDestroy(exec_));
    C10_CUDA_CHECK(cudaGraphDestroy(graph_));
    cache::releasePool(0, pool);
#if SINCE_TORCH_2(11)
    host().release_pool(pool);
#endif
  }

  const MempoolId_t pool;

 private:
  std::function<bool(cudaStream_t)> filter() const {
    return [wanted = capture_id_](cudaStream_t stream) {
      cudaStreamCaptureStatus status;
      unsigned long long id = 0;
      C10_CUDA_CHECK(cudaStreamGetCaptureInfo(stream, &status, &id));
      return status == cudaStreamCaptureStatusActive && id == *wanted;
    };
  }

  const CUDAStream stream_;
  const std::shared_ptr<unsigned long long> capture_id_ = std::make_shared<unsigned long long>();
  cudaGraph_t graph_;
  cudaGraphExec_t exec_;
};

// Frees memory on one stream and asks for it on another, which tempts the pool to record an event.
static void churnOnAnotherThread(CUDAStream first, CUDAStream second) {
  onAnotherThread([&] {
    cudaStreamCaptureMode relaxed = cudaStreamCaptureModeRelaxed;  // stock needs it for cudaMalloc
    C10_CUDA_CHECK(cudaThreadExchangeStreamCaptureMode(&relaxed));
    takeOn(first, 32 * kMiB);
    takeOn(second, 64 * kMiB);
  });
}

PARITY_CASE(a_graph_keeps_its_memory_and_shares_its_pool) {
  start();
  CUDAStream stream = newStream();
  DataPtr in = take(512), out = take(512);
  Graph first(stream);
  DataPtr scratch = takeOn(stream, 8 * kMiB);
  copy(scratch, in, stream);
  copy(out, scratch, stream);
  uintptr_t captured = addressOf(scratch);
  EXPECT(scratch.get_deleter() == cache::get()->raw_deleter());
  EXPECT_EQ(allocatedBytes(), 8 * kMiB + 1024);
  scratch.clear();
  EXPECT(first.end());

  Graph second(stream, first.pool);
  EXPECT_EQ(addressOf(takeOn(stream, 8 * kMiB)), captured);
  EXPECT(second.end());

  DataPtr bystander = takeOn(stream, 8 * kMiB);
  fill(bystander, 2, stream);
  fill(in, 7, stream);
  first.replay();
  EXPECT_EQ(valueOf(out), 7);
  EXPECT_EQ(valueOf(bystander), 2);

  for (DataPtr* each : {&in, &out, &bystander}) each->clear();
  first.destroy();
  second.destroy();
  synchronize();
  cache::emptyCache();
  EXPECT_EQ(reservedBytes(), 0);
}

// The pool has never been told of the capturing stream, so only the announcement can save it.
PARITY_CASE(a_capture_survives_another_threads_allocations) {
  start();
  CUDAStream first = newStream(), second = newStream();
  for (CUDAStream stream : {newStream(), newExternalStream()}) {
    Graph graph(stream);
    churnOnAnotherThread(first, second);
    EXPECT(graph.end());
    cache::emptyCache();
  }
  if (!on_stock) EXPECT(memoryPassesBetweenStreams());
}

PARITY_CASE(a_capture_survives_eager_work_on_its_own_thread) {
  start();
  CUDAStream first = newStream(), second = newStream();
  for (CUDAStream stream : {newStream(), newExternalStream()}) {
    Graph graph(stream);
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    C10_CUDA_CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
    takeOn(first, 32 * kMiB);
    takeOn(second, 64 * kMiB);
    C10_CUDA_CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
    EXPECT(graph.end());
    cache::emptyCache();
  }
}

CASE(a_capture_survives_the_change_of_filter_at_a_conditional_node) {
  start();
  CUDAStream stream = newStream(), first = newStream(), second = newStream();
  Graph graph(stream);
  {
    CUDAStreamGuard guard(stream);
    cache::endAllocateToPool(0, graph.pool);
    churnOnAnotherThread(first, second);
    graph.divert();
  }
  churnOnAnotherThread(second, newStream());
  EXPECT(graph.end());
  EXPECT(memoryPassesBetweenStreams());
}

CASE(a_capture_survives_the_death_of_a_graph_that_shares_its_pool) {
  start();
  CUDAStream stream = newStream(), first = newStream(), second = newStream();
  Graph older(stream);
  EXPECT(older.end());
  Graph graph(stream, older.pool);
  cache::releasePool(0, older.pool);
  churnOnAnotherThread(first, second);
  EXPECT(graph.end());
}

CASE(a_graph_keeps_an_older_tensor_that_is_dropped_in_its_capture) {
  start();
  CUDAStream stream = newStream();
  DataPtr older = takeOn(stream, 8 * kMiB);
  uintptr_t captured = addressOf(older);
  Graph graph(stream);
  DataPtr out = takeOn(stream, 512);
  copy(out, older, stream);
  older.clear();
  EXPECT(graph.end());
  C10_CUDA_CHECK(cudaDeviceSynchronize());
  EXPECT(!overlap(addressOf(takeOn(newStream(), 8 * kMiB)), captured, 8 * kMiB));
}

CASE(a_failed_capture_loses_no_block_and_does_not_strand_memory) {
  start();
  for (CUDAStream stream : {newStream(), newExternalStream()}) {
    CUDAStreamGuard guard(stream);
    DataPtr older = take(kMiB);
    Graph graph(stream);
    graph.invalidate();
    older.clear();
    take(kMiB);
    EXPECT(!graph.end());
    take(1);
    EXPECT_EQ(poolStats().live_bytes, 0);
    EXPECT(memoryPassesBetweenStreams());
    cache::emptyCache();
    EXPECT_EQ(poolStats().reserved_bytes, 0);
  }
}

CASE(a_failed_capture_that_allocated_strands_no_other_threads_memory) {
  start();
  for (CUDAStream stream : {newStream(), newExternalStream()}) {
    Graph graph(stream);
    onAnotherThread([&] {
      cudaStreamCaptureMode relaxed = cudaStreamCaptureModeRelaxed;
      C10_CUDA_CHECK(cudaThreadExchangeStreamCaptureMode(&relaxed));
      takeOn(stream, kMiB);
    });
    churnOnAnotherThread(newStream(), newStream());
    graph.invalidate();
    EXPECT(!graph.end());
    onAnotherThread([] { EXPECT(memoryPassesBetweenStreams()); });
    cache::emptyCache();
  }
}

CASE(a_capture_survives_once_its_announcement_is_withdrawn) {
  start();
  CUDAStream first = newStream(), second = newStream();
  for (CUDAStream stream : {newStream(), newExternalStream()}) {
    Graph graph(stream);
    takeOn(stream, kMiB);
    churnOnAnotherThread(first, second);
    EXPECT(graph.end());
    cache::emptyCache();
  }
}

CASE(a_thread_that_exits_ends_the_capture_that_it_failed_to_begin) {
  start();
  onAnotherThread([] {
    CUDAStreamGuard guard(newStream());
    cache::beginAllocateToPool(0, newPoolId(), [](cudaStream_t) { return false; });
  });
  EXPECT(memoryPassesBetweenStreams());
}

CASE(a_tensor_that_is_dropped_after_a_capture_is_not_kept_for_it) {
  start();
  CUDAStream stream = newStream();
  DataPtr older = takeOn(stream, 8 * kMiB);
  uintptr_t freed = addressOf(older);
  Graph graph(stream);
  DataPtr out = takeOn(stream, 512);
  EXPECT(graph.end());
  older.clear();
  EXPECT_EQ(addressOf(takeOn(stream, 8 * kMiB)), freed);
}

CASE(running_out_in_a_capture_frees_a_dead_mem_pool_only_once_that_is_over) {
  start();
  limitTo(512 * kMiB);
  MemPool().take(400 * kMiB);
  CUDAStream stream = newStream(), other = newStream();
  auto request = [&] { return errorOf<c10::OutOfMemoryError>([&] { takeOn(other, 400 * kMiB); }); };
  Graph graph(stream);
  EXPECT_WORDS(request(), "MemPools hold another");
  EXPECT(graph.end());
  Graph failed(stream);
  failed.invalidate();
  EXPECT(!failed.end());
  EXPECT_WORDS(request(), "no error");
}

CASE(emptying_the_cache_ends_a_failed_capture) {
  start();
  CUDAStream stream = newStream(), other = newStream();
  DataPtr older = takeOn(other, 64 * kMiB);
  Graph graph(stream);
  older.clear();
  graph.invalidate();
  EXPECT(!graph.end());
  cache::emptyCache();
  EXPECT_EQ(poolStats().reserved_bytes, 0);
}

CASE(releasing_its_pool_ends_a_failed_capture_on_a_stream_that_is_gone) {
  start();
  CUDAStream stream = newExternalStream();
  Graph graph(stream);
  graph.invalidate();
  EXPECT(!graph.end());
  C10_CUDA_CHECK(cudaStreamDestroy(stream));
  take(1);
  cache::releasePool(0, graph.pool);
  EXPECT(memoryPassesBetweenStreams());
}

CASE(an_open_mem_pool_is_not_a_capture) {
  start();
  MemPool pool;
  pool.use([] {
    onAnotherThread([] { EXPECT(memoryPassesBetweenStreams()); });
    DataPtr diverted = take(kMiB);
    EXPECT_EQ(poolStats().live_bytes, 0);
    EXPECT_EQ(allocatedBytes(), kMiB);
  });
}

PARITY_CASE(a_checkpoint_brings_back_a_private_pools_blocks) {
  start();
  MemPool pool;
  DataPtr block = pool.take(kMiB);
  void* ptr = block.get();
  auto checkpoint = cache::getCheckpointState(0, pool.id);
  block.clear();
  EXPECT(cache::checkPoolLiveAllocations(0, pool.id, {}));
  auto restored = cache::setCheckpointPoolState(0, checkpoint).dataptrs_allocd;
  EXPECT(restored.size() == 1 && restored[0].get() == ptr);
  EXPECT(restored[0].get_deleter() == cache::get()->raw_deleter());
  EXPECT_EQ(allocatedBytes(), kMiB);
  restored.clear();
  EXPECT_EQ(allocatedBytes(), 0);
}

#if SINCE_TORCH_2(16)
PARITY_CASE(a_capture_context_is_known) {
  start();
  CUDAStream stream = newStream();
  CUDAStreamGuard guard(stream);
  EXPECT(!cache::isCaptureContext(0));
  Graph graph(stream);
  EXPECT(cache::isCaptureContext(0));
  EXPECT(graph.end());
  EXPECT(!cache::isCaptureContext(0));
}
#endif

CASE(a_graph_keeps_older_pinned_memory_that_it_copies) {
  start();
  CUDAStream stream = newStream();
  DataPtr in = pin(8 * kMiB), out = take(512);
  memset(in.get(), 7, 512);
  Graph graph(stream);
  copy(out, in, stream);
  EXPECT(record(in, stream));
  in.clear();
  onAnotherThread([] { pin(64 * kMiB); });  // a DataLoader's, whose stream is not capturing
  EXPECT(poolStats().peak_pinned_bytes >= int64_t{64 * kMiB});
  EXPECT(graph.end());

  host().empty_cache();
  DataPtr next = pin(8 * kMiB);
  memset(next.get(), 9, 8 * kMiB);
  graph.replay();
  EXPECT_EQ(valueOf(out), 7);
}

#if SINCE_TORCH_2(11)
PARITY_CASE(a_graph_keeps_the_pinned_memory_that_it_allocates) {
  start();
  CUDAStream stream = newStream();
  CUDAStreamGuard guard(stream);
  DataPtr out = take(1024);
  Graph graph(stream);
  for (bool recorded : {true, false}) {  // a kernel's own use of pinned memory is not
    DataPtr in = pin(recorded ? 512 : kMiB);
    memset(in.get(), 7, 512);
    copy(out, in, stream);
    if (recorded) EXPECT(record(in, stream));
  }
  EXPECT(graph.end());
  EXPECT_EQ(host().get_stats().allocated_bytes.current, kMiB + 512);

  host().empty_cache();
  DataPtr next = pin(kMiB);
  memset(next.get(), 9, kMiB);
  graph.replay();
  EXPECT_EQ(valueOf(out), 7);
  EXPECT(on_stock || poolStats().pinned_live_bytes >= int64_t{kMiB});

  next.clear();
  graph.destroy();
  host().empty_cache();
  EXPECT(host().get_stats().allocated_bytes.current <= 512);
}
#endif
