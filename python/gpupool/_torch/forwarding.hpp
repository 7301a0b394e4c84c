// The calls that concern only the native allocator: its private pools and its settings.
#pragma once

#include "blocks.hpp"

namespace gpupool {

class Forwarding : public CUDAAllocator {
 public:
  explicit Forwarding(CUDAAllocator& native) : native_(native) {}

  bool initialized() override { return native_.initialized(); }
  void enable(bool value) override { native_.enable(enabled_ = value); }
  bool isEnabled() const override { return enabled_; }
  bool isHistoryEnabled() override { return native_.isHistoryEnabled(); }
  std::string getUserMetadata() override { return native_.getUserMetadata(); }
  void setNoSplit(DeviceIndex index, MempoolId_t id) override { native_.setNoSplit(index, id); }

  int getPoolUseCount(DeviceIndex index, MempoolId_t id) override {
    return native_.getPoolUseCount(index, id);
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

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& notes) override {
    native_.recordAnnotation(notes);
  }

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    return native_.getMemoryInfo(index);
  }

  bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return native_.is_simple_data_ptr(data);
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
