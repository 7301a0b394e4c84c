// The calls that concern only the native allocator: its private pools and its settings.
#pragma once

#include "device.hpp"

namespace gpupool {

using namespace c10::cuda::CUDACachingAllocator;

class Forwarding : public CUDAAllocator {
 public:
  explicit Forwarding(CUDAAllocator& native) : native_(native) {}

  void init(int device_count) override { native_.init(device_count); }
  bool initialized() override { return native_.initialized(); }
  void enable(bool value) override { native_.enable(enabled_ = value); }
  bool isEnabled() const override { return enabled_; }
  bool isHistoryEnabled() override { return native_.isHistoryEnabled(); }
  void pushCompileContext(std::string& context) override { native_.pushCompileContext(context); }
  void popCompileContext() override { native_.popCompileContext(); }
  void setUserMetadata(const std::string& text) override { native_.setUserMetadata(text); }
  std::string getUserMetadata() override { return native_.getUserMetadata(); }
  void releasePool(DeviceIndex index, MempoolId_t id) override { native_.releasePool(index, id); }
  void setNoSplit(DeviceIndex index, MempoolId_t id) override { native_.setNoSplit(index, id); }

  int getPoolUseCount(DeviceIndex index, MempoolId_t id) override {
    return native_.getPoolUseCount(index, id);
  }

  void createOrIncrefPool(DeviceIndex index, MempoolId_t id,
                          std::shared_ptr<CUDAAllocator> source) override {
    native_.createOrIncrefPool(index, id, std::move(source));
  }

  void setUseOnOOM(DeviceIndex index, MempoolId_t id, bool use) override {
    if (use) TORCH_WARN("gpupool does not borrow from a MemPool: only other private pools will.");
    native_.setUseOnOOM(index, id, use);
  }

  bool checkPoolLiveAllocations(DeviceIndex index, MempoolId_t id,
                                const std::unordered_set<void*>& expected) override {
    return native_.checkPoolLiveAllocations(index, id, expected);
  }

  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex index, MempoolId_t id) override {
    return native_.getCheckpointState(index, id);
  }

  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex index) override {
    return native_.getExpandableSegmentSizes(index);
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return native_.getIpcDevPtr(std::move(handle));
  }

  void recordHistory(bool enabled, CreateContextFn recorder, size_t max_entries, RecordContext when,
                     bool clear, const std::vector<std::string>& skipped) override {
    if (enabled) {
      TORCH_WARN("Under gpupool, PyTorch's memory history covers only CUDA graphs and MemPools. "
                 "Set GPUPOOL_TRACE=FILE to record all other allocations.");
    }
    native_.recordHistory(enabled, recorder, max_entries, when, clear, skipped);
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& notes) override {
    native_.recordAnnotation(notes);
  }

  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    native_.attachAllocatorTraceTracker(std::move(tracker));
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    native_.copy_data(to, from, bytes);
  }

 protected:
  CUDAAllocator& native_;

 private:
  std::atomic<bool> enabled_ = native_.isEnabled();  // asked at each allocation
};

}  // namespace gpupool
