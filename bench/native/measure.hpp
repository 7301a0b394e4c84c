// Timing, and the one line of JSON in which every benchmark reports.
#pragma once

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <functional>
#include <future>
#include <stdexcept>
#include <string>
#include <vector>

#include "gpupool.h"

using Clock = std::chrono::steady_clock;
constexpr size_t KiB = 1 << 10, MiB = 1 << 20, GiB = 1 << 30;
constexpr int kRepeats = 9;

inline void ok(gpupool_status status) {
  if (status != GPUPOOL_OK) throw std::runtime_error(gpupool_last_error());
}

inline double ns_since(Clock::time_point start) {
  return std::chrono::duration<double, std::nano>(Clock::now() - start).count();
}

inline double quantile(std::vector<double> values, double q) {
  auto nth = values.begin() + static_cast<ptrdiff_t>(q * static_cast<double>(values.size() - 1));
  std::nth_element(values.begin(), nth, values.end());
  return *nth;
}

inline void report(const std::string &row, const std::string &subject, const char *unit,
                   const std::vector<double> &values) {
  std::printf(R"({"row":"%s","interface":"C","subject":"%s","unit":"%s","median":%.5g,"min":%.5g,"max":%.5g})"
              "\n",
              row.c_str(), subject.c_str(), unit, quantile(values, 0.5), quantile(values, 0), quantile(values, 1));
  std::fflush(stdout);
}

// Returns the nanoseconds per step of each repeat, after one to warm up. Settle is not timed.
template <class Step>
std::vector<double> time_steps(size_t steps, Step step, const std::function<void()> &settle = [] {},
                               int repeats = kRepeats) {
  std::vector<double> times;
  for (int repeat = -1; repeat < repeats; repeat++) {
    auto start = Clock::now();
    for (size_t i = 0; i < steps; i++) step();
    if (repeat >= 0) times.push_back(ns_since(start) / static_cast<double>(steps));
    settle();
  }
  return times;
}

constexpr size_t kThreads = 8;

// Returns the times of all threads. Each gets its number, and a call that waits for the others.
template <class Run>
std::vector<double> on_threads(Run run) {
  std::barrier together(kThreads);
  std::function<void()> meet = [&] { together.arrive_and_wait(); };
  std::vector<std::future<std::vector<double>>> runs;
  for (size_t i = 0; i < kThreads; i++) runs.push_back(std::async(std::launch::async, run, i, meet));
  std::vector<double> times;
  for (auto &thread : runs) {
    for (double time : thread.get()) times.push_back(time);
  }
  return times;
}

inline std::vector<double> as_bandwidth(size_t bytes, std::vector<double> times) {
  for (double &t : times) t = static_cast<double>(bytes) / t;
  return times;
}

inline std::string size_name(size_t bytes) {
  return bytes >= MiB   ? std::to_string(bytes / MiB) + " MiB"
         : bytes >= KiB ? std::to_string(bytes / KiB) + " KiB"
                        : std::to_string(bytes) + " B";
}

// A Group is some rows that run together. Defining one at file scope adds it to the program.
struct Group {
  Group(const char *name, void (*run)()) : name(name), run(run) { all().push_back(this); }
  static std::vector<Group *> &all() {
    static std::vector<Group *> groups;
    return groups;
  }
  std::string name;
  void (*run)();
};

// A pool with default settings on the device under test, and its streams.
struct Pool {
  explicit Pool(size_t stream_count) : streams(stream_count) {
    const char *device = std::getenv("GPUPOOL_TEST_DEVICE");
    ok(gpupool_open(device ? device : "auto", nullptr, &pool));
    for (auto &stream : streams) ok(gpupool_pool_new_stream(pool, &stream));
  }
  Pool(const Pool &) = delete;
  ~Pool() { gpupool_pool_close(pool); }

  gpupool_buffer alloc(size_t bytes, gpupool_memory memory = GPUPOOL_MEMORY_DEVICE) const {
    gpupool_buffer_options options = {sizeof options, memory, nullptr};
    gpupool_buffer buffer;
    ok(gpupool_pool_alloc(pool, static_cast<int64_t>(bytes), 1, streams[0], &options, &buffer));
    return buffer;
  }
  // Whoever launches work takes the handle, after which the pool watches the stream for captures.
  uintptr_t handle(size_t stream) const {
    uintptr_t handle;
    ok(gpupool_stream_handle(streams[stream], &handle));
    return handle;
  }
  void synchronize() const {
    for (auto stream : streams) ok(gpupool_stream_synchronize(stream));
  }

  gpupool_pool pool;
  std::vector<gpupool_stream> streams;
};
