// PyTorch's CUDA allocator, on gpupool's default pools. gpupool/_adapter.py compiles it.
//
// CUDA graphs and MemPools allocate from private pools, which PyTorch shares between graphs,
// checkpoints and inspects. The native allocator stays for exactly those. All memory has the same
// deleter, because PyTorch compares deleters: an address that is not among our blocks is native.
#include <c10/core/impl/GPUTrace.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>

#include <cstring>
#include <map>

#include "forwarding.hpp"

namespace gpupool {
namespace {

using c10::CachingAllocator::format_size;
using c10::cuda::CUDAStream;

struct Block {
  Stream stream;
  size_t bytes;
};

using Peers = std::vector<gpupool_stream>;  // streams of other devices that use a block

// A block that PyTorch has let go of, and its pool has yet to hear of.
struct Dropped {
  void* ptr;
  Stream origin;
  Peers peers;
};

// Static tensors die after the main thread's locals, among which is its current stream.
thread_local struct ThreadEnd {
  ~ThreadEnd() { reached = true; }
  volatile bool reached = false;
} thread_end;

class Allocator;
Allocator* installed;
bool forked;
void deleter(void* ptr);

// PyTorch reads its settings lazily, and then wants "backend:native" to name the current allocator.
void readSettingsThatNameTheBackend() {
  for (const char* name : {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}) {
    const char* settings = std::getenv(name);
    if (settings && std::strstr(settings, "backend")) {
      c10::CachingAllocator::AcceleratorAllocatorConfig::instance();
      CUDAAllocatorConfig::instance();
    }
  }
}

gpupool_ptr address(const void* ptr) { return reinterpret_cast<gpupool_ptr>(ptr); }

class Allocator final : public Forwarding {
 public:
  using Forwarding::Forwarding;

  std::string name() override { return "gpupool"; }
  c10::DeleterFnPtr raw_deleter() const override { return deleter; }

  c10::DataPtr allocate(size_t bytes) override {
    if (!isEnabled()) return native_.allocate(bytes);
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    void* ptr = allocateOn(stream, bytes);
    return {ptr, ptr, deleter, stream.device()};
  }

  void* raw_alloc(size_t bytes) override {
    if (!isEnabled()) return native_.raw_alloc(bytes);
    return allocateOn(c10::cuda::getCurrentCUDAStream(), bytes);
  }

  void* raw_alloc_with_stream(size_t bytes, cudaStream_t raw) override {
    if (!isEnabled()) return native_.raw_alloc_with_stream(bytes, raw);
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    if (raw == nullptr || raw == cudaStreamLegacy) {
      stream = c10::cuda::getDefaultCUDAStream();
    } else if (raw != stream.stream()) {
      stream = c10::cuda::getStreamFromExternal(raw, stream.device_index());
    }
    return allocateOn(stream, bytes);
  }

  void raw_delete(void* ptr) override {
    if (!ptr || forked || freeBlock(ptr)) return;
    native_.raw_delete(ptr);
    nativeChanged();
  }

  // Unlike raw_delete, this holds for cached memory even once caching has been switched off.
  void destroy(void* ptr) {
    if (!ptr || forked || freeBlock(ptr)) return;
    native_deleter_(ptr);
    nativeChanged();
  }

  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    if (!data.get() || data.get_deleter() != deleter) return native_.recordStream(data, stream);
    std::optional<Block> block = find(data.get());
    if (!block) {
      c10::DataPtr native(data.get(), nullptr, native_deleter_, data.device());
      return native_.recordStream(native, stream);
    }
    Device& user = device(stream.device_index());
    gpupool_stream handle = user.streams.wrap(stream).handle;
    if (user.index == block->stream.device) {
      if (handle == block->stream.handle) return;
      return check(library().pool_record_use(user.pool, address(data.get()), handle));
    }
    std::lock_guard lock(books);
    Peers& peers = peers_[data.get()];
    if (std::find(peers.begin(), peers.end(), handle) == peers.end()) peers.push_back(handle);
  }

  void emptyCache(MempoolId_t id) override {
    releasePostponed();
    native_.emptyCache(id);
    nativeChanged();
    if (id == MempoolId_t{0, 0}) eachDevice([](Device& device) { device.trim(); });
  }

  void cacheInfo(DeviceIndex index, size_t* largest) override {
    int64_t available;
    check(library().pool_available(device(index).pool, &available));
    *largest = std::max<size_t>(*largest, available);
  }

  double getMemoryFraction(DeviceIndex index) override {
    Device* known = opened(index);
    return known ? known->fraction() : native_.getMemoryFraction(index);
  }

  void setMemoryFraction(double fraction, DeviceIndex index) override {
    device(index).setFraction(fraction);
  }

  DeviceStats getDeviceStats(DeviceIndex index) override {
    DeviceStats native = native_.getDeviceStats(index);
    Device* known = opened(index);
    return known ? known->ledger.read(native, known->stats()) : native;
  }

  void resetAccumulatedStats(DeviceIndex index) override {
    native_.resetAccumulatedStats(index);
    if (Device* known = opened(index)) known->ledger.resetAccumulated();
  }

  void resetPeakStats(DeviceIndex index) override {
    native_.resetPeakStats(index);
    if (Device* known = opened(index)) {
      known->ledger.resetPeaks();
      check(library().pool_reset_peaks(known->pool));
    }
  }

  // The pool has no segments, so each of its live blocks is shown as one.
  SnapshotInfo snapshot(MempoolId_t id, bool include_traces) override {
    SnapshotInfo all = native_.snapshot(id, include_traces);
    if (id != MempoolId_t{0, 0}) return all;
    std::lock_guard lock(books);
    for (const auto& [ptr, block] : blocks_) {
      SegmentInfo& segment = all.segments.emplace_back();
      segment.device = block.stream.device;
      segment.address = address(ptr);
      segment.stream = block.stream.raw;
      segment.is_large = isLarge(block.bytes);
      segment.requested_size = block.bytes;
      segment.total_size = segment.allocated_size = segment.active_size = rounded(block.bytes);
      BlockInfo& only = segment.blocks.emplace_back();
      only.size = segment.total_size;
      only.requested_size = block.bytes;
      only.allocated = only.active = true;
    }
    return all;
  }

  void beginAllocateToPool(DeviceIndex index, MempoolId_t id, Filter filter) override {
    Device& target = device(index);
    // A capture is about to begin on this stream. The pool spares only those that it can see.
    target.streams.wrap(c10::cuda::getCurrentCUDAStream(index));
    native_.beginAllocateToPool(index, id, filter);
    target.diversions.begin(id, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex index, MempoolId_t id) override {
    device(index).diversions.end(id);
    native_.endAllocateToPool(index, id);
  }

  CheckpointDelta setCheckpointPoolState(DeviceIndex index,
                                         std::shared_ptr<AllocatorState> state) override {
    CheckpointDelta delta = native_.setCheckpointPoolState(index, std::move(state));
    for (c10::DataPtr& data : delta.dataptrs_allocd) {
      TORCH_INTERNAL_ASSERT(data.compare_exchange_deleter(native_deleter_, deleter));
    }
    nativeChanged();
    return delta;
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  void* getBaseAllocation(void* ptr, size_t* bytes) override {
    std::optional<Block> block = find(ptr);
    if (!block) return native_.getBaseAllocation(ptr, bytes);
    if (bytes) *bytes = rounded(block->bytes);
    return ptr;
  }

  ShareableHandle shareIpcHandle(void* ptr) override {
    TORCH_CHECK(!find(ptr),
                "gpupool's memory cannot be shared with another process. Send tensor.cpu(), or "
                "create the tensor under `with torch.cuda.use_mem_pool(pool)`, where pool is a "
                "torch.cuda.MemPool().");
    return native_.shareIpcHandle(ptr);
  }

  void enablePeerAccess(DeviceIndex from, DeviceIndex to) override {
    native_.enablePeerAccess(from, to);
    device(from);  // pools let in every device that has a pool
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                          cudaStream_t stream, bool peer_access) override {
    if (peer_access || to_device == from_device) {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

 private:
  void* allocateOn(CUDAStream stream, size_t bytes) {
    if (bytes == 0) return nullptr;
    Device& owner = device(stream.device_index());
    if (bytes >> 62) runOut(owner, bytes, "No device has that much.", "");
    if (owner.diversions.any() && owner.diversions.select(stream)) {
      return allocatePrivate(owner, stream, bytes);
    }
    if (any_postponed_) releasePostponed();

    Stream origin = owner.streams.wrap(stream);
    gpupool_ptr at;
    gpupool_status status =
        library().pool_alloc_raw(owner.pool, rounded(bytes), origin.handle, &at);
    if (status == GPUPOOL_ERR_OUT_OF_MEMORY) {
      runOut(owner, bytes, "gpupool is ", library().last_error());
    }
    check(status);

    void* ptr = reinterpret_cast<void*>(at);
    {
      std::lock_guard lock(books);
      blocks_.emplace(ptr, Block{origin, bytes});
      owner.ledger.allocated(bytes);
    }
    if (watched()) announce(owner, ptr, rounded(bytes));
    return ptr;
  }

  [[gnu::noinline]] void* allocatePrivate(Device& owner, CUDAStream stream, size_t bytes) {
    for (bool trimmed = false;; trimmed = true) {
      try {
        owner.limitNative();
        void* ptr = native_.raw_alloc_with_stream(bytes, stream.stream());
        owner.nativeChanged();
        return ptr;
      } catch (const c10::OutOfMemoryError&) {
        if (trimmed) {
          noteOutOfMemory(owner, bytes);
          throw;
        }
      }
      owner.trim();
    }
  }

  // Reports whether ptr was a block of a pool.
  bool freeBlock(void* ptr) {
    std::unique_lock lock(books);
    auto found = blocks_.find(ptr);
    if (found == blocks_.end()) return false;
    Block block = found->second;
    blocks_.erase(found);
    Device& owner = *devices_[block.stream.device];
    owner.ledger.freed(block.bytes);
    Dropped dropped{ptr, block.stream, peers_.empty() ? Peers() : takePeers(ptr)};
    lock.unlock();

    if (watched()) announce(owner, ptr, -static_cast<int64_t>(rounded(block.bytes)));
    coverCurrentStream(owner, dropped);
    release(dropped);
    return true;
  }

  // Scripts use a side stream's tensor on the current stream, and drop it with no record_stream.
  // The native allocator lets that pass, as it gives memory to no other stream. The pool does.
  static void coverCurrentStream(Device& owner, const Dropped& block) {
    if (thread_end.reached || owner.diversions.any()) return;  // a graph would keep the block
    CUDAStream current = c10::cuda::getCurrentCUDAStream(owner.index);
    gpupool_stream user = owner.streams.wrap(current).handle;
    if (user == block.origin.handle) return;
    gpupool_status status = library().pool_record_use(owner.pool, address(block.ptr), user);
    if (status != GPUPOOL_ERR_UNSUPPORTED) check(status);  // a host function uses no stream
  }

  [[gnu::noinline]] Peers takePeers(void* ptr) {
    auto taken = peers_.extract(ptr);
    return taken ? std::move(taken.mapped()) : Peers();
  }

  void release(const Dropped& block) {
    Device& owner = *devices_[block.origin.device];
    gpupool_stream stream = owner.streams.forFree(block.origin);
    gpupool_status status = block.peers.empty() ? GPUPOOL_OK : follow(block.peers, stream);
    if (status == GPUPOOL_OK) {
      status = library().pool_free_raw(owner.pool, address(block.ptr), stream);
    }
    status == GPUPOOL_ERR_UNSUPPORTED ? postpone(block) : check(status);
  }

  // A tensor may die inside a host function, where the pool refuses to free.
  [[gnu::cold, gnu::noinline]] void postpone(const Dropped& block) {
    std::lock_guard lock(books);
    postponed_.push_back(block);
    any_postponed_ = true;
  }

  [[gnu::cold, gnu::noinline]] void releasePostponed() {
    std::unique_lock lock(books);
    std::vector<Dropped> blocks = std::exchange(postponed_, {});
    any_postponed_ = false;
    lock.unlock();
    for (const Dropped& block : blocks) release(block);
  }

  // Makes a stream, or with none the host, wait for streams of other devices.
  [[gnu::noinline]] static gpupool_status follow(const Peers& peers, gpupool_stream stream) {
    for (gpupool_stream peer : peers) {
      gpupool_fence fence;
      if (auto status = library().stream_fence(peer, &fence)) return status;
      auto status = stream ? library().stream_wait(stream, fence) : library().fence_wait(fence, -1);
      library().discard(fence);
      if (status) return status;
    }
    return GPUPOOL_OK;
  }

  static bool watched() {
    return c10::memoryProfilingEnabled() || c10::impl::GPUTrace::get_trace();
  }

  // Tells the profiler and the stream sanitizer of an allocation, or with a negative size a free.
  [[gnu::cold, gnu::noinline]] static void announce(Device& owner, void* ptr, int64_t bytes) {
    if (c10::memoryProfilingEnabled()) {
      c10::reportMemoryUsageToProfiler(ptr, bytes, owner.ledger.allocatedBytes(),
                                       owner.stats().reserved_bytes + owner.nativeReservedBytes(),
                                       c10::Device(c10::kCUDA, owner.index));
    }
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      bytes > 0 ? (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, address(ptr))
                : (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, address(ptr));
    }
  }

  // Libraries that retry with a smaller batch look for the first words of this message.
  [[noreturn, gnu::cold]] void runOut(Device& owner, size_t bytes, const char* lead,
                                      const char* detail) {
    std::string why = c10::str(lead, detail);
    if (int64_t held = owner.nativeReservedBytes()) {
      why += ". CUDA graphs and MemPools hold another " + format_size(held);
    }
    c10::reportOutOfMemoryToProfiler(bytes, owner.ledger.allocatedBytes(),
                                     owner.stats().reserved_bytes + owner.nativeReservedBytes(),
                                     c10::Device(c10::kCUDA, owner.index));
    noteOutOfMemory(owner, bytes);
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ", format_size(bytes),
                             " on GPU ", static_cast<int>(owner.index), ". ", why));
  }

  void noteOutOfMemory(Device& owner, size_t bytes) {
    owner.ledger.ranOut();
    std::unique_lock lock(mutex_);
    auto observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) {
      gpupool_device_info info = owner.info();
      observer(owner.index, bytes, info.limit ? info.limit : info.total_bytes, info.free_bytes);
    }
  }

  // Called when a pool is short, whichever library is asking it.
  static void relieve(void* short_device, int64_t) {
    bool capturing = false;
    installed->eachDevice([&](Device& device) { capturing |= device.diversions.any(); });
    try {
      installed->releasePostponed();
      // cudaFree would break a capture.
      if (capturing || static_cast<Device*>(short_device)->nativeReservedBytes() == 0) return;
      installed->native_.emptyCache();
      installed->nativeChanged();
    } catch (const c10::Error& error) {
      TORCH_WARN("gpupool could not free PyTorch's idle memory: ", error.what_without_backtrace());
    }
  }

  [[gnu::noinline]] void nativeChanged() {
    eachDevice([](Device& device) { device.nativeChanged(); });
  }

  std::optional<Block> find(void* ptr) {
    std::lock_guard lock(books);
    auto found = blocks_.find(ptr);
    return found == blocks_.end() ? std::nullopt : std::optional(found->second);
  }

  // A pool is opened only when it is needed, since that creates the device's context.
  Device& device(DeviceIndex index) {
    Device* known = opened(index);
    return known ? *known : open(index);
  }

  [[gnu::cold, gnu::noinline]] Device& open(DeviceIndex index) {
    std::lock_guard lock(mutex_);
    if (Device* known = opened(index)) return *known;
    auto fresh = std::make_unique<Device>(index, native_);
    gpupool_subscription forever;
    check(library().pool_on_pressure(fresh->pool, relieve, fresh.get(), nullptr, &forever));
    devices_.at(index) = fresh.get();
    return *fresh.release();
  }

  Device* opened(DeviceIndex index) { return devices_.at(index); }

  template <typename Visit>
  void eachDevice(Visit visit) {
    for (Device* device : devices_) {
      if (device) visit(*device);
    }
  }

  // What each allocation and free reads comes first, to share cache lines.
  std::atomic<bool> any_postponed_ = false;
  ska::flat_hash_map<void*, Block> blocks_;  // under books, as are peers_ and postponed_
  std::map<void*, Peers> peers_;
  std::array<std::atomic<Device*>, C10_COMPILE_TIME_MAX_GPUS> devices_{};
  std::vector<Dropped> postponed_;
  const c10::DeleterFnPtr native_deleter_ = native_.raw_deleter();
  std::mutex mutex_;  // for opening devices, and for the observers
  std::vector<OutOfMemoryObserver> observers_;
};

// It runs in destructors, where throwing would end the process.
void deleter(void* ptr) {
  try {
    installed->destroy(ptr);
  } catch (const c10::Error& error) {
    TORCH_WARN_ONCE("A tensor's memory could not be freed: ", error.what_without_backtrace());
  }
}

}  // namespace
}  // namespace gpupool

// Returns null, or why nothing was installed.
extern "C" __attribute__((visibility("default"))) const char* gpupool_torch_install(
    const char* library_path) {
  using namespace gpupool;
  CUDAAllocator* current = allocator.load();
  if (current == installed) return nullptr;
  if (current->name() != "native") {
    return "another allocator has replaced PyTorch's native one: remove backend from "
           "PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, and any change_current_allocator call";
  }
  if (current->initialized()) {
    return "PyTorch has already started CUDA: call gpupool.torch.install() first";
  }
  try {
    readSettingsThatNameTheBackend();
  } catch (const c10::Error&) {
    return "PyTorch cannot read PYTORCH_ALLOC_CONF or PYTORCH_CUDA_ALLOC_CONF";
  }
  gpupool::library_path = library_path;
  thread_end.reached = false;  // constructs it on the main thread
  // A child inherits tensors and locks, but neither threads nor CUDA.
  pthread_atfork(nullptr, nullptr, [] { forked = installed->initialized(); });
  installed = new Allocator(*current);  // tensors are freed until the very end of the process
  allocator.store(installed);
  c10::SetAllocator(c10::kCUDA, installed);
  return nullptr;
}
