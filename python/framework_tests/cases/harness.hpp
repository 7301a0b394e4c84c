// What the cases share. They drive c10 as PyTorch's Python layer does, on a fake GPU or a real one.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <gpupool.h>
#include <semaphore.h>
#include <sys/wait.h>
#include <torch/headeronly/version.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <map>
#include <thread>

namespace cache = c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;
using c10::cuda::CUDAStreamGuard;
using cache::TraceEntry;

constexpr size_t kMiB = 1 << 20;
constexpr int kSkipped = 77;

#define SINCE_TORCH_2(minor) (TORCH_VERSION_MINOR >= minor)

struct Case {
  void (*run)();
  bool on_stock_too;
};

inline std::map<std::string, Case> cases;
inline bool on_stock;
inline c10::DeviceIndex without_context = -1;  // as PyTorch is told

#define DEFINE_CASE(name, on_stock_too)                                                   \
  static void name();                                                                     \
  static const bool name##_known = cases.emplace(#name, Case{name, on_stock_too}).second; \
  static void name()

// Each runs in a process of its own. A parity case must also pass on PyTorch's own allocator.
#define CASE(name) DEFINE_CASE(name, false)
#define PARITY_CASE(name) DEFINE_CASE(name, true)

[[noreturn]] inline void failAt(const char* file, int line, const std::string& what) {
  fprintf(stderr, "%s:%d: %s\n", file, line, what.c_str());
  _Exit(1);
}

#define EXPECT(...) ((__VA_ARGS__) ? (void)0 : failAt(__FILE__, __LINE__, #__VA_ARGS__))
#define EXPECT_EQ(got, want)                                                        \
  do {                                                                              \
    int64_t a = (got), b = (want);                                                  \
    if (a != b) failAt(__FILE__, __LINE__, c10::str(#got, " is ", a, ", not ", b)); \
  } while (0)
#define EXPECT_WORDS(text, words)                                             \
  do {                                                                        \
    std::string whole = (text);                                               \
    if (whole.find(words) == whole.npos)                                      \
      failAt(__FILE__, __LINE__, c10::str("no \"", words, "\" in: ", whole)); \
  } while (0)

// Returns null, or why the adapter refuses.
const char* install();

// Installs the adapter, unless this is a run on stock, and starts CUDA.
inline void start() {
  if (!on_stock) EXPECT(!install());
  cache::init(c10::cuda::device_count());
  C10_CUDA_CHECK(cudaSetDevice(0));

  // The first fill or copy may load a kernel, which would wait for a stalled stream.
  char* scratch;
  C10_CUDA_CHECK(cudaMalloc(&scratch, 1024));
  C10_CUDA_CHECK(cudaMemsetAsync(scratch, 0, 512, nullptr));
  C10_CUDA_CHECK(cudaMemcpyAsync(scratch + 512, scratch, 512, cudaMemcpyDefault, nullptr));
  C10_CUDA_CHECK(cudaFree(scratch));
}

template <typename Error = c10::Error, typename Call>
std::string errorOf(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what_without_backtrace();
  }
  return "no error";
}

template <typename Body>
bool succeedsInAChild(Body body) {
  pid_t child = fork();
  if (child == 0) {
    alarm(10);
    body();
    _Exit(0);
  }
  int status;
  return waitpid(child, &status, 0) == child && status == 0;
}

template <typename Body>
void onAnotherThread(Body body) {
  std::thread([&] {
    C10_CUDA_CHECK(cudaSetDevice(0));
    body();
  }).join();
}

// Memory

inline DataPtr take(size_t bytes) { return c10::GetAllocator(c10::kCUDA)->allocate(bytes); }

inline DataPtr takeOn(CUDAStream stream, size_t bytes) {
  CUDAStreamGuard guard(stream);
  return take(bytes);
}

inline at::HostAllocator& host() { return *at::getHostAllocator(c10::kCUDA); }
inline DataPtr pin(size_t bytes) { return host().allocate(bytes); }

// As Tensor.copy_ does.
inline bool record(const DataPtr& pinned, CUDAStream stream) {
  return host().record_event(pinned.get(), pinned.get_context(), stream);
}

inline uintptr_t addressOf(const DataPtr& data) { return reinterpret_cast<uintptr_t>(data.get()); }
inline bool overlap(uintptr_t a, uintptr_t b, size_t bytes) {
  return a < b + bytes && b < a + bytes;
}
inline void synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }

inline void fill(const DataPtr& data, int value, CUDAStream stream) {
  C10_CUDA_CHECK(cudaMemsetAsync(data.get(), value, 512, stream));
}

inline void copy(const DataPtr& to, const DataPtr& from, CUDAStream stream) {
  C10_CUDA_CHECK(cudaMemcpyAsync(to.get(), from.get(), 512, cudaMemcpyDefault, stream));
}

inline int valueOf(const DataPtr& data) {
  unsigned char value;
  synchronize();
  C10_CUDA_CHECK(cudaMemcpyAsync(&value, data.get(), 1, cudaMemcpyDeviceToHost, nullptr));
  synchronize();
  return value;
}

inline gpupool_pool defaultPool() {
  gpupool_pool pool;
  EXPECT(!gpupool_default_pool("cuda:0", &pool));
  return pool;
}

inline gpupool_stats poolStats() {
  gpupool_stats stats{sizeof stats};
  EXPECT(!gpupool_pool_get_stats(defaultPool(), &stats));
  return stats;
}

inline int64_t allocatedBytes() { return cache::getDeviceStats(0).allocated_bytes[0].current; }
inline int64_t reservedBytes() { return cache::getDeviceStats(0).reserved_bytes[0].current; }

inline void limitTo(size_t bytes) {
  cache::setMemoryFraction(double(bytes) / cache::get()->getMemoryInfo(0).second, 0);
}

// Streams

inline CUDAStream newStream(c10::DeviceIndex device = 0) {
  return c10::cuda::getStreamFromPool(false, device);
}

inline CUDAStream newExternalStream() {
  cudaStream_t raw;
  C10_CUDA_CHECK(cudaStreamCreateWithFlags(&raw, cudaStreamNonBlocking));
  return c10::cuda::getStreamFromExternal(raw, 0);
}

inline void follow(CUDAStream waiter, CUDAStream leader) {
  cudaEvent_t event;
  C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  C10_CUDA_CHECK(cudaEventRecord(event, leader));
  C10_CUDA_CHECK(cudaStreamWaitEvent(waiter, event));
  C10_CUDA_CHECK(cudaEventDestroy(event));
}

// Holds up a stream while it lives. A host that waits for the stream runs into the case's alarm.
class Stall {
 public:
  explicit Stall(CUDAStream stream) {
    sem_init(gate_, 0, 0);
    C10_CUDA_CHECK(cudaLaunchHostFunc(stream, wait, gate_));
  }
  ~Stall() { sem_post(gate_); }

 private:
  static void wait(void* gate) {
    while (sem_wait(static_cast<sem_t*>(gate))) {
    }
  }

  sem_t* const gate_ = new sem_t;  // the stream may outlive this object
};

// Whether memory that one stream has finished with reaches another, which takes a context-wide
// event.
inline bool memoryPassesBetweenStreams() {
  constexpr size_t kBytes = 64 * kMiB;
  int64_t before = poolStats().reserved_bytes;
  for (int i = 0; i < 8; i++) {
    takeOn(newStream(), kBytes);
    synchronize();
  }
  return poolStats().reserved_bytes - before <= int64_t{3 * kBytes};
}

// Private pools

inline MempoolId_t newPoolId() {
  static c10::CaptureId_t last;
  return {0, ++last};
}

// torch.cuda.MemPool
struct MemPool {
  MemPool() { cache::createOrIncrefPool(0, id); }
  ~MemPool() { cache::releasePool(0, id); }

  // torch.cuda.use_mem_pool
  template <typename Body>
  auto use(Body body) {
    auto thread = std::this_thread::get_id();
    cache::beginAllocateToPool(0, id,
                               [=](cudaStream_t) { return std::this_thread::get_id() == thread; });
    std::shared_ptr<void> ends(nullptr, [&](void*) {
      cache::endAllocateToPool(0, id);
      cache::releasePool(0, id);
    });
    return body();
  }

  DataPtr take(size_t bytes) {
    return use([&] { return ::take(bytes); });
  }

  const MempoolId_t id = newPoolId();
};
