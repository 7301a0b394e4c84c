// The calls that concern a whole device: its figures, its limit, its private pools and its peers.
#pragma once

#include "device.hpp"
#include "forwarding.hpp"

namespace gpupool {

class Devices : public Forwarding {
 public:
  using Forwarding::Forwarding;

  void cacheInfo(DeviceIndex index, size_t* largest) override {
    int64_t available;
    gpupool_stats stats{sizeof stats};
    gpupool_pool pool = device(index).pool;
    check(library->pool_available(pool, &available));
    check(library->pool_get_stats(pool, &stats));
    *largest = std::max<size_t>(*largest, std::max(available, stats.cached_bytes));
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
    if (!known) return native;
    known->measureReservedBytes();
    return known->ledger.read(native);
  }

  void resetAccumulatedStats(DeviceIndex index) override {
    native_.resetAccumulatedStats(index);
    if (Device* known = opened(index)) known->ledger.resetAccumulated();
  }

  void resetPeakStats(DeviceIndex index) override {
    native_.resetPeakStats(index);
    if (Device* known = opened(index)) {
      known->measureReservedBytes();  // the pool's peak of pinned memory is about to go too
      library->pool_reset_peaks(known->pool);  // fails only after a reset or a fork
      known->ledger.resetPeaks();
    }
  }

  void beginAllocateToPool(DeviceIndex index, MempoolId_t id, Filter filter) override {
    Diversions& diversions = device(index).diversions;
    diversions.showOwnCaptures();
    native_.beginAllocateToPool(index, id, filter);
    try {
      diversions.begin(id, std::move(filter));
    } catch (const c10::Error&) {
      native_.endAllocateToPool(index, id);
      native_.releasePool(index, id);
      throw;
    }
  }

  void endAllocateToPool(DeviceIndex index, MempoolId_t id) override {
    if (forked) return;
    device(index).diversions.end(id);
    native_.endAllocateToPool(index, id);
  }

  void releasePool(DeviceIndex index, MempoolId_t id) override {
    if (forked) return;
    if (Device* known = opened(index); known && known->diversions.any()) {
      if (native_.getPoolUseCount(index, id) == 1) known->diversions.endCapturesInto(id);
      known->diversions.showOwnCaptures();
    }
    native_.releasePool(index, id);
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

  // A pool is opened only when it is needed, since that creates the device's context.
  Device& device(DeviceIndex index) {
    Device* known = opened(index);
    return known ? *known : open(index);
  }

 protected:
  Device* opened(DeviceIndex index) { return devices_.at(index); }

  template <typename Visit>
  void eachDevice(Visit visit) {
    for (Device* device : devices_) {
      if (device) visit(*device);
    }
  }

  // Follows every call that may have changed the native allocator.
  virtual void nativeChanged(Device& device) = 0;

  void emptyNativeCache(MempoolId_t id) {
    native_.emptyCache(id);
    eachDevice([&](Device& device) { nativeChanged(device); });
  }

  // The caller of these two holds books.
  static void enter(Device& owner, void* ptr, Block&& block) {
    owner.ledger.allocated(block.bytes);
    blocks.emplace(ptr, std::move(block));
  }

  Block remove(decltype(blocks.begin()) found) {
    Block block = std::move(found->second);
    blocks.erase(found);
    opened(block.device)->ledger.freed(block.bytes);
    return block;
  }

 private:
  [[gnu::cold, gnu::noinline]] Device& open(DeviceIndex index) {
    std::lock_guard lock(opening_);
    if (Device* known = opened(index)) return *known;
    auto fresh = std::make_unique<Device>(index, native_);
    gpupool_subscription forever;
    check(library->pool_on_pressure(fresh->pool, relieve, this, nullptr, &forever));
    devices_.at(index) = fresh.get();
    return *fresh.release();
  }

  // Called when a pool is short, whichever library is asking it.
  static void relieve(void* allocator, int64_t) {
    auto& self = *static_cast<Devices*>(allocator);
    bool capturing = false, holding = false;
    self.eachDevice([&](Device& device) {
      capturing |= device.diversions.mayBeCapturing();
      holding |= device.nativeReservedBytes() > 0;
    });
    if (capturing || !holding) return;  // cudaFree would break a capture
    try {
      self.emptyNativeCache({0, 0});
    } catch (const std::exception& error) {
      TORCH_WARN("gpupool could not free PyTorch's idle memory: ", error.what());
    }
  }

  std::array<std::atomic<Device*>, C10_COMPILE_TIME_MAX_GPUS> devices_{};
  std::mutex opening_;
};

}  // namespace gpupool
