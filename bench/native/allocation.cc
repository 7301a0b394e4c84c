// Rows A1 to A4 and A7: raw blocks, from every allocator that was linked in.
#include <barrier>
#include <cmath>
#include <filesystem>
#include <future>
#include <map>
#include <numeric>
#include <random>
#include <utility>

#include "allocator.hpp"

namespace {

struct HandleTaken : PoolAllocator {
  explicit HandleTaken(size_t count) : PoolAllocator(count) {
    for (size_t i = 0; i < count; i++) handle(i);
  }
};

Subject own("gpupool", make<PoolAllocator>);
Subject handle_taken("gpupool, handle taken", make<HandleTaken>);

// Churn keeps some blocks live, and replaces a random one at each step. The same seed gives every
// subject the same steps.
class Churn {
 public:
  Churn(Allocator &allocator, size_t live, size_t largest, size_t first_stream = 0, size_t streams = 1)
      : allocator_(allocator), blocks_(live), steps_(std::max<size_t>(live, 1 << 17)) {
    std::mt19937_64 random(seed() + first_stream);
    std::uniform_real_distribution<double> exponent(std::log(256.0), std::log(static_cast<double>(largest)));
    auto size = [&] { return static_cast<uint32_t>(std::exp(exponent(random))); };
    for (size_t i = 0; i < live; i++) {
      Block &block = blocks_[i] = {nullptr, size(), static_cast<uint32_t>(first_stream + i % streams)};
      block.ptr = allocator.alloc(block.bytes, block.stream);
    }
    for (Step &step : steps_) step = {static_cast<uint32_t>(random() % live), size()};
  }
  ~Churn() {
    for (Block &block : blocks_) allocator_.free(block.ptr, block.bytes, block.stream);
  }

  void operator()() {
    if (next_ == steps_.size()) next_ = 0;
    Step step = steps_[next_++];
    Block &block = blocks_[step.victim];
    allocator_.free(block.ptr, block.bytes, block.stream);
    block.ptr = allocator_.alloc(block.bytes = step.bytes, block.stream);
  }

 private:
  static uint64_t seed() {
    const char *given = std::getenv("GPUPOOL_BENCH_SEED");
    return given ? std::stoull(given) : 1;
  }
  struct Block {
    void *ptr;
    uint32_t bytes, stream;
  };
  struct Step {
    uint32_t victim, bytes;
  };
  Allocator &allocator_;
  std::vector<Block> blocks_;
  std::vector<Step> steps_;
  size_t next_ = 0;
};

void churn() {
  for (Subject *subject : Subject::all()) {
    auto allocator = subject->make(1);
    auto start = Clock::now();
    Churn step(*allocator, 1000, 4 * MiB);
    report("first 1,000 blocks", subject->name, "ms", {ns_since(start) / 1e6});
    report("A1 churn", subject->name, "ns", time_steps(20000, std::ref(step)));
    report("A1 churn, 99.9th percentile", subject->name, "ns",
           {quantile(time_steps(1, std::ref(step), [] {}, 50000), 0.999)});
  }
}

void threads() {
  constexpr size_t count = 8;
  for (Subject *subject : Subject::all()) {
    auto allocator = subject->make(count);
    std::barrier together(count);
    std::vector<std::future<std::vector<double>>> runs;
    for (size_t i = 0; i < count; i++) {
      runs.push_back(std::async(std::launch::async, [&, i] {
        allocator->enter_thread();
        Churn step(*allocator, 1000, 4 * MiB, i);
        together.arrive_and_wait();
        // Peers are up to a hundred times slower here, and as many steps would take them minutes.
        return time_steps(subject->ours() ? 20000 : 2000, std::ref(step), [&] { together.arrive_and_wait(); });
      }));
    }
    std::vector<double> times;
    for (auto &run : runs) {
      for (double time : run.get()) times.push_back(time);
    }
    report("A2 churn on 8 threads", subject->name, "ns", times);
  }
}

void one_block() {
  for (Subject *subject : Subject::all()) {
    auto allocator = subject->make(1);
    report("A3 one block", subject->name, "ns",
           time_steps(20000, [&] { allocator->free(allocator->alloc(4 * KiB, 0), 4 * KiB, 0); }));
  }
}

void scale() {
  struct Case {
    const char *row;
    size_t live, streams;
  };
  for (Case c : {Case{"A7 1,000 small blocks", 1000, 1}, Case{"A7 1,000,000 small blocks", 1000000, 1},
                 Case{"A7 1,000 streams", 1000, 1000}}) {
    auto allocator = own.make(c.streams);
    Churn step(*allocator, c.live, 4 * KiB, 0, c.streams);
    report(c.row, own.name, "ns", time_steps(100000, std::ref(step)));
  }
  auto allocator = own.make(1000);
  Churn step(*allocator, 1000, 4 * MiB, 0, 1000);
  report("A7 1,000 streams, blocks to 4 MiB", own.name, "ns", time_steps(10000, std::ref(step)));
}

struct Event {
  bool alloc;
  size_t block, bytes, stream;
};

std::vector<Event> read_trace(const std::string &path) {
  std::unique_ptr<FILE, int (*)(FILE *)> rows(popen(("gzip -dc '" + path + "'").c_str(), "r"), pclose);
  std::vector<Event> events;
  std::map<std::string, size_t> blocks;
  char line[256], op[8], id[64];
  size_t bytes, stream;
  while (std::fgets(line, sizeof line, rows.get())) {
    if (std::sscanf(line, "%7[a-z],%63[^,],%zu,%zu", op, id, &bytes, &stream) != 4 || bytes == 0) continue;
    events.push_back({op[0] == 'a', blocks.try_emplace(id, blocks.size()).first->second, bytes, stream});
  }
  return events;
}

// Returns the time of each call.
std::vector<double> replay(Allocator &allocator, const std::vector<Event> &events) {
  std::vector<void *> ptrs(events.size());
  std::vector<double> times;
  times.reserve(events.size());
  size_t stream = events[0].stream;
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
  for (const Event &event : events) {
    if (void *ptr = std::exchange(ptrs[event.block], nullptr)) allocator.free(ptr, event.bytes, event.stream);
  }
  allocator.synchronize(stream);
  return times;
}

void traces() {
  for (const auto &file : std::filesystem::directory_iterator("bench/traces")) {
    if (file.path().extension() != ".gz") continue;
    std::string name = file.path().stem().stem();
    std::vector<Event> events = read_trace(file.path());
    size_t streams = std::ranges::max(events, {}, &Event::stream).stream + 1;
    for (Subject *subject : Subject::all()) {
      if (subject->ours() && subject != &own) continue;
      auto allocator = subject->make(streams);
      std::vector<double> medians, totals;
      replay(*allocator, events);
      for (int repeat = 0; repeat < 3; repeat++) {
        std::vector<double> times = replay(*allocator, events);
        medians.push_back(quantile(times, 0.5));
        totals.push_back(std::accumulate(times.begin(), times.end(), 0.0) / 1e6);
      }
      report("A4 " + name + ", median call", subject->name, "ns", medians);
      report("A4 " + name + ", total", subject->name, "ms", totals);
    }
  }
}

Group groups[] = {{"churn", churn}, {"threads", threads}, {"one-block", one_block}, {"scale", scale}, {"traces", traces}};

}  // namespace
