// The calls that feed the history, and the snapshots that show it.
#pragma once

#include "devices.hpp"
#include "history.hpp"

namespace gpupool {

class Recording : public Devices {
 public:
  using Devices::Devices;

  void init(int device_count) override {
    native_.init(device_count);
    history_.init(device_count);
    if (device_count == 0 || std::exchange(tracks_native_, true)) return;
    native_.attachAllocatorTraceTracker([this](const TraceEntry& entry) {
      last_native_device_ = entry.device_;
      history_.addNative(entry);
    });
  }

  // A child may take a snapshot, so no thread is half way through a change when it is forked.
  void lockForFork() { history_.lock(), books.lock(); }
  void unlockAfterFork() { books.unlock(), history_.unlock(); }

  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    History::Writer(history_).attach(std::move(tracker));
  }

  void pushCompileContext(std::string& context) override {
    native_.pushCompileContext(context);
    if (history_.isActive()) Labels::mine().compile_contexts.push_back(context);
  }

  void popCompileContext() override {
    native_.popCompileContext();
    if (auto& contexts = Labels::mine().compile_contexts; !contexts.empty()) contexts.pop_back();
  }

  void setUserMetadata(const std::string& text) override {
    native_.setUserMetadata(Labels::mine().user_metadata = text);
  }

 protected:
  void configureHistory(History::Settings settings, bool clear) {
    settings.max_entries = std::max<size_t>(settings.max_entries, 1);
    eachDevice([](Device& device) { device.measureReservedBytes(); });
    History::Writer history(history_);
    bool starts = settings.enabled && !history.isRecording();
    history.configure(settings, clear);
    if (!starts) return;
    eachDevice(
        [&](Device& device) { history.startSegments(device.index, device.reservedBytes()); });
  }

  // Adds the pools to the native allocator's snapshot.
  SnapshotInfo complete(SnapshotInfo snapshot, MempoolId_t id) {
    auto replaced = std::exchange(snapshot.device_traces, {});
    eachDevice([](Device& device) { device.measureReservedBytes(); });
    History::Writer history(history_);
    if (id == MempoolId_t{0, 0}) {
      eachDevice([&](Device& device) {
        history.describeSegments(device.index, device.reservedBytes(), snapshot);
      });
    }
    for (size_t index = 0; index < replaced.size(); index++) {
      snapshot.device_traces.push_back(history.entries(index));
    }
    eachDevice([&](Device& device) {
      size_t bytes = device.ledger.allocatedBytes();
      history.add(TraceEntry::SNAPSHOT, 0, {bytes, nullptr, device.index, nullptr});
    });
    return snapshot;
  }

  [[gnu::cold, gnu::noinline]] void enterWithHistory(Device& owner, void* ptr, Block block) {
    block.context = history_.gather(RecordContext::STATE);
    int64_t reserved_bytes = owner.measureReservedBytes();
    History::Writer history(history_);
    {
      std::lock_guard lock(books);
      enter(owner, ptr, Block(block));
    }
    history.followSegments(owner.index, reserved_bytes, ptr, block.bytes, block.context);
    history.add(TraceEntry::ALLOC, address(ptr), block);
  }

  [[gnu::cold, gnu::noinline]] void removeWithHistory(void* ptr, Block block) {
    if (Context context = history_.gather(RecordContext::ALL)) block.context = std::move(context);
    History::Writer history(history_);
    {
      std::lock_guard lock(books);
      remove(blocks.find(ptr));
    }
    history.leaveSegments(ptr, block);
    history.add(TraceEntry::FREE_REQUESTED, address(ptr), block);
    history.add(TraceEntry::FREE_COMPLETED, address(ptr), block);
  }

  [[gnu::noinline]] void nativeChanged(Device& device) final {
    device.nativeChanged();
    if (history_.isActive()) History::Writer evicts(history_);
  }

  // A free names no device, but the native allocator has just told its tracker which it was.
  void nativeFreed() {
    if (Device* owner = opened(last_native_device_)) nativeChanged(*owner);
  }

  History history_;

 private:
  static inline thread_local DeviceIndex last_native_device_;
  bool tracks_native_ = false;
};

}  // namespace gpupool
