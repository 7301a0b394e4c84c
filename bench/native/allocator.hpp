// The one interface through which gpupool and each of its peers are timed.
#pragma once

#include <memory>

#include "measure.hpp"

struct Allocator {
  virtual ~Allocator() = default;
  virtual void *alloc(size_t bytes, size_t stream) = 0;
  virtual void free(void *ptr, size_t bytes, size_t stream) = 0;
  virtual void synchronize(size_t stream) = 0;
  // Readies a new thread for calls.
  virtual void enter_thread() {}
};

// Defining a Subject at file scope enters an allocator in every allocation benchmark.
struct Subject {
  using Make = std::unique_ptr<Allocator> (*)(size_t streams);
  Subject(const char *name, Make make) : name(name), make(make) { all().push_back(this); }
  static std::vector<Subject *> &all() {
    static std::vector<Subject *> subjects;
    return subjects;
  }
  bool ours() const { return name.rfind("gpupool", 0) == 0; }

  std::string name;
  Make make;
};

template <class T>
std::unique_ptr<Allocator> make(size_t streams) {
  return std::make_unique<T>(streams);
}

struct PoolAllocator : Allocator, Pool {
  using Pool::Pool;
  void *alloc(size_t bytes, size_t stream) override {
    gpupool_ptr ptr;
    ok(gpupool_pool_alloc_raw(pool, static_cast<int64_t>(bytes), streams[stream], &ptr));
    return reinterpret_cast<void *>(ptr);
  }
  void free(void *ptr, size_t, size_t stream) override {
    ok(gpupool_pool_free_raw(pool, reinterpret_cast<gpupool_ptr>(ptr), streams[stream]));
  }
  void synchronize(size_t stream) override { ok(gpupool_stream_synchronize(streams[stream])); }
};
