// Usage: rmm_log FILE
// Writes a log with RMM's own adaptor, and prints what a reader should find in it. The memory
// comes from malloc, so it needs no GPU.
#include <rmm/error.hpp>
#include <rmm/mr/logging_resource_adaptor.hpp>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

namespace {

constexpr size_t alignment = 256, too_many_bytes = size_t{1} << 50;

struct Malloc {
  void *allocate_sync(size_t bytes, size_t = alignment) {
    if (bytes == too_many_bytes) throw rmm::out_of_memory{"too many bytes"};
    return bytes == 0 ? nullptr : std::malloc(bytes);
  }
  void deallocate_sync(void *ptr, size_t, size_t = alignment) noexcept { std::free(ptr); }
  void *allocate(cuda::stream_ref, size_t bytes, size_t = alignment) { return allocate_sync(bytes); }
  void deallocate(cuda::stream_ref, void *ptr, size_t, size_t = alignment) noexcept { std::free(ptr); }
  bool operator==(const Malloc &) const = default;
  [[maybe_unused]] friend void get_property(const Malloc &, cuda::mr::device_accessible) noexcept {}
};

struct Block {
  void *ptr;
  size_t bytes;
};

}  // namespace

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  rmm::mr::logging_resource_adaptor log{Malloc{}, std::string{argv[1]}};
  const cuda::stream_ref streams[] = {cudaStream_t{}, reinterpret_cast<cudaStream_t>(uintptr_t{0x55d0c0de})};

  log.deallocate(streams[0], log.allocate(streams[0], 0, alignment), 0, alignment);
  try {
    (void)log.allocate(streams[0], too_many_bytes, alignment);
  } catch (const rmm::out_of_memory &) {
  }

  constexpr int events = 120;
  std::mt19937 random{1};
  std::vector<Block> live;
  size_t live_bytes = 0, peak = 0;
  for (int i = 0; i < events; i++) {
    const auto stream = streams[i / 10 % 2];
    if (live.empty() || random() % 5 < 3) {
      const size_t bytes = 1 + random() % (32 << 20);
      live.push_back({log.allocate(stream, bytes, alignment), bytes});
      peak = std::max(peak, live_bytes += bytes);
    } else {
      const auto block = live.begin() + random() % live.size();
      log.deallocate(stream, block->ptr, block->bytes, alignment);
      live_bytes -= block->bytes;
      live.erase(block);
    }
  }
  log.flush();
  std::printf("{\"events\": %d, \"streams\": 2, \"peak_live_bytes\": %zu}\n", events, peak);
}
