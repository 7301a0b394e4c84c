// PyTorch's CUDA allocator, on gpupool's default pools.
//
// CUDA graphs and MemPools allocate from private pools, which PyTorch shares between graphs,
// checkpoints and inspects. The native allocator stays for exactly those. All memory has the same
// deleter, because PyTorch compares deleters.
//
// The class is built in layers: forwarding.hpp, devices.hpp, recording.hpp, this, versions.hpp.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/util/ScopeExit.h>

#include "recording.hpp"

namespace gpupool {

void deleter(void* ptr);

class Allocator : public Recording {
 public:
  using Recording::Recording;

  std::string name() override { return "gpupool"; }
  c10::DeleterFnPtr raw_deleter() const override { return deleter; }

  [[gnu::flatten]] c10::DataPtr allocate(size_t bytes) override {
    if (!Forwarding::isEnabled()) return native_.allocate(bytes);
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    void* ptr = allocateOn(stream.device_index(), Stream::of(stream), bytes);
    return {ptr, ptr, deleter, stream.device()};
  }

  void* raw_alloc(size_t bytes) override {
    return raw_alloc_with_stream(bytes, c10::cuda::getCurrentCUDAStream());
  }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t raw) override {
    if (!isEnabled()) return native_.raw_alloc_with_stream(bytes, raw);
    CUDAStream current = c10::cuda::getCurrentCUDAStream();
    Stream stream = Stream::of(current);
    return allocateOn(current.device_index(), raw == stream.raw ? stream : Stream{raw, false},
                      bytes);
  }

  void raw_delete(void* ptr) override {
    if (!ptr || forked || freeBlock(ptr)) return;
    native_.raw_delete(ptr);
    nativeFreed();
  }

  // Unlike raw_delete, this holds for cached memory even once caching has been switched off.
  [[gnu::flatten]] void destroy(void* ptr) {
    if (!ptr || forked || freeBlock(ptr)) return;
    native_deleter_(ptr);
    nativeFreed();
  }

  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    if (!data.get() || data.get_deleter() != deleter) return native_.recordStream(data, stream);
    std::optional<Block> block = findBlock(data.get());
    if (!block) {
      c10::DataPtr native(data.get(), nullptr, native_deleter_, data.device());
      return native_.recordStream(native, stream);
    }
    Stream user = Stream::of(stream);
    check(library->framework_record_use(device(block->device).framework, address(data.get()),
                                        device(stream.device_index()).framework, address(user.raw),
                                        user.lasting));
  }

  void emptyCache(MempoolId_t id) override {
    if (forked) return;
    eachDevice([](Device& device) { device.diversions.showOwnCaptures(); });
    emptyNativeCache(id);
    if (id == MempoolId_t{0, 0}) eachDevice([&](Device& device) { trim(device); });
  }

  CheckpointDelta setCheckpointPoolState(DeviceIndex index,
                                         std::shared_ptr<AllocatorState> state) override {
    CheckpointDelta delta = native_.setCheckpointPoolState(index, std::move(state));
    for (c10::DataPtr& data : delta.dataptrs_allocd) adopt(data);
    nativeChanged(device(index));
    return delta;
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  void* getBaseAllocation(void* ptr, size_t* bytes) override {
    std::optional<Block> block = findBlock(ptr);
    if (!block) return native_.getBaseAllocation(ptr, bytes);
    if (bytes) *bytes = rounded(block->bytes);
    return ptr;
  }

  ShareableHandle shareIpcHandle(void* ptr) override {
    TORCH_CHECK(!findBlock(ptr),
                "gpupool's memory cannot be shared with another process. Send tensor.cpu(), or "
                "create the tensor under `with torch.cuda.use_mem_pool(pool)`, where pool is a "
                "torch.cuda.MemPool().");
    return native_.shareIpcHandle(ptr);
  }

 protected:
  // Gives native memory the one deleter.
  void adopt(c10::DataPtr& data) {
    TORCH_INTERNAL_ASSERT(data.compare_exchange_deleter(native_deleter_, deleter));
  }

  // Tells the observers that a request has failed.
  virtual void tellOfFailure(Device& owner, size_t bytes, const gpupool_device_info& info) {
    owner.ledger.ranOut();
    for (const auto& observer : copyOf(observers_)) {
      observer(owner.index, bytes, info.limit ? info.limit : info.total_bytes, info.free_bytes);
    }
  }

  // Observers may take the GIL, so they are called on a copy, with no lock held.
  template <typename Observers>
  Observers copyOf(const Observers& observers) {
    std::lock_guard lock(mutex_);
    return observers;
  }

  std::mutex mutex_;  // for the observers

 private:
  void* allocateOn(DeviceIndex index, Stream stream, size_t bytes) {
    if (bytes == 0) return nullptr;
    Device& owner = device(index);
    if (bytes >> 62) runOut(owner, stream, bytes, "No device has that much");
    if (owner.diversions.any()) {
      if (void* ptr = allocateIfPrivate(owner, stream, bytes)) return ptr;
    }
    gpupool_ptr at;
    if (auto status = library->framework_alloc(owner.framework, bytes, address(stream.raw),
                                               stream.lasting, &at)) {
      refuse(owner, stream, bytes, status);
    }

    void* ptr = reinterpret_cast<void*>(at);
    std::unique_lock lock(books);
    if (C10_UNLIKELY(history_.isActive())) {
      lock.unlock();
      enterWithHistory(owner, ptr, {bytes, stream.raw, index, nullptr});
    } else {
      enter(owner, ptr, {bytes, stream.raw, index, nullptr});
      lock.unlock();
    }
    if (isWatched()) tellWatchers(owner, ptr, rounded(bytes));
    return ptr;
  }

  // Reports whether ptr was a block of a pool.
  bool freeBlock(void* ptr) {
    std::unique_lock lock(books);
    auto found = blocks.find(ptr);
    if (found == blocks.end()) return false;
    bool with_history = history_.isActive();
    Block block = C10_UNLIKELY(with_history) ? found->second : remove(found);
    lock.unlock();

    // A tracker that throws must not lose the block. The call fails only after a reset, which has
    // freed everything.
    Device& owner = *opened(block.device);
    auto frees =
        c10::make_scope_exit([&] { library->framework_free_later(owner.framework, address(ptr)); });
    if (C10_UNLIKELY(with_history)) removeWithHistory(ptr, block);
    if (isWatched()) tellWatchers(owner, ptr, -static_cast<int64_t>(rounded(block.bytes)));
    return true;
  }

  // Returns null if no private pool takes the request.
  [[gnu::noinline]] void* allocateIfPrivate(Device& owner, Stream stream, size_t bytes) {
    owner.diversions.showOwnCaptures();
    if (!owner.diversions.select(stream)) return nullptr;
    for (bool trimmed = false;; trimmed = true) {
      try {
        owner.limitNative();
        void* ptr = native_.raw_alloc_with_stream(bytes, stream.raw);
        nativeChanged(owner);
        return ptr;
      } catch (const c10::OutOfMemoryError&) {
        nativeChanged(owner);
      }
      if (trimmed) runOut(owner, stream, bytes, "A CUDA graph's pool or a MemPool could not grow");
      trim(owner);
    }
  }

  void trim(Device& device) {
    device.measureReservedBytes();  // for the peak
    check(library->pool_trim(device.pool));
    int64_t reserved_bytes = device.measureReservedBytes();
    History::Writer(history_).followSegments(device.index, reserved_bytes);
  }

  static bool isWatched() {
    return c10::memoryProfilingEnabled() || c10::impl::GPUTrace::get_trace();
  }

  // Tells the profiler and the stream sanitizer of an allocation, or with a negative size a free.
  [[gnu::cold, gnu::noinline]] static void tellWatchers(Device& owner, void* ptr, int64_t bytes) {
    if (c10::memoryProfilingEnabled()) {
      if (bytes > 0) owner.measureReservedBytes();  // a free may be in a host function
      c10::reportMemoryUsageToProfiler(ptr, bytes, owner.ledger.allocatedBytes(),
                                       owner.reservedBytes() + owner.nativeReservedBytes(),
                                       c10::Device(c10::kCUDA, owner.index));
    }
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      bytes > 0 ? (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, address(ptr))
                : (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, address(ptr));
    }
  }

  [[noreturn, gnu::cold, gnu::noinline]] void refuse(Device& owner, Stream stream, size_t bytes,
                                                     gpupool_status status) {
    if (status != GPUPOOL_ERR_OUT_OF_MEMORY) fail(status);
    runOut(owner, stream, bytes, c10::str("gpupool is ", library->last_error()).c_str());
  }

  [[noreturn, gnu::cold, gnu::noinline]] void runOut(Device& owner, Stream stream, size_t bytes,
                                                     const char* why) {
    gpupool_device_info info = owner.info();
    int64_t reserved_bytes = owner.measureReservedBytes();
    std::string message = owner.explainShortage(bytes, why);
    Block request{bytes, stream.raw, owner.index, history_.gather(RecordContext::STATE)};
    {
      History::Writer history(history_);
      history.followSegments(owner.index, reserved_bytes);
      history.add(TraceEntry::OOM, info.free_bytes, request);
    }
    c10::reportOutOfMemoryToProfiler(bytes, owner.ledger.allocatedBytes(),
                                     reserved_bytes + owner.nativeReservedBytes(),
                                     c10::Device(c10::kCUDA, owner.index));
    tellOfFailure(owner, bytes, info);
    C10_THROW_ERROR(OutOfMemoryError, message);
  }

  const c10::DeleterFnPtr native_deleter_ = native_.raw_deleter();
  std::vector<OutOfMemoryObserver> observers_;
};

}  // namespace gpupool
