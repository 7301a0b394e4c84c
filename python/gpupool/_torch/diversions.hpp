// The private pools that are taking one device's allocations, and the captures that those foretell.
//
// The pool must hear of a capture before it begins, and the only hook that comes so early is the
// one that diverts allocations. A graph's filter accepts only streams that are in its capture, so
// at that moment it rejects the current stream. The filters of MemPools and of Inductor's warm-up
// accept it.
//
// Once the pool has been shown a stream in the capture, it finds the end by itself. So each
// announcement is withdrawn as soon as that can be done: a capture that fails may call no more
// hooks.
#pragma once

#include <algorithm>
#include <list>
#include <set>
#include <thread>

#include "blocks.hpp"
#include "library.hpp"

namespace gpupool {

using Filter = std::function<bool(cudaStream_t)>;

class Diversions {
 public:
  Diversions(gpupool_framework framework, DeviceIndex device)
      : framework_(framework), device_(device) {}

  bool any() const { return any_.load(std::memory_order_relaxed); }

  void begin(MempoolId_t id, Filter filter) {
    Stream current = currentStream();
    bool foretells = !filter(current.raw);
    std::lock_guard lock(mutex_);
    if (foretells) {
      check(library->framework_begin_capture(framework_));
      thread_local AtThreadExit at_exit;
      at_exit.devices.insert(this);
    }
    // After a conditional node, a graph takes its filter back in the middle of its capture.
    all_.push_back({id, std::move(filter), current, foretells || isCapturing(current), foretells});
    any_ = true;
  }

  void end(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto ended = std::find_if(all_.begin(), all_.end(), [&](auto& each) { return each.id == id; });
    if (ended == all_.end()) return;
    // The capture goes on if this is a conditional node. If it is over, any call tells the pool
    // that later frees lie outside it.
    if (ended->captures) show(ended->announced ? currentStream() : Stream{nullptr, true});
    withdraw(*ended);
    all_.erase(ended);
    any_ = !all_.empty();
  }

  // Nothing can be capturing into a private pool that has no user left.
  void endCapturesInto(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    for (Diversion& each : all_) {
      if (each.id == id) withdraw(each), each.captures = false;
    }
  }

  // By the time that a thread calls again, the captures that it announced have begun or failed.
  // An external stream may have been destroyed since, unless it is current.
  void showOwnCaptures(bool exiting = false) {
    std::lock_guard lock(mutex_);
    for (Diversion& each : all_) {
      if (!each.announced || each.thread != std::this_thread::get_id()) continue;
      bool exists = each.stream.lasting || (!exiting && each.stream.raw == currentStream().raw);
      if (exists && show(each.stream)) withdraw(each);
    }
  }

  // Reports whether a private pool takes the stream's allocations.
  bool select(Stream stream) {
    std::lock_guard lock(mutex_);
    bool selected = false;
    for (Diversion& each : all_) {
      if (!each.filter(stream.raw)) continue;
      selected = true;
      // The pool must see every stream of a capture, to keep what the graph may have used there.
      if (show(stream)) withdraw(each);
    }
    return selected;
  }

  bool mayBeCapturing() {
    std::lock_guard lock(mutex_);
    return std::any_of(all_.begin(), all_.end(), [](const Diversion& each) {
      return each.captures && (each.announced || !each.stream.lasting || isCapturing(each.stream));
    });
  }

 private:
  struct Diversion {
    MempoolId_t id;
    Filter filter;
    Stream stream;
    bool captures;
    bool announced;
    std::thread::id thread = std::this_thread::get_id();
  };

  struct AtThreadExit {
    std::set<Diversions*> devices;

    ~AtThreadExit() {
      if (forked) return;
      for (Diversions* each : devices) each->showOwnCaptures(true);
    }
  };

  Stream currentStream() const { return Stream::of(c10::cuda::getCurrentCUDAStream(device_)); }

  static bool isCapturing(Stream stream) {
    cudaStreamCaptureStatus status;
    if (cudaStreamIsCapturing(stream.raw, &status) == cudaSuccess) {
      return status != cudaStreamCaptureStatusNone;
    }
    return cudaGetLastError() == cudaErrorStreamCaptureImplicit;
  }

  bool show(Stream stream) {
    gpupool_ptr none;
    return !library->framework_alloc(framework_, 0, address(stream.raw), stream.lasting, &none);
  }

  // The call fails only once the pool has closed.
  void withdraw(Diversion& diversion) {
    if (std::exchange(diversion.announced, false)) library->framework_end_capture(framework_);
  }

  std::atomic<bool> any_ = false;
  const gpupool_framework framework_;
  const DeviceIndex device_;
  std::mutex mutex_;
  std::list<Diversion> all_;
};

}  // namespace gpupool
