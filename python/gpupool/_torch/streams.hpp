// PyTorch's streams, as one pool knows them.
//
// PyTorch never destroys a stream that it made, so those are lasting. An external stream need only
// live while PyTorch is using it: a tensor may outlive it, and a new stream may get its handle.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include <mutex>
#include <unordered_map>

#include "library.hpp"

namespace gpupool {

struct Stream {
  cudaStream_t raw = nullptr;
  gpupool_stream handle = nullptr;
  c10::DeviceIndex device = 0;
  bool lasting = false;
};

class Streams {
 public:
  Streams(gpupool_pool pool, c10::DeviceIndex device)
      : legacy_{nullptr, wrapRaw(pool, nullptr, true), device, true}, pool_(pool) {}

  // The stream must exist now.
  Stream wrap(c10::cuda::CUDAStream stream) { return stream.id() ? wrapOther(stream) : legacy_; }

  // The stream to name when freeing what was allocated on origin, or none if it may be gone.
  gpupool_stream forFree(const Stream& origin) {
    return origin.lasting || isCurrent(origin) ? origin.handle : nullptr;
  }

 private:
  struct Entry {
    Stream stream;
    unsigned long long driver_id = 0;
  };

  static gpupool_stream wrapRaw(gpupool_pool pool, cudaStream_t raw, bool lasting) {
    gpupool_stream handle;
    check(library().pool_wrap_stream(pool, reinterpret_cast<uintptr_t>(raw), lasting, &handle));
    return handle;
  }

  [[gnu::noinline]] Stream wrapOther(c10::cuda::CUDAStream stream) {
    thread_local struct {
      const Streams* table;
      c10::StreamId id;
      Stream stream;
    } last;
    if (last.table == this && last.id == stream.id()) return last.stream;

    cudaStream_t raw = stream.stream();
    // A thread's own stream and the legacy one each follow the other's earlier work.
    if (raw == cudaStreamPerThread) return legacy_;
    // An external stream's id is its handle.
    bool external = raw && stream.id() == reinterpret_cast<c10::StreamId>(raw);
    Stream found = lookUp(raw, !external);
    if (found.lasting) last = {this, stream.id(), found};
    return found;
  }

  [[gnu::noinline]] bool isCurrent(const Stream& stream) {
    auto current = c10::cuda::getCurrentCUDAStream(stream.device);
    return current.stream() == stream.raw && wrap(current).handle == stream.handle;
  }

  // Zero in a capture, which asking would break.
  static unsigned long long driverId(cudaStream_t raw) {
    cudaStreamCaptureStatus capture{};
    C10_CUDA_CHECK(cudaStreamIsCapturing(raw, &capture));
    unsigned long long id = 0;
    if (capture == cudaStreamCaptureStatusNone) C10_CUDA_CHECK(cudaStreamGetId(raw, &id));
    return id;
  }

  Stream lookUp(cudaStream_t raw, bool lasting) {
    std::lock_guard lock(mutex_);
    Entry& entry = entries_[raw];
    if (entry.stream.lasting) return entry.stream;

    if (auto id = lasting ? 0 : driverId(raw)) {
      if (entry.driver_id && entry.driver_id != id) {
        library().discard(std::exchange(entry.stream.handle, nullptr));
      }
      entry.driver_id = id;
    }
    if (lasting || !entry.stream.handle) {
      entry.stream = {raw, wrapRaw(pool_, raw, lasting), legacy_.device, lasting};
    }
    return entry.stream;
  }

  const Stream legacy_;
  const gpupool_pool pool_;
  std::mutex mutex_;
  std::unordered_map<cudaStream_t, Entry> entries_;
};

}  // namespace gpupool
