// The hooks that differ between versions of PyTorch. No other file asks which version it is.
#pragma once

#include <torch/headeronly/version.h>

#include "allocator.hpp"
#include "pinned.hpp"

#define SINCE_TORCH_2(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= minor)

namespace gpupool {

// That of the native allocator. c10::SetAllocator silently ignores a lower one.
constexpr uint8_t kPriority = SINCE_TORCH_2(12) ? 1 : 0;

class VersionedAllocator final : public Allocator {
 public:
  using Allocator::Allocator;

#if SINCE_TORCH_2(11)
  SnapshotInfo snapshot(MempoolId_t id, bool include_traces) override {
    return complete(native_.snapshot(id, include_traces), id);
  }

  void createOrIncrefPool(DeviceIndex index, MempoolId_t id,
                          std::shared_ptr<CUDAAllocator> source) override {
    native_.createOrIncrefPool(index, id, std::move(source));
  }

  void setUseOnOOM(DeviceIndex index, MempoolId_t id, bool use) override {
    if (use) warnOfNoBorrowing();
    native_.setUseOnOOM(index, id, use);
  }

  void recordHistory(bool enabled, CreateContextFn recorder, size_t max_entries, RecordContext when,
                     bool clear, const std::vector<std::string>& skipped) override {
    History::Settings settings{enabled, recorder, max_entries, when, {}};
    for (const std::string& action : skipped) {
      settings.skipped.set(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
    }
    native_.recordHistory(enabled, recorder, max_entries, when, clear, skipped);
    configureHistory(settings, clear);
  }
#else
  SnapshotInfo snapshot(MempoolId_t id) override { return complete(native_.snapshot(id), id); }

  void createOrIncrefPool(DeviceIndex index, MempoolId_t id, CUDAAllocator* source) override {
    native_.createOrIncrefPool(index, id, source);
  }

  void setUseOnOOM(DeviceIndex index, MempoolId_t id) override {
    warnOfNoBorrowing();
    native_.setUseOnOOM(index, id);
  }

  void recordHistory(bool enabled, CreateContextFn recorder, size_t max_entries, RecordContext when,
                     bool clear) override {
    native_.recordHistory(enabled, recorder, max_entries, when, clear);
    configureHistory({enabled, recorder, max_entries, when, {}}, clear);
  }
#endif

#if SINCE_TORCH_2(12)
  Context getContextForPointer(const void* ptr) override {
    std::optional<Block> block = findBlock(ptr);
    return block ? block->context : native_.getContextForPointer(ptr);
  }

  void attachOomRejectionObserver(OomRejectionObserver observer) override {
    std::lock_guard lock(mutex_);
    rejection_observers_.push_back(std::move(observer));
  }

  DeviceStats getDeviceStats(DeviceIndex index) override {
    DeviceStats stats = Allocator::getDeviceStats(index);
    stats.num_oom_rejections = rejections_.at(index);
    return stats;
  }

  void resetAccumulatedStats(DeviceIndex index) override {
    Allocator::resetAccumulatedStats(index);
    rejections_.at(index) = 0;
  }

  // Under this setting, a request that the device could never meet counts as rejected. One that a
  // memory fraction stops does not.
  void tellOfFailure(Device& owner, size_t bytes, const gpupool_device_info& info) override {
    size_t held = owner.reservedBytes() + owner.nativeReservedBytes();
    if (!CUDAAllocatorConfig::throw_on_cudamalloc_oom() || owner.fraction() < 1 ||
        held + bytes <= static_cast<size_t>(info.total_bytes)) {
      return Allocator::tellOfFailure(owner, bytes, info);
    }
    rejections_.at(owner.index)++;
    // As under the native allocator, these observers neither delay the error nor replace it.
    for (const auto& observer : copyOf(rejection_observers_)) {
      std::thread([=, index = owner.index] {
        try {
          observer(index, bytes, held, info.total_bytes);
        } catch (const std::exception& error) {
          TORCH_WARN("An observer of rejected allocations failed: ", error.what());
        }
      }).detach();
    }
  }

  std::vector<OomRejectionObserver> rejection_observers_;
  std::array<std::atomic<int64_t>, C10_COMPILE_TIME_MAX_GPUS> rejections_{};
#endif

#if SINCE_TORCH_2(13)
  // This comes once the capture has begun, which is too late to announce it: see diversions.hpp.
  void markCaptureBegin(DeviceIndex index) override {
    native_.markCaptureBegin(index);
    device(index).diversions.showOwnCaptures();
  }

  void markCaptureEnd(DeviceIndex index) override { native_.markCaptureEnd(index); }

  // Only memory that the native allocator caches can be had by its address.
  c10::DataPtr allocateWithAddress(size_t bytes, void* at) override {
    Device& owner = device(c10::cuda::current_device());
    c10::DataPtr data;
    try {
      data = native_.allocateWithAddress(bytes, at);
    } catch (c10::Error& error) {
      TORCH_RETHROW(error,
                    "Under gpupool, the address must lie in a MemPool, a CUDA graph's pool "
                    "or a restored segment.");
    }
    adopt(data);
    nativeChanged(owner);
    return data;
  }
#endif

#if SINCE_TORCH_2(14)
  bool supportsUserMetadata() override { return native_.supportsUserMetadata(); }

  void annotateMemory(const void* ptr, const std::string& text) override {
    std::optional<Block> block = findBlock(ptr);
    if (!block) {
      native_.annotateMemory(ptr, text);
      return eachDevice([&](Device& device) { nativeChanged(device); });
    }
    block->context = history_.gather(RecordContext::ALLOC);
    History::Writer history(history_);
    TraceEntry entry = history.entry(TraceEntry::ANNOTATE, address(ptr), *block);
    entry.user_metadata_ = text;
    history.add(entry);
  }
#endif

#if SINCE_TORCH_2(16)
  bool isCaptureContext(DeviceIndex index) override { return native_.isCaptureContext(index); }

  // Lazy clones order their copies by this. What a capture allocates is native.
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void* ptr) const override {
    std::optional<Block> block = findBlock(ptr);
    if (!block) return native_.allocation_stream_info(ptr);
    return {{ c10::cuda::getStreamFromExternal(block->stream, block->device), 0, false }};
  }

  void restoreExpandableSegment(DeviceIndex index, cudaStream_t stream, MempoolId_t id,
                                bool is_small, size_t start, size_t reserved_bytes,
                                size_t page_bytes, Expandable_Segments_Handle_Type handle_type,
                                const std::vector<std::pair<size_t, size_t>>& mapped) override {
    device(index).limitNative();
    native_.restoreExpandableSegment(index, stream, id, is_small, start, reserved_bytes, page_bytes,
                                     handle_type, mapped);
    nativeChanged(device(index));
  }
#endif

 private:
  static void warnOfNoBorrowing() {
    TORCH_WARN("gpupool does not borrow from a MemPool: only other private pools will.");
  }
};

class VersionedPinnedAllocator final : public PinnedAllocator {
 public:
  using PinnedAllocator::PinnedAllocator;

  c10::DataPtr allocate(size_t bytes) override {
    return isNative(bytes) ? native_.allocate(bytes) : allocateInPool(bytes);
  }

#if SINCE_TORCH_2(11)
  void begin_allocate_to_pool(MempoolId_t id, HostDiversions::Filter filter) override {
    native_.begin_allocate_to_pool(id, filter);
    diversions_.begin(id, std::move(filter));
  }

  void end_allocate_to_pool(MempoolId_t id) override {
    if (forked) return;
    diversions_.end(id);
    native_.end_allocate_to_pool(id);
  }

  void release_pool(MempoolId_t id) override {
    if (!forked) native_.release_pool(id);
  }
#endif

#if SINCE_TORCH_2(14)
  void record_history(bool enabled, CreateContextFn recorder, size_t max_entries,
                      RecordContext when, bool clear) override {
    native_.record_history(enabled, recorder, max_entries, when, clear);
  }

  bool is_history_enabled() const override { return native_.is_history_enabled(); }
  std::vector<TraceEntry> get_traces() override { return native_.get_traces(); }
  void record_external_unregister(void* ptr) override { native_.record_external_unregister(ptr); }

  void record_external_register(void* ptr, size_t bytes) override {
    native_.record_external_register(ptr, bytes);
  }

  std::vector<at::HostSegmentInfo> get_segments() override {
    std::vector<at::HostSegmentInfo> all = native_.get_segments();
    std::lock_guard lock(books);
    for (const auto& [ptr, block] : live_) {
      at::HostSegmentInfo& segment = all.emplace_back();
      segment.address = address(ptr);
      segment.size = rounded(block.bytes);
      segment.allocated = segment.active = true;
#if SINCE_TORCH_2(16)
      segment.requested_size = block.bytes;
#endif
    }
    return all;
  }
#endif

#if SINCE_TORCH_2(16)
  void create_pool(MempoolId_t id) override { native_.create_pool(id); }
  int get_pool_use_count(MempoolId_t id) override { return native_.get_pool_use_count(id); }
  bool retain_pool(MempoolId_t id) override { return native_.retain_pool(id); }
  bool is_host_mem_pool(MempoolId_t id) override { return native_.is_host_mem_pool(id); }

  void begin_allocate_current_thread_to_pool(MempoolId_t id) override {
    native_.begin_allocate_current_thread_to_pool(id);
    routes_++;
  }

  void end_allocate_current_thread_to_pool(MempoolId_t id) override {
    native_.end_allocate_current_thread_to_pool(id);
    routes_--;
  }
#endif

 private:
  bool isNative([[maybe_unused]] size_t bytes) {
#if SINCE_TORCH_2(13)
    // Such memory must go back to the system at its free.
    if (bytes > c10::CachingAllocator::AcceleratorAllocatorConfig::pinned_max_cached_size()) {
      return true;
    }
#endif
#if SINCE_TORCH_2(14)
    if (native_.is_history_enabled()) return true;
#endif
    return forked || routes_ > 0 || diversions_.selectCurrentStream();
  }

  HostDiversions diversions_;
  static inline thread_local int routes_ = 0;  // of this thread, to HostMemPools
};

}  // namespace gpupool
