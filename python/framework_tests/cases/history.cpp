#include <random>

#include "harness.hpp"

using cache::RecordContext;
using Actions = std::vector<TraceEntry::Action>;

// Stands for a Python stack. Where the GIL would be taken, it lets another thread use the
// allocator.
struct Stack : c10::GatheredContext {
  Stack() { takeTheGil(); }
  ~Stack() override { takeTheGil(); }

  static void takeTheGil() {
    static std::atomic<bool> busy;
    if (!contended || busy.exchange(true)) return;
    std::thread([] { take(1); }).join();
    busy = false;
  }

  static inline thread_local int line;
  static inline bool contended;
  const int made_at = line;
};

static int lineOf(const std::shared_ptr<c10::GatheredContext>& context) {
  return context ? static_cast<Stack&>(*context).made_at : -1;
}

struct Recording {
  bool enabled = true;
  RecordContext when = RecordContext::ALL;
  size_t max_entries = 1 << 30;
  bool clear = false;
  std::vector<std::string> skipped;
  cache::CreateContextFn gather = []() -> std::shared_ptr<c10::GatheredContext> {
    return std::make_shared<Stack>();
  };
};

static void record(const Recording& how = {}) {
#if SINCE_TORCH_2(11)
  cache::recordHistory(how.enabled, how.gather, how.max_entries, how.when, how.clear, how.skipped);
#else
  cache::recordHistory(how.enabled, how.gather, how.max_entries, how.when, how.clear);
#endif
}

static bool isOfASegment(const TraceEntry& entry) {
  return entry.action_ >= TraceEntry::SEGMENT_ALLOC && entry.action_ <= TraceEntry::SEGMENT_UNMAP;
}

// The entries about blocks and requests.
static std::vector<TraceEntry> events() {
  std::vector<TraceEntry> found;
  auto snapshot = cache::snapshot();
  for (const TraceEntry& entry : snapshot.device_traces.at(0)) {
    if (!isOfASegment(entry) && entry.action_ != TraceEntry::SNAPSHOT) found.push_back(entry);
  }
  return found;
}

static Actions actions() {
  Actions found;
  for (const TraceEntry& entry : events()) found.push_back(entry.action_);
  return found;
}

static std::map<uintptr_t, cache::BlockInfo> liveBlocks(const cache::SnapshotInfo& snapshot) {
  std::map<uintptr_t, cache::BlockInfo> live;
  for (const auto& segment : snapshot.segments) {
    uintptr_t next = segment.address;
    for (const auto& block : segment.blocks) {
      if (block.active) live[next] = block;
      next += block.size;
    }
    EXPECT_EQ(next - segment.address, segment.total_size);
  }
  return live;
}

// Undoes the entries from the last, as PyTorch's viewer does, which throws if a block lies in no
// segment or an entry finds nothing to undo. Returns what was reserved after each allocation.
static std::vector<int64_t> replayBackwards(const cache::SnapshotInfo& snapshot) {
  std::map<uintptr_t, size_t> segments, blocks;
  for (const auto& segment : snapshot.segments) segments[segment.address] = segment.total_size;
  for (const auto& [start, block] : liveBlocks(snapshot)) blocks[start] = block.requested_size;
  auto around = [&](uintptr_t start, size_t bytes) {
    auto found = segments.upper_bound(start);
    EXPECT(found != segments.begin());
    --found;
    EXPECT(start + bytes <= found->first + found->second);
    return found;
  };
  std::vector<int64_t> reserved;
  const auto& entries = snapshot.device_traces.at(0);
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    uintptr_t start = entry->addr_, end = start + entry->size_;
    if (entry->action_ == TraceEntry::ALLOC) {
      EXPECT(blocks.erase(start));
      int64_t& sum = *reserved.insert(reserved.begin(), 0);
      for (auto [_, bytes] : segments) sum += bytes;
    } else if (entry->action_ == TraceEntry::FREE_COMPLETED) {
      EXPECT(blocks.emplace(start, entry->size_).second);
    } else if (entry->action_ == TraceEntry::SEGMENT_ALLOC ||
               entry->action_ == TraceEntry::SEGMENT_MAP) {
      auto [first, bytes] = *around(start, entry->size_);
      segments.erase(first);
      if (first < start) segments[first] = start - first;
      if (end < first + bytes) segments[end] = first + bytes - end;
    } else if (isOfASegment(*entry)) {
      auto [added, fresh] = segments.emplace(start, entry->size_);
      EXPECT(fresh);
      if (entry->action_ == TraceEntry::SEGMENT_UNMAP) {
        if (auto next = segments.extract(end)) added->second += next.mapped();
        if (auto before = added;
            before != segments.begin() && (--before)->first + before->second == start) {
          before->second += segments.extract(added).mapped();
        }
      }
    }
    for (auto [first, bytes] : blocks) around(first, bytes);
  }
  return reserved;
}

PARITY_CASE(entries_have_their_stacks_in_the_order_of_time) {
  start();
  CUDAStream stream = newStream();
  MemPool pool;
  record();
  EXPECT(cache::isHistoryEnabled());
  int64_t began_us = c10::getTime() / 1000;
  Stack::line = 1;
  DataPtr first = takeOn(stream, 1000);
  uintptr_t address = addressOf(first);
  Stack::line = 2;
  DataPtr second = pool.take(2000);
  Stack::line = 3;
  first.clear();
  Stack::line = 4;
  DataPtr third = take(3000);

  auto all = events();
  EXPECT(actions() == Actions{TraceEntry::ALLOC, TraceEntry::ALLOC, TraceEntry::FREE_REQUESTED,
                              TraceEntry::FREE_COMPLETED, TraceEntry::ALLOC});
  int lines[] = {1, 2, 3, 3, 4}, sizes[] = {1000, 2000, 1000, 1000, 3000};
  for (size_t i = 0; i < all.size(); i++) {
    EXPECT_EQ(lineOf(all[i].context_), lines[i]);
    EXPECT_EQ(all[i].size_, sizes[i]);
    EXPECT(i == 0 || all[i - 1].time_.t_ <= all[i].time_.t_);
    EXPECT(std::abs(all[i].time_.t_ - began_us) < 30'000'000);
  }
  EXPECT(all[0].addr_ == address && all[0].stream_ == stream.stream() &&
         all[1].mempool_ == pool.id);
  auto live = liveBlocks(cache::snapshot());
  EXPECT_EQ(live.size(), 2);
  EXPECT_EQ(lineOf(live.at(addressOf(second)).context_when_allocated), 2);
  EXPECT_EQ(lineOf(live.at(addressOf(third)).context_when_allocated), 4);
  EXPECT_EQ(liveBlocks(cache::snapshot(pool.id)).size(), 1);
}

PARITY_CASE(each_level_of_context_keeps_its_stacks) {
  struct Level {
    RecordContext when;
    int of_block, of_alloc, of_free;
  };
  start();
  for (Level level :
       {Level{RecordContext::NEVER, -1, -1, -1}, Level{RecordContext::STATE, 1, -1, -1},
        Level{RecordContext::ALLOC, 1, 1, 1}, Level{RecordContext::ALL, 1, 1, 2}}) {
    record({.when = level.when, .clear = true});
    Stack::line = 1;
    DataPtr data = take(1);
    EXPECT_EQ(lineOf(liveBlocks(cache::snapshot()).at(addressOf(data)).context_when_allocated),
              level.of_block);
    Stack::line = 2;
    data.clear();
    auto all = events();
    EXPECT_EQ(all.size(), 3);
    EXPECT_EQ(lineOf(all[0].context_), level.of_alloc);
    EXPECT_EQ(lineOf(all[1].context_), level.of_free);
  }
}

PARITY_CASE(the_history_is_one_ring_that_can_be_cleared_and_stopped) {
  start();
  MemPool pool;
  record({.max_entries = 8});
  std::vector<DataPtr> kept;
  for (size_t bytes = 1; bytes <= 100; bytes++)
    kept.push_back(bytes % 2 ? take(bytes) : pool.take(bytes));
  auto ring = cache::snapshot().device_traces.at(0);
  EXPECT_EQ(ring.size(), 8);
  for (size_t i = 0; i < 8; i++) EXPECT_EQ(ring[i].size_, 93 + i);
  TraceEntry last = cache::snapshot().device_traces.at(0).back();
  EXPECT(last.action_ == TraceEntry::SNAPSHOT && last.size_ == 100 * 512);

  record({.max_entries = 8});
  EXPECT(!events().empty());
  record({.clear = true});
  EXPECT(events().empty());
  take(1);
  EXPECT_EQ(events().size(), 3);
  record({.enabled = false});
  take(1);
  EXPECT(!cache::isHistoryEnabled() && cache::snapshot().device_traces.at(0).empty());
}

PARITY_CASE(entries_carry_their_threads_labels) {
  start();
  record();
  std::string graph = "0/1";
  cache::pushCompileContext(graph);
  cache::setUserMetadata("step 7");
  DataPtr labelled = take(1), elsewhere;
  std::thread([&] { elsewhere = take(1); }).join();
  cache::popCompileContext();
  cache::recordAnnotation({{"name", "forward"}});
  DataPtr later = take(1);
  auto all = events();
  EXPECT(all[0].compile_context_ == graph && all[0].user_metadata_ == "step 7");
  EXPECT(all[1].compile_context_ == "N/A" && all[1].user_metadata_.empty());
  EXPECT(all[2].compile_context_ == "N/A" && cache::getUserMetadata() == "step 7");
  EXPECT(cache::snapshot().external_annotations.at(0).metadata_.at("name") == "forward");
}

PARITY_CASE(trackers_hear_of_blocks_with_no_recording) {
  start();
  MemPool pool;
  static std::vector<size_t> sizes;
  cache::attachAllocatorTraceTracker([](const TraceEntry& entry) {
    if (!isOfASegment(entry)) sizes.push_back(entry.size_);
  });
  take(1);
  pool.take(2);
  EXPECT(sizes == std::vector<size_t>{1, 1, 1, 2, 2, 2});
}

// NCCL registers each segment that a tracker hears of.
CASE(trackers_hear_only_of_segments_that_stay_put) {
  start();
  MemPool pool;
  record();
  static std::vector<MempoolId_t> owners;
  cache::attachAllocatorTraceTracker([](const TraceEntry& entry) {
    if (isOfASegment(entry)) owners.push_back(entry.mempool_);
  });
  take(1);
  pool.take(1);
  EXPECT(owners == std::vector{pool.id});
}

PARITY_CASE(running_out_is_an_entry_by_the_time_observers_hear) {
  start();
  limitTo(256 * kMiB);
  record();
  MemPool pool;
  take(200 * kMiB);
  if (on_stock) cache::emptyCache();  // an open MemPool keeps stock from making room
  pool.take(200 * kMiB);
  std::vector<TraceEntry> seen;
  cache::attachOutOfMemoryObserver([&](auto...) { seen = events(); });
  Stack::line = 5;
  errorOf<c10::OutOfMemoryError>([] { take(300 * kMiB); });
  EXPECT_EQ(seen.size(), 7);
  EXPECT(seen[6].action_ == TraceEntry::OOM && seen[6].size_ == 300 * kMiB && seen[6].addr_ > 0);
  EXPECT_EQ(lineOf(seen[6].context_), 5);
}

PARITY_CASE(a_snapshot_replays_to_what_was_reserved_at_each_allocation) {
  start();
  std::mt19937 random(1);
  CUDAStream streams[] = {newStream(), newStream()};
  MemPool pool;
  std::vector<DataPtr> slots(12);
  std::vector<int64_t> reserved;
  auto step = [&] {
    DataPtr& slot = slots[random() % slots.size()];
    slot.clear();
    if (random() % 50 == 0) cache::emptyCache();
    if (random() % 3 == 0) synchronize();
    size_t bytes = 1 + random() % (random() % 2 ? 24 * kMiB : 100000);
    slot = random() % 20 ? takeOn(streams[random() % 2], bytes) : pool.take(bytes % kMiB + 1);
    reserved.push_back(reservedBytes());
  };
  for (int i = 0; i < 20; i++) step();
  for (size_t max_entries : {100000, 100}) {
    record({.max_entries = max_entries});
    reserved.clear();
    for (int i = 0; i < 400; i++) step();
    std::vector<int64_t> replayed = replayBackwards(cache::snapshot());
    EXPECT(max_entries > 100 ? replayed.size() == 400 : replayed.size() > 5);
    EXPECT(std::equal(replayed.rbegin(), replayed.rend(), reserved.rbegin()));
    record({.enabled = false});
  }
}

CASE(segments_add_up_to_what_is_reserved_with_no_recording) {
  start();
  gpupool_pool pool;
  gpupool_ptr another_librarys;
  EXPECT(!gpupool_default_pool("cuda:0", &pool));
  DataPtr small = take(1), large = take(5 * kMiB);
  EXPECT(!gpupool_pool_alloc_raw(pool, 40 * kMiB, nullptr, &another_librarys));
  auto snapshot = cache::snapshot();
  size_t total = 0, allocated = 0;
  for (const auto& segment : snapshot.segments)
    total += segment.total_size, allocated += segment.allocated_size;
  EXPECT_EQ(total, reservedBytes());
  EXPECT_EQ(allocated, allocatedBytes());
  auto live = liveBlocks(snapshot);
  EXPECT(live.size() == 2 && live.count(addressOf(small)) &&
         live.at(addressOf(large)).requested_size == 5 * kMiB);
}

CASE(stacks_are_made_and_destroyed_with_no_lock_held) {
  start();
  record({.max_entries = 4});
  Stack::contended = true;
  for (int i = 0; i < 20; i++) take(i * kMiB);
  DataPtr survivor = take(1);
  EXPECT(!events().empty());
  record({.enabled = false});
  survivor.clear();
  EXPECT_EQ(allocatedBytes(), 0);
}

CASE(snapshots_stay_whole_while_threads_allocate_and_recording_restarts) {
  start();
  std::atomic<bool> done = false;
  std::atomic<int> rounds = 0;
  auto churn = [&](int seed) {
    std::mt19937 random(seed);
    CUDAStreamGuard guard(newStream());
    for (DataPtr slots[4]; !done; rounds++) slots[random() % 4] = take(1 + random() % (3 * kMiB));
  };
  std::thread first(churn, 1), second(churn, 2);
  for (int i = 0; i < 40; i++) {
    record({.max_entries = 300});
    for (int until = rounds + 20; rounds < until;) std::this_thread::yield();
    EXPECT(!replayBackwards(cache::snapshot()).empty());
    record({.enabled = false});
  }
  done = true;
  first.join();
  second.join();
  EXPECT_EQ(allocatedBytes(), 0);
}

CASE(a_forked_child_takes_a_snapshot_whatever_other_threads_were_doing) {
  start();
  record({.max_entries = 100});
  DataPtr inherited = take(kMiB);
  std::atomic<bool> done = false;
  std::atomic<int> rounds = 0;
  std::thread churn([&] {
    for (; !done; rounds++) take(1);
  });
  for (int i = 0; i < 50; i++) {
    for (int until = rounds + 20; rounds < until;) std::this_thread::yield();
    EXPECT(succeedsInAChild(
        [&] { EXPECT(liveBlocks(cache::snapshot()).count(addressOf(inherited))); }));
  }
  done = true;
  churn.join();
}

PARITY_CASE(a_segment_has_the_stack_that_brought_it_in) {
  start();
  record();
  Stack::line = 1;
  uintptr_t first = addressOf(take(32 * kMiB));
  Stack::line = 2;
  DataPtr second = take(32 * kMiB);
  auto segment = cache::snapshot().segments.at(0);
  EXPECT(segment.address == first && addressOf(second) == first);
  EXPECT_EQ(lineOf(segment.context_when_allocated), 1);
}

// Each round makes pages come and go. The thread's own clock leaves out other processes' work.
CASE(recording_costs_no_more_with_many_live_blocks) {
  start();
  std::vector<DataPtr> live(100000);
  for (DataPtr& each : live) each = take(1);
  auto bestRoundNs = [] {
    auto now = [] {
      timespec time;
      clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
      return time.tv_sec * 1'000'000'000 + time.tv_nsec;
    };
    int64_t best = INT64_MAX;
    for (int i = 0; i < 20; i++) {
      int64_t began = now();
      take(32 * kMiB);
      cache::emptyCache();
      best = std::min(best, now() - began);
    }
    return best;
  };
  int64_t unrecorded_ns = bestRoundNs();
  record();
  EXPECT(bestRoundNs() < 3 * unrecorded_ns + 1'000'000);
}

CASE(a_tracker_that_throws_at_a_free_loses_neither_the_process_nor_the_block) {
  start();
  DataPtr data = take(kMiB);
  cache::attachAllocatorTraceTracker([](const TraceEntry&) { throw std::runtime_error("broken"); });
  struct Warnings : c10::WarningHandler {
    void process(const c10::Warning& warning) override { heard += warning.msg(); }
    std::string heard;
  } warnings;
  c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  data.clear();
  EXPECT_WORDS(warnings.heard, "broken");
  EXPECT_EQ(poolStats().live_bytes, 0);
}

CASE(a_stack_that_cannot_be_gathered_loses_no_block) {
  start();
  record({.gather = []() -> std::shared_ptr<c10::GatheredContext> { throw std::bad_alloc(); }});
  take(1);
  EXPECT_EQ(events().size(), 3);
  EXPECT_EQ(poolStats().live_bytes, 0);
}

CASE(a_static_tensor_dies_after_its_threads_labels) {
  static DataPtr survivor;
  start();
  record();
  cache::setUserMetadata(std::string(1 << 20, 'x'));
  survivor = take(1);
  EXPECT_EQ(events().at(0).user_metadata_.size(), 1 << 20);
}

#if SINCE_TORCH_2(11)
PARITY_CASE(actions_can_be_skipped) {
  start();
  record({.skipped = {"free_requested"}});
  take(1);
  EXPECT(actions() == Actions{TraceEntry::ALLOC, TraceEntry::FREE_COMPLETED});
  EXPECT(cache::snapshot({0, 0}, false).device_traces.empty());
  EXPECT_WORDS(errorOf([] { record({.skipped = {"nonsense"}}); }), "nonsense");
}
#endif

#if SINCE_TORCH_2(12)
PARITY_CASE(a_pointer_leads_to_its_stack) {
  start();
  MemPool pool;
  DataPtr older = take(1);
  record();
  Stack::line = 1;
  DataPtr plain = take(1);
  Stack::line = 2;
  DataPtr diverted = pool.take(1);
  EXPECT_EQ(lineOf(cache::getContextForPointer(older.get())), -1);
  EXPECT_EQ(lineOf(cache::getContextForPointer(plain.get())), 1);
  EXPECT_EQ(lineOf(cache::getContextForPointer(diverted.get())), 2);
}
#endif

#if SINCE_TORCH_2(14)
PARITY_CASE(a_block_can_be_annotated_later) {
  start();
  MemPool pool;
  DataPtr both[] = {take(1000), pool.take(1000)};
  EXPECT(cache::get()->supportsUserMetadata());
  record({.when = RecordContext::ALLOC});
  Stack::line = 3;
  for (const DataPtr& data : both) {
    cache::annotateMemory(data.get(), "saved");
    TraceEntry entry = events().back();
    EXPECT(entry.action_ == TraceEntry::ANNOTATE && entry.addr_ == addressOf(data) &&
           entry.user_metadata_ == "saved");
    EXPECT_EQ(entry.size_, 1000);
    EXPECT_EQ(lineOf(entry.context_), 3);
  }
  EXPECT_WORDS(errorOf([&] { cache::annotateMemory(&pool, "saved"); }), "no live allocation");
}
#endif
