// RMM's pool and arena, each with all the memory that it needs from the start.
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "cuda.hpp"

namespace {

template <class Resource>
struct Rmm : Peer {
  using Peer::Peer;
  void *alloc(size_t bytes, size_t stream) override { return resource.allocate(cuda::stream_ref{raw[stream]}, bytes, 256); }
  void free(void *ptr, size_t bytes, size_t stream) override { resource.deallocate(cuda::stream_ref{raw[stream]}, ptr, bytes, 256); }
  Resource resource{rmm::mr::cuda_memory_resource{}, 32 * GiB};
};

Subject subjects[] = {{"RMM pool", make<Rmm<rmm::mr::pool_memory_resource>>},
                      {"RMM arena", make<Rmm<rmm::mr::arena_memory_resource>>}};

}  // namespace
