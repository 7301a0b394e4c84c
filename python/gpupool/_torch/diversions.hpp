// The private pools that are taking one device's allocations, and the captures that those foretell.
//
// The pool must hear of a capture before it begins, and the only hook that comes so early is the
// one that diverts allocations. A graph's filter accepts only streams that are in its capture, so
// at that moment it rejects the current stream. The filters of MemPools and of Inductor's warm-up
// accept it.
#pragma once

#include <algorithm>
#include <list>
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
    bool captures = !filter(current.raw);
    std::lock_guard lock(mutex_);
    // Around a conditional node, a graph changes its filter in the middle of its capture.
    for (Diversion& old : all_) {
      if (old.id == id && !old.filter && old.isThisThreads()) return old.filter.swap(filter);
    }
    if (captures) check(library->framework_begin_capture(framework_));
    all_.push_back({id, std::move(filter), captures, current});
    any_ = true;
  }

  void end(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto ended = std::find_if(all_.begin(), all_.end(),
                              [&](const Diversion& each) { return each.id == id && each.filter; });
    if (ended == all_.end()) return;
    ended->filter = nullptr;
    if (ended->announced && !isCapturing(canAsk(*ended) ? ended->stream : currentStream())) {
      withdraw(*ended);
    }
    dropFinished();
  }

  // Nothing can be capturing into a private pool that has no user left.
  void endCapturesInto(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    for (Diversion& each : all_) {
      if (each.id == id && each.announced) withdraw(each);
    }
    dropFinished();
  }

  // Before PyTorch 2.13, a capture that fails never ends its diversion, and the program may go on.
  // Only the thread that announced a capture can tell one that is over from one about to begin.
  void endFailedCaptures() {
    std::lock_guard lock(mutex_);
    for (Diversion& each : all_) {
      if (each.announced && each.isThisThreads() && canAsk(each) && !isCapturing(each.stream)) {
        withdraw(each);
      }
    }
    dropFinished();
  }

  bool select(cudaStream_t stream) {
    std::lock_guard lock(mutex_);
    return std::any_of(all_.begin(), all_.end(),
                       [&](const Diversion& each) { return each.filter && each.filter(stream); });
  }

 private:
  struct Diversion {
    MempoolId_t id;
    Filter filter;   // empty once it has ended
    bool announced;  // whether the pool believes that its capture is under way
    Stream stream;
    std::thread::id thread = std::this_thread::get_id();

    bool isThisThreads() const { return thread == std::this_thread::get_id(); }
  };

  Stream currentStream() const { return Stream::of(c10::cuda::getCurrentCUDAStream(device_)); }

  // An external stream may have been destroyed, unless it is current.
  bool canAsk(const Diversion& diversion) const {
    return diversion.stream.lasting || diversion.stream.raw == currentStream().raw;
  }

  static bool isCapturing(Stream stream) {
    cudaStreamCaptureStatus status;
    if (cudaStreamIsCapturing(stream.raw, &status) == cudaSuccess) {
      return status != cudaStreamCaptureStatusNone;
    }
    return cudaGetLastError() == cudaErrorStreamCaptureImplicit;
  }

  void withdraw(Diversion& diversion) {
    diversion.announced = false;
    library->framework_end_capture(framework_);  // fails only once the pool has closed
  }

  void dropFinished() {
    all_.remove_if([](const Diversion& each) { return !each.filter && !each.announced; });
    any_ = !all_.empty();
  }

  std::atomic<bool> any_ = false;
  const gpupool_framework framework_;
  const DeviceIndex device_;
  std::mutex mutex_;
  std::list<Diversion> all_;
};

}  // namespace gpupool
