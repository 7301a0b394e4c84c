// With no arguments, runs every case in a process of its own, and `gpupool` leaves out the runs on
// stock. `NAME [stock]` runs one, and `time` times an allocation and its free under both
// allocators.
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>

#include "harness.hpp"

// libtorch_cuda.so would set this.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

const char* install() {
  auto adapter = std::filesystem::canonical("/proc/self/exe").replace_filename("adapter.so");
  void* dll = dlopen(adapter.c_str(), RTLD_NOW);
  if (!dll) return dlerror();
  auto replace =
      reinterpret_cast<const char* (*)(const char*)>(dlsym(dll, "gpupool_torch_install"));
  return replace("libgpupool.so");
}

static int runAlone(const char* name, const char* mode) {
  const char* arguments[] = {"/proc/self/exe", name, mode, nullptr};
  pid_t child;
  int status;
  fflush(stdout);
  EXPECT(
      !posix_spawn(&child, arguments[0], nullptr, nullptr, const_cast<char**>(arguments), environ));
  EXPECT(waitpid(child, &status, 0) == child);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

// Starting CUDA takes most of a run's time, and no case needs more than a few GiB of the device.
static int runAll(bool with_stock) {
  std::vector<std::pair<const char*, const char*>> runs;
  for (const auto& [name, each] : cases) {
    runs.emplace_back(name.c_str(), "gpupool");
    if (with_stock && each.on_stock_too) runs.emplace_back(name.c_str(), "stock");
  }
  std::atomic<size_t> next = 0;
  std::atomic<int> passed = 0, failed = 0;
  auto work = [&] {
    for (size_t i; (i = next++) < runs.size();) {
      auto [name, mode] = runs[i];
      int status = runAlone(name, mode);
      if (status == kSkipped) {
        printf("skipped: %s on %s\n", name, mode);
      } else if (status) {
        printf("FAILED with status %d: %s on %s\n", status, name, mode);
        failed++;
      } else {
        passed++;
      }
    }
  };
  std::vector<std::thread> workers(std::clamp(std::thread::hardware_concurrency(), 2u, 8u));
  for (std::thread& worker : workers) worker = std::thread(work);
  for (std::thread& worker : workers) worker.join();
  printf("%d passed, %d failed\n", passed.load(), failed.load());
  return failed > 0;
}

template <typename Pair>
static void timePair(const char* what, Pair pair) {
  constexpr int kPairs = 20000;
  std::chrono::duration<double, std::nano> best = std::chrono::hours(1);
  for (int round = 0; round < 50; round++) {
    auto began = std::chrono::steady_clock::now();
    for (int i = 0; i < kPairs; i++) pair();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - began);
  }
  printf("%-8s %-14s %4.0f ns\n", cache::name().c_str(), what, best.count() / kPairs);
}

static void timePairs() {
  start();
  for (CUDAStream stream : {c10::cuda::getDefaultCUDAStream(), newStream()}) {
    CUDAStreamGuard guard(stream);
    std::vector<DataPtr> neighbours;
    for (int i = 1; i <= 100; i++) neighbours.push_back(take(i * 1000));
    timePair(stream.id() ? "side stream" : "default stream", [] { take(4096); });
  }
  timePair("pinned", [] { pin(4096); });
}

int main(int count, char** arguments) {
  // A stalled stream holds up those on its hardware queue.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);
  if (count == 1) return runAll(true);
  std::string name = arguments[1];
  if (name == "gpupool") return runAll(false);
  if (name == "time" && count == 2) return runAlone("time", "stock") | runAlone("time", "gpupool");
  on_stock = count > 2 && arguments[2] == std::string("stock");
  alarm(30);
  c10::cuda::_internal::setHasPrimaryContext(
      [](c10::DeviceIndex device) { return device != without_context; });
  name == "time" ? timePairs() : cases.at(name).run();
}
