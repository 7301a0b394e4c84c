// One pool's memory in the terms of a snapshot, where every block lies in a segment and the
// segments add up to what is reserved.
//
// A pool has pages that move, and tells only how many. So a segment here is a run of pages that
// PyTorch's blocks have touched. The rest, which is idle or another library's, is one more segment
// at an address that no memory has. No segment names a stream, since streams share pages.
#pragma once

#include <algorithm>
#include <map>
#include <set>

#include "blocks.hpp"

namespace gpupool {

// One device's live blocks, by address.
using LiveBlocks = std::map<uintptr_t, Block>;

inline LiveBlocks liveBlocks(DeviceIndex device) {
  LiveBlocks live;
  std::lock_guard lock(books);
  for (const auto& [ptr, block] : blocks) {
    if (block.device == device) live.emplace(address(ptr), block);
  }
  return live;
}

class Segments {
 public:
  using Report = std::function<void(TraceEntry::Action, uintptr_t start, size_t bytes)>;

  Segments() = default;
  Segments(const LiveBlocks& live, size_t reserved_bytes) {
    for (const auto& [start, block] : live) enter(start, block.bytes, block.context);
    rest_bytes_ = restOf(reserved_bytes);
  }

  // Takes in what the pool holds now, and a new block if there are bytes. It reports each change.
  void follow(size_t reserved_bytes, uintptr_t start, size_t bytes, const Context& context,
              const Report& report) {
    Addresses added = enter(start, bytes, context);
    // Some idle pages have moved or gone. Nothing says which, so they all join the rest.
    if (pages_.size() * kPageBytes > reserved_bytes) {
      eachRun({idle_.begin(), idle_.end()},
              [&](uintptr_t at, size_t size) { report(TraceEntry::SEGMENT_UNMAP, at, size); });
      for (uintptr_t page : std::exchange(idle_, {})) pages_.erase(page);
    }
    // Shrinking comes first, so that the sum never passes what is reserved.
    size_t rest = restOf(reserved_bytes);
    size_t before = std::exchange(rest_bytes_, rest);
    if (rest < before) report(TraceEntry::SEGMENT_UNMAP, kRestAddress + rest, before - rest);
    eachRun(added, [&](uintptr_t at, size_t size) { report(TraceEntry::SEGMENT_MAP, at, size); });
    if (rest > before) report(TraceEntry::SEGMENT_MAP, kRestAddress + before, rest - before);
  }

  void leave(uintptr_t start, size_t bytes) {
    for (uintptr_t page = pageOf(start); page < start + bytes; page += kPageBytes) {
      if (--pages_.at(page).live_blocks == 0) idle_.insert(page);
    }
  }

  void describe(DeviceIndex device, const LiveBlocks& live, std::vector<SegmentInfo>& all) const {
    auto add = [&](uintptr_t start, size_t bytes) {
      SegmentInfo& segment = all.emplace_back();
      segment.device = device;
      segment.address = start;
      segment.total_size = bytes;
      segment.is_large = true;
      if (pages_.count(start)) segment.context_when_allocated = pages_.at(start).context.lock();
      fill(segment, live);
    };
    Addresses pages;
    for (const auto& page : pages_) pages.push_back(page.first);
    eachRun(pages, add);
    if (rest_bytes_) add(kRestAddress, rest_bytes_);
  }

 private:
  using Addresses = std::vector<uintptr_t>;  // of pages, in order

  struct Page {
    size_t live_blocks;
    // That of the block that brought it in. It is weak, because pages go under a lock.
    Context::weak_type context;
  };

  static constexpr size_t kPageBytes = 2 << 20;  // the least that a pool maps, whatever its pages
  static constexpr uintptr_t kRestAddress = uintptr_t{1} << 48;

  static uintptr_t pageOf(uintptr_t at) { return at - at % kPageBytes; }

  size_t restOf(size_t reserved_bytes) const {
    return reserved_bytes - std::min(reserved_bytes, pages_.size() * kPageBytes);
  }

  // Returns the pages that are new.
  Addresses enter(uintptr_t start, size_t bytes, const Context& context) {
    Addresses added;
    for (uintptr_t page = pageOf(start); page < start + bytes; page += kPageBytes) {
      auto [found, fresh] = pages_.try_emplace(page, Page{0, context});
      if (fresh) added.push_back(page);
      if (found->second.live_blocks++ == 0) idle_.erase(page);
    }
    return added;
  }

  template <typename Visit>
  static void eachRun(const Addresses& pages, Visit visit) {
    for (size_t first = 0, end = 1; first < pages.size(); end++) {
      if (end < pages.size() && pages[end] == pages[end - 1] + kPageBytes) continue;
      visit(pages[first], (end - first) * kPageBytes);
      first = end;
    }
  }

  static void fill(SegmentInfo& segment, const LiveBlocks& live) {
    uintptr_t next = segment.address, end = next + segment.total_size;
    auto addGap = [&](uintptr_t to) {
      if (to > next) segment.blocks.emplace_back().size = to - next;
    };
    for (auto it = live.lower_bound(next); it != live.end() && it->first < end; ++it) {
      const auto& [start, block] = *it;
      addGap(start);
      BlockInfo& info = segment.blocks.emplace_back();
      info.size = rounded(block.bytes);
      info.requested_size = block.bytes;
      info.allocated = info.active = true;
      info.context_when_allocated = block.context;
      segment.requested_size += block.bytes;
      segment.active_size = segment.allocated_size += info.size;
      next = start + info.size;
    }
    addGap(end);
  }

  std::map<uintptr_t, Page> pages_;
  std::set<uintptr_t> idle_;  // those with no live block
  size_t rest_bytes_ = 0;
};

}  // namespace gpupool
