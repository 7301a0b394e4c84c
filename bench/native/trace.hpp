// The recorded traces, and their replay on any allocator.
#pragma once

#include <filesystem>
#include <map>
#include <utility>

#include "allocator.hpp"

struct Trace {
  explicit Trace(const std::filesystem::path &path) : name(path.stem().stem()) {
    std::unique_ptr<FILE, int (*)(FILE *)> rows(popen(("gzip -dc '" + path.string() + "'").c_str(), "r"), pclose);
    std::map<std::string, size_t> blocks;
    char line[256], op[8], id[64];
    size_t bytes, stream, live = 0;
    while (std::fgets(line, sizeof line, rows.get())) {
      if (std::sscanf(line, "%7[a-z],%63[^,],%zu,%zu", op, id, &bytes, &stream) != 4 || bytes == 0) continue;
      events.push_back({op[0] == 'a', blocks.try_emplace(id, blocks.size()).first->second, bytes, stream});
      live = events.back().alloc ? live + bytes : live - bytes;
      peak_live = std::max(peak_live, live), streams = std::max(streams, stream + 1);
    }
  }

  static std::vector<Trace> all() {
    std::vector<Trace> traces;
    for (const auto &file : std::filesystem::directory_iterator("bench/traces")) {
      if (file.path().extension() == ".gz") traces.emplace_back(file.path());
    }
    return traces;
  }

  // Returns the time of each call. It leaves nothing allocated, even if the allocator throws.
  std::vector<double> replay(Allocator &allocator) const {
    std::vector<void *> ptrs(events.size());
    std::vector<double> times;
    times.reserve(events.size());
    size_t stream = events[0].stream;
    std::shared_ptr<void> clean_up(nullptr, [&](void *) {
      for (const Event &event : events) {
        if (void *ptr = std::exchange(ptrs[event.block], nullptr)) allocator.free(ptr, event.bytes, event.stream);
      }
      allocator.synchronize(stream);
    });
    for (const Event &event : events) {
      if (event.stream != stream) allocator.synchronize(std::exchange(stream, event.stream));
      void *&ptr = ptrs[event.block];
      auto start = Clock::now();
      if (event.alloc) {
        ptr = allocator.alloc(event.bytes, stream);
      } else {
        allocator.free(std::exchange(ptr, nullptr), event.bytes, stream);
      }
      times.push_back(ns_since(start));
    }
    return times;
  }

  struct Event {
    bool alloc;
    size_t block, bytes, stream;
  };
  std::string name;
  std::vector<Event> events;
  size_t streams = 0, peak_live = 0;
};
