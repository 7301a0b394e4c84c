// CUB's caching allocator, with a bin for every power of two and no cap on its cache.
#include <cub/util_allocator.cuh>

#include "cuda.hpp"

namespace {

struct Cub : Peer {
  using Peer::Peer;
  void *alloc(size_t bytes, size_t stream) override {
    void *ptr;
    if (cudaError_t error = cache.DeviceAllocate(&ptr, bytes, raw[stream])) throw std::runtime_error(cudaGetErrorName(error));
    return ptr;
  }
  void free(void *ptr, size_t, size_t) override { cache.DeviceFree(ptr); }
  cub::CachingDeviceAllocator cache{2, 8, cub::CachingDeviceAllocator::INVALID_BIN};
};

Subject subject("CUB", make<Cub>);

}  // namespace
