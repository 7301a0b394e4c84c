// Rows A1 to A4 and A7: raw blocks, from every allocator that was linked in.
#include <cmath>
#include <numeric>
#include <random>

#include "trace.hpp"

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
  for (Subject *subject : Subject::all()) {
    auto allocator = subject->make(kThreads);
    report("A2 churn on 8 threads", subject->name, "ns", on_threads([&](size_t thread, auto meet) {
             allocator->enter_thread();
             Churn step(*allocator, 1000, 4 * MiB, thread);
             meet();
             // Peers are up to a hundred times slower here, and as many steps would take them minutes.
             return time_steps(subject->ours() ? 20000 : 2000, std::ref(step), meet);
           }));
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

void traces() {
  constexpr double mapping_ns = 10000;  // no call takes this long unless it maps or unmaps memory
  for (const Trace &trace : Trace::all()) {
    for (Subject *subject : Subject::all()) {
      if (subject->ours() && subject != &own) continue;
      auto allocator = subject->make(trace.streams);
      std::vector<double> medians, tails, totals, mapping;
      trace.replay(*allocator);
      for (int repeat = 0; repeat < 3; repeat++) {
        std::vector<double> times = trace.replay(*allocator);
        medians.push_back(quantile(times, 0.5));
        tails.push_back(quantile(times, 0.999));
        totals.push_back(std::accumulate(times.begin(), times.end(), 0.0) / 1e6);
        std::erase_if(times, [&](double time) { return time < mapping_ns; });
        mapping.push_back(std::accumulate(times.begin(), times.end(), 0.0) / 1e6);
      }
      std::string row = "A4 " + trace.name;
      report(row + ", median call", subject->name, "ns", medians);
      report(row + ", 99.9th percentile", subject->name, "ns", tails);
      report(row + ", total", subject->name, "ms", totals);
      if (subject->ours()) report(row + ", in page moves", subject->name, "ms", mapping);
    }
  }
}

Group groups[] = {{"churn", churn}, {"threads", threads}, {"one-block", one_block}, {"scale", scale}, {"traces", traces}};

}  // namespace
