// What torch.cuda.memory._record_memory_history records: one ring of entries for each device.
//
// The native allocator hands over its entries as they happen, so they lie in order among the
// pool's. Locks are taken in this order: the native allocator's, the history's, books. While the
// history is active, the table of blocks changes only under its lock, which keeps the two in step.
#pragma once

#include <c10/util/ApproximateClock.h>

#include <bitset>
#include <deque>

#include "segments.hpp"

namespace gpupool {

// What a thread has asked to have written on its entries.
struct Labels {
  std::vector<std::string> compile_contexts;
  std::string user_metadata;

  static Labels& mine() {
    thread_local Labels labels;
    return *(set = &labels);
  }

  // Static tensors die after the main thread's locals.
  ~Labels() { set = nullptr; }
  static inline thread_local Labels* set;
};

class History {
  struct Log {
    std::deque<TraceEntry> ring;
    Segments segments;
  };

 public:
  using Action = TraceEntry::Action;

  struct Settings {
    bool enabled = false;
    CreateContextFn recorder = nullptr;
    size_t max_entries = 1;
    RecordContext when = RecordContext::NEVER;
    std::bitset<32> skipped;  // by action
  };

  // Holds the lock. Entries that fall out of the rings meanwhile are destroyed after it is
  // released.
  class Writer {
   public:
    explicit Writer(History& history) : history_(history), lock_(history.mutex_) {}

    ~Writer() {
      for (Log& log : history_.logs_) evict(log, history_.settings_.max_entries);
    }

    void configure(const Settings& settings, bool clear) {
      history_.settings_ = settings;
      history_.settingsChanged();
      if (settings.enabled && !clear) return;
      for (Log& log : history_.logs_) evict(log, 0);
    }

    void attach(AllocatorTraceTracker tracker) {
      history_.trackers_.push_back(std::move(tracker));
      history_.settingsChanged();
    }

    bool isRecording() const { return history_.settings_.enabled; }

    // The segments are followed only while recording, so this comes whenever that starts.
    void startSegments(DeviceIndex device, size_t reserved_bytes) {
      history_.logs_.at(device).segments = Segments(liveBlocks(device), reserved_bytes);
    }

    // Trackers hear of no segment, because they take one for memory that stays at its address.
    void followSegments(DeviceIndex device, size_t reserved_bytes, const void* ptr = nullptr,
                        size_t bytes = 0, const Context& context = nullptr) {
      if (!isRecording()) return;
      history_.logs_.at(device).segments.follow(
          reserved_bytes, address(ptr), bytes, context,
          [&](Action action, uintptr_t at, size_t size) {
            history_.keep(entry(action, at, {size, nullptr, device, context}));
          });
    }

    void leaveSegments(const void* ptr, const Block& block) {
      if (isRecording()) history_.logs_.at(block.device).segments.leave(address(ptr), block.bytes);
    }

    TraceEntry entry(Action action, uintptr_t at, const Block& block) const {
      const Labels* labels = Labels::set;
      bool compiling = labels && !labels->compile_contexts.empty();
      return TraceEntry(
          action, block.device, at, block.bytes, block.stream, {0, 0}, c10::getApproximateTime(),
          history_.settings_.when >= RecordContext::ALLOC ? block.context : nullptr,
          compiling ? labels->compile_contexts.back() : "N/A", labels ? labels->user_metadata : "");
    }

    void add(const TraceEntry& entry) { history_.add(entry); }
    void add(Action action, uintptr_t at, const Block& block) { add(entry(action, at, block)); }

    void describeSegments(DeviceIndex device, size_t reserved_bytes, SnapshotInfo& snapshot) {
      followSegments(device, reserved_bytes);
      const LiveBlocks& live = copies_.emplace_back(liveBlocks(device));
      Segments segments =
          isRecording() ? history_.logs_.at(device).segments : Segments(live, reserved_bytes);
      segments.describe(device, live, snapshot.segments);
    }

    std::vector<TraceEntry> entries(DeviceIndex device) {
      Log& log = history_.logs_.at(device);
      evict(log, history_.settings_.max_entries);
      return {log.ring.begin(), log.ring.end()};
    }

   private:
    void evict(Log& log, size_t keep) {
      for (; log.ring.size() > keep; log.ring.pop_front()) {
        if (Context& context = log.ring.front().context_) evicted_.push_back(std::move(context));
      }
    }

    History& history_;
    std::vector<Context> evicted_;
    std::vector<LiveBlocks> copies_;  // which may hold the last reference to a context
    std::lock_guard<std::mutex> lock_;
  };

  // Whether anything is recorded or tracked. Ask under books, so that no block slips past a start.
  bool isActive() const { return active_.load(std::memory_order_relaxed); }

  // A stack that cannot be had is no reason to lose the block that is changing hands.
  Context gather(RecordContext least) const try {
    CreateContextFn recorder = recorder_;
    return recorder && when_ >= least ? recorder() : nullptr;
  } catch (const std::exception&) {
    return nullptr;
  }

  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

  void init(int device_count) {
    std::lock_guard lock(mutex_);
    logs_.resize(std::max<size_t>(logs_.size(), device_count));
  }

  // It is called under the native allocator's lock, so it leaves evicting to the next Writer.
  void addNative(const TraceEntry& entry) {
    // These two would tell only the native allocator's side, so the adapter makes its own.
    if (entry.action_ == TraceEntry::OOM || entry.action_ == TraceEntry::SNAPSHOT) return;
    if (!isActive()) return;
    std::lock_guard lock(mutex_);
    add(entry);
  }

 private:
  void settingsChanged() {
    recorder_ = settings_.enabled ? settings_.recorder : nullptr;
    when_ = settings_.when;
    active_ = settings_.enabled || !trackers_.empty();
  }

  void add(const TraceEntry& entry) {
    for (const auto& tracker : trackers_) tracker(entry);
    keep(entry);
  }

  void keep(const TraceEntry& entry) {
    if (!settings_.enabled || settings_.skipped[entry.action_]) return;
    logs_.at(entry.device_).ring.emplace_back(entry).time_.t_ = c10::getTime() / 1000;
  }

  std::atomic<bool> active_ = false;
  std::atomic<CreateContextFn> recorder_ = nullptr;
  std::atomic<RecordContext> when_ = RecordContext::NEVER;
  std::mutex mutex_;
  Settings settings_;
  std::vector<AllocatorTraceTracker> trackers_;
  std::deque<Log> logs_;  // by device
};

}  // namespace gpupool
