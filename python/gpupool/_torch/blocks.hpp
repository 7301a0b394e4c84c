// PyTorch's live blocks in the pools. An address that is not among them is the native allocator's.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/flat_hash_map.h>

#include <mutex>
#include <optional>

#include "spinlock.hpp"

namespace gpupool {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;

// A stack trace. Making or destroying one may take Python's GIL, so neither happens under a lock.
using Context = std::shared_ptr<c10::GatheredContext>;

struct Block {
  size_t bytes;  // as requested
  cudaStream_t stream;
  DeviceIndex device;
  Context context;
};

// Guards the table of blocks and every ledger, so that an allocation or a free locks once.
inline SpinLock books;

// It is never destroyed, because tensors are freed until the very end of the process.
inline auto& blocks = *new ska::flat_hash_map<const void*, Block>;

inline std::optional<Block> findBlock(const void* ptr) {
  std::lock_guard lock(books);
  auto found = blocks.find(ptr);
  return found == blocks.end() ? std::nullopt : std::optional(found->second);
}

inline uintptr_t address(const void* ptr) { return reinterpret_cast<uintptr_t>(ptr); }

inline size_t rounded(size_t bytes) {
  using c10::CachingAllocator::kMinBlockSize;
  return (bytes + kMinBlockSize - 1) / kMinBlockSize * kMinBlockSize;
}

inline bool isLarge(size_t bytes) { return bytes > c10::CachingAllocator::kSmallSize; }

// A stream as the pool is told of it. PyTorch never destroys one that it made.
struct Stream {
  cudaStream_t raw;
  bool lasting;

  static Stream of(CUDAStream stream) {
    if (stream.id() == 0) return {nullptr, true};
    cudaStream_t raw = stream.stream();
    return {raw, stream.id() != reinterpret_cast<c10::StreamId>(raw)};  // an external one's id
  }
};

}  // namespace gpupool
