// The hooks that came after PyTorch 2.10, apart from those of graphs and the history.
#include "harness.hpp"

#if SINCE_TORCH_2(16)
#include <c10/cuda/PeerToPeerAccess.h>
#endif

#if SINCE_TORCH_2(12)
PARITY_CASE(a_request_over_the_capacity_can_be_rejected) {
  setenv("PYTORCH_CUDA_ALLOC_CONF", "throw_on_cudamalloc_oom:True", true);
  start();
  constexpr size_t kTooMuch = kMiB * kMiB;
  static std::promise<std::vector<size_t>> heard;
  cache::attachOomRejectionObserver(
      [](int64_t, size_t bytes, size_t held, size_t) { heard.set_value({bytes, held}); });
  int failures = 0;
  cache::attachOutOfMemoryObserver([&](auto...) { failures++; });
  DataPtr held = take(192 * kMiB);
  EXPECT_WORDS(errorOf<c10::OutOfMemoryError>([] { take(kTooMuch); }), "CUDA out of memory");
  EXPECT(heard.get_future().get() == std::vector<size_t>{kTooMuch, 192 * kMiB});
  EXPECT_EQ(cache::getDeviceStats(0).num_oom_rejections, 1);
  EXPECT_EQ(cache::getDeviceStats(0).num_ooms, 0);
  cache::resetAccumulatedStats(0);
  EXPECT_EQ(cache::getDeviceStats(0).num_oom_rejections, 0);

  limitTo(256 * kMiB);
  errorOf<c10::OutOfMemoryError>([] { take(100 * kMiB); });
  EXPECT(failures == 1 && cache::getDeviceStats(0).num_ooms == 1);
}
#endif

#if SINCE_TORCH_2(13)
PARITY_CASE(a_private_block_can_be_had_again_by_its_address) {
  start();
  MemPool pool;
  void* ptr = pool.take(kMiB).get();
  DataPtr again = pool.use([&] { return cache::allocateWithAddress(kMiB, ptr); });
  EXPECT(again.get() == ptr && again.get_deleter() == cache::get()->raw_deleter());
  EXPECT_EQ(allocatedBytes(), kMiB);
  again.clear();
  EXPECT_EQ(allocatedBytes(), 0);
}

CASE(asking_for_an_address_in_the_pool_says_why_it_fails) {
  start();
  void* ptr = take(kMiB).get();
  EXPECT_WORDS(errorOf([&] { cache::allocateWithAddress(kMiB, ptr); }), "must lie in a MemPool");
}
#endif

#if SINCE_TORCH_2(16)
PARITY_CASE(a_block_tells_its_stream) {
  start();
  CUDAStream stream = newStream();
  MemPool pool;
  CUDAStreamGuard guard(stream);
  DataPtr plain = take(1), diverted = pool.take(1);
  for (const DataPtr* data : {&plain, &diverted}) {
    auto info = c10::GetAllocator(c10::kCUDA)->allocation_stream_info(data->get()).value();
    EXPECT(CUDAStream(info.stream).stream() == stream.stream() && info.capture_id == 0);
    EXPECT(info.private_pool == (data == &diverted));
  }
  EXPECT(!cache::get()->allocation_stream_info(&pool));
}

PARITY_CASE(a_restored_segment_holds_a_tensor_at_its_old_address) {
  setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", true);
  start();
  c10::cuda::detail::init_p2p_access_cache(c10::cuda::device_count());
  constexpr size_t kAddress = size_t{0x7000} << 32, kPageBytes = 20 * kMiB;
  MemPool pool;
  cache::restoreExpandableSegment(0, nullptr, pool.id, false, kAddress, 10 * kPageBytes, kPageBytes,
                                  cache::Expandable_Segments_Handle_Type::UNSPECIFIED,
                                  {{0, kPageBytes}});
  EXPECT_EQ(reservedBytes(), kPageBytes);
  DataPtr data = pool.use(
      [] { return cache::allocateWithAddress(4 * kMiB, reinterpret_cast<void*>(kAddress)); });
  EXPECT_EQ(addressOf(data), kAddress);
  EXPECT_EQ(allocatedBytes(), 4 * kMiB);
}
#endif
