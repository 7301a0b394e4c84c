// PyTorch's caching allocator, called from C++.
#include <c10/cuda/CUDACachingAllocator.h>

#include "cuda.hpp"

namespace {

namespace torch = c10::cuda::CUDACachingAllocator;

template <bool expandable>
struct Torch : Peer {
  explicit Torch(size_t count) : Peer(count) {
    torch::init(1);
    c10::CachingAllocator::setAllocatorSettings(expandable ? "expandable_segments:True" : "expandable_segments:False");
  }
  ~Torch() override { torch::emptyCache(); }
  void *alloc(size_t bytes, size_t stream) override { return torch::raw_alloc_with_stream(bytes, raw[stream]); }
  void free(void *ptr, size_t, size_t) override { torch::raw_delete(ptr); }
};

Subject subjects[] = {{"PyTorch", make<Torch<false>>}, {"PyTorch, expandable segments", make<Torch<true>>}};

}  // namespace
