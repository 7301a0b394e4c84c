// cuMemAllocAsync, and gpupool on streams that it does not own.
#include "cuda.hpp"

namespace {

struct MemAllocAsync : Peer {
  using Peer::Peer;
  ~MemAllocAsync() override {
    cuCtxSynchronize();
    cuMemPoolTrimTo(pool, 0);
  }
  void *alloc(size_t bytes, size_t stream) override {
    CUdeviceptr ptr;
    ok(cuMemAllocAsync(&ptr, bytes, raw[stream]));
    return reinterpret_cast<void *>(ptr);
  }
  void free(void *ptr, size_t, size_t stream) override {
    ok(cuMemFreeAsync(reinterpret_cast<CUdeviceptr>(ptr), raw[stream]));
  }
  CUmemoryPool pool = keep_driver_pool();
};

template <bool lasting>
struct Foreign : Streams, PoolAllocator {
  explicit Foreign(size_t count) : Streams(count), PoolAllocator(0) {
    for (CUstream stream : raw) {
      ok(gpupool_pool_wrap_stream(pool, reinterpret_cast<uintptr_t>(stream), lasting, &streams.emplace_back()));
    }
  }
};

Subject subjects[] = {{"gpupool, lasting foreign stream", make<Foreign<true>>},
                      {"gpupool, other foreign stream", make<Foreign<false>>},
                      {"cuMemAllocAsync", make<MemAllocAsync>}};

}  // namespace
