// PyTorch's allocator of pinned memory, on the default pool of one device. Every device can use
// that memory.
//
// As on the device, the native allocator stays for private pools. Its blocks keep its own deleter.
// versions.hpp decides which requests are its.
#pragma once

#include "devices.hpp"

namespace gpupool {

void pinnedDeleter(void* ptr);

// The graph captures that are taking pinned allocations.
class HostDiversions {
 public:
  using Filter = std::function<bool(c10::Stream)>;

  void begin(MempoolId_t id, Filter filter) {
    std::lock_guard lock(mutex_);
    all_[id] = std::move(filter);
    any_ = true;
  }

  void end(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    all_.erase(id);
    any_ = !all_.empty();
  }

  bool selectCurrentStream() {
    if (!any_.load(std::memory_order_relaxed)) return false;
    c10::Stream stream = c10::cuda::getCurrentCUDAStream();
    std::lock_guard lock(mutex_);
    return std::any_of(all_.begin(), all_.end(), [&](auto& each) { return each.second(stream); });
  }

 private:
  std::atomic<bool> any_ = false;
  std::mutex mutex_;
  std::map<MempoolId_t, Filter> all_;
};

class PinnedAllocator : public at::HostAllocator {
 public:
  PinnedAllocator(at::HostAllocator& native, Devices& devices)
      : native_(native), devices_(devices) {}

  void destroy(void* ptr) {
    if (forked) return;
    {
      std::lock_guard lock(books);
      auto found = live_.find(ptr);
      if (found == live_.end()) return;
      PinnedBlock block = found->second;
      live_.erase(found);
      home()->pinned_ledger.freed(block.bytes);
      if (!block.recorded && block.bytes <= kMostSpareBytes) {
        spare_bytes_ = rounded(block.bytes);
        std::swap(ptr, spare_);
      }
    }
    giveBack(ptr);
  }

  // A view has its storage's context. A tensor made over another's memory has only the address.
  bool record_event(void* ptr, void* context, c10::Stream stream) override {
    void* block = forked ? nullptr : markRecorded(context, ptr);
    if (!block) return native_.record_event(ptr, context, stream);
    Stream user = Stream::of(CUDAStream(stream));
    check(library->framework_record_use(home()->framework, address(block),
                                        devices_.device(stream.device_index()).framework,
                                        address(user.raw), user.lasting));
    return true;
  }

  void empty_cache() override {
    if (forked) return;
    native_.empty_cache();
    Device* owner = measuredHome();  // for the peak
    if (!owner) return;
    std::unique_lock lock(books);
    void* spare = std::exchange(spare_, nullptr);
    lock.unlock();
    giveBack(spare);
    check(library->framework_trim_pinned(owner->framework));
    owner->measureReservedBytes();
  }

  at::HostStats get_stats() override {
    at::HostStats stats = native_.get_stats();
    if (Device* owner = measuredHome()) owner->pinned_ledger.addTo(stats);
    return stats;
  }

  void reset_accumulated_stats() override {
    native_.reset_accumulated_stats();
    if (Device* owner = measuredHome()) owner->pinned_ledger.reset(&at::Stat::reset_accumulated);
  }

  void reset_peak_stats() override {
    native_.reset_peak_stats();
    if (Device* owner = measuredHome()) owner->pinned_ledger.reset(&at::Stat::reset_peak);
  }

  // A lazy clone would replace the context, by which record_event finds the block of a view.
  bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return data.get_deleter() != pinnedDeleter && native_.is_simple_data_ptr(data);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    native_.copy_data(to, from, bytes);
  }

 protected:
  struct PinnedBlock {
    size_t bytes;  // as requested
    bool recorded = false;
  };

  c10::DataPtr allocateInPool(size_t bytes) {
    // An extension may pin before PyTorch has started CUDA, when no device can be opened yet.
    if (bytes == 0 || (!home() && !devices_.initialized())) return native_.allocate(bytes);
    Device& owner = home() ? *home() : chooseHome();

    std::unique_lock lock(books);
    void* ptr = rounded(bytes) == spare_bytes_ ? std::exchange(spare_, nullptr) : nullptr;
    if (!ptr) {
      lock.unlock();
      ptr = take(owner, bytes);
      lock.lock();
    }
    live_.emplace(ptr, PinnedBlock{bytes});
    bool peaked = owner.pinned_ledger.allocated(bytes);
    lock.unlock();
    if (peaked) owner.measureReservedBytes();
    return {ptr, ptr, pinnedDeleter, c10::kCPU};
  }

  at::HostAllocator& native_;
  ska::flat_hash_map<const void*, PinnedBlock> live_;  // under books

 private:
  Device* home() const { return home_.load(std::memory_order_acquire); }

  Device* measuredHome() {
    Device* owner = home();
    if (owner) owner->measureReservedBytes();
    return owner;
  }

  // A DataLoader's thread may have device 0 current in a process that uses only another.
  [[gnu::cold, gnu::noinline]] Device& chooseHome() {
    std::optional<DeviceIndex> started = c10::cuda::getDeviceIndexWithPrimaryContext();
    Device* none = nullptr;
    home_.compare_exchange_strong(
        none, &devices_.device(started ? *started : c10::cuda::current_device()));
    return *home();
  }

  static void* take(Device& owner, size_t bytes) {
    gpupool_ptr at;
    gpupool_status status = library->framework_alloc_pinned(owner.framework, bytes, &at);
    if (status == GPUPOOL_ERR_INVALID_ARGUMENT) runOut(bytes, "No machine has that much");
    if (status == GPUPOOL_ERR_OUT_OF_MEMORY) {
      runOut(bytes, c10::str("gpupool is ", library->last_error()).c_str());
    }
    check(status);
    return reinterpret_cast<void*>(at);
  }

  // The call fails only after a reset, which has freed everything.
  void giveBack(void* ptr) {
    if (ptr) library->framework_free_later(home()->framework, address(ptr));
  }

  // Returns whichever of the two is a block of the pool, or null.
  void* markRecorded(void* context, void* ptr) {
    std::lock_guard lock(books);
    for (void* key : {context, ptr}) {
      if (auto found = live_.find(key); found != live_.end()) {
        found->second.recorded = true;
        return key;
      }
    }
    return nullptr;
  }

  // The class and first words are the native allocator's. Programs take OutOfMemoryError to mean
  // that the device is full.
  [[noreturn, gnu::cold, gnu::noinline]] static void runOut(size_t bytes, const char* why) {
    throw c10::AcceleratorError(
        {__func__, __FILE__, __LINE__}, cudaErrorMemoryAllocation,
        c10::str("CUDA error: out of memory. Tried to pin ",
                 c10::CachingAllocator::format_size(bytes), " of host memory. ", why));
  }

  Devices& devices_;
  std::atomic<Device*> home_ = nullptr;

  // The last small block that was freed with no recorded use, which the pool would reuse at once. A
  // call into the library costs more than all of the native allocator's work for it. Under books.
  static constexpr size_t kMostSpareBytes = 64 << 10;
  void* spare_ = nullptr;
  size_t spare_bytes_ = 0;
};

}  // namespace gpupool
