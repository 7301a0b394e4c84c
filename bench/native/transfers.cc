// Rows T1 to T3 and T5: staging, transfers and compaction beside the driver's own copies.
#include <cmath>
#include <cstring>
#include <random>

#include "cuda.hpp"

namespace {

void staging() {
  constexpr size_t bytes = 256, arrays = 16, steps = 100;
  Pool p(1);
  auto raw = reinterpret_cast<CUstream>(p.handle(0));
  use_primary_context();
  CUfunction idle = load_kernel("idle");
  CUevent event = new_event();
  char data[bytes] = {}, *pinned;
  CUdeviceptr device;
  ok(cuMemAllocHost(reinterpret_cast<void **>(&pinned), arrays * bytes));
  ok(cuMemAlloc(&device, arrays * bytes));
  auto time = [&](size_t count, auto step) { return time_steps(count, step, [&] { p.synchronize(); }, 41); };

  auto staged = [&](bool mapped, size_t count, bool launching) {
    gpupool_stage_options options = {sizeof options, mapped};
    gpupool_transaction transaction;
    gpupool_ptr ptr = 0;
    ok(gpupool_pool_stage(p.pool, p.streams[0], &options, &transaction));
    for (size_t i = 0; i < count; i++) ok(gpupool_transaction_put(transaction, data, bytes, 0, &ptr));
    if (!mapped) ok(gpupool_transaction_flush(transaction));
    if (launching) launch(idle, 1, 1, raw, ptr);
    ok(gpupool_transaction_end(transaction));
  };
  auto copied = [&](size_t count) {
    for (size_t at = 0; at < count * bytes; at += bytes) {
      std::memcpy(pinned + at, data, bytes);
      ok(cuMemcpyHtoDAsync(device + at, pinned + at, bytes, raw));
    }
  };
  report("T1 stage 16 arrays", "gpupool", "ns", time(steps / 4, [&] { staged(false, arrays, false); }));
  report("T1 stage 16 arrays", "cuMemcpyHtoDAsync", "ns", time(steps / 4, [&] { copied(arrays); }));

  std::vector<double> bare = time(steps, [&] { launch(idle, 1, 1, raw, device); });
  report("bare launch", "cuLaunchKernel", "ns", bare);
  auto added = [&](const char *subject, auto step) {
    std::vector<double> times = time(steps, step);
    for (double &t : times) t -= quantile(bare, 0.5);
    report("T2 stage 256 B, added to a launch", subject, "ns", times);
  };
  added("gpupool, mapped", [&] { staged(true, 1, true); });
  added("gpupool, copied", [&] { staged(false, 1, true); });
  added("a copy and an event", [&] {
    unsigned long long id;
    ok(cuStreamGetId(raw, &id));
    copied(1);
    launch(idle, 1, 1, raw, device);
    ok(cuEventRecord(event, raw));
  });
}

// Each transfer is timed until its data has arrived.
void transfers() {
  Pool p(1);
  gpupool_stream stream = p.streams[0];
  auto raw = reinterpret_cast<CUstream>(p.handle(0));
  use_primary_context();
  std::vector<char> host(512 * MiB, 1);
  CUdeviceptr device;
  ok(cuMemAlloc(&device, host.size()));
  gpupool_buffer buffer = p.alloc(host.size());
  for (size_t bytes : {size_t{64}, 4 * KiB, 64 * KiB, 256 * KiB, MiB, 4 * MiB, 32 * MiB, 512 * MiB}) {
    size_t steps = std::clamp<size_t>(16 * MiB / bytes, 1, 100);
    auto time = [&](const char *way, const char *subject, auto step) {
      report(std::string("T3 ") + way + " " + size_name(bytes), subject, "GB/s", as_bandwidth(bytes, time_steps(steps, step)));
    };
    time("upload", "gpupool", [&] {
      ok(gpupool_buffer_upload(buffer, host.data(), bytes, stream, 0));
      ok(cuStreamSynchronize(raw));
    });
    time("upload", "the driver", [&] {
      ok(cuMemcpyHtoDAsync(device, host.data(), bytes, raw));
      ok(cuStreamSynchronize(raw));
    });
    time("download", "gpupool", [&] { ok(gpupool_buffer_download(buffer, host.data(), bytes, 0)); });
    time("download", "the driver", [&] { ok(cuMemcpyDtoH(host.data(), device, bytes)); });
  }
  ok(cuMemFree(device));
}

void defrag() {
  constexpr size_t capacity = 4 * GiB;
  Pool p(1);
  auto raw = reinterpret_cast<CUstream>(p.handle(0));
  use_primary_context();
  CUdeviceptr device;
  ok(cuMemAlloc(&device, 2 * capacity));
  std::vector<double> ours, theirs;
  for (int seed = 0; seed < kRepeats; seed++) {
    std::mt19937_64 random(seed);
    std::uniform_real_distribution<double> exponent(0, std::log(64.0));
    gpupool_arena arena;
    ok(gpupool_pool_arena(p.pool, capacity, nullptr, &arena));
    std::vector<gpupool_buffer> freed;
    size_t moved = 0;
    for (gpupool_buffer buffer;;) {
      auto bytes = static_cast<size_t>(MiB * std::exp(exponent(random)));
      if (gpupool_arena_alloc(arena, static_cast<int64_t>(bytes), 1, GPUPOOL_ACCESS_READ_WRITE, &buffer) != GPUPOOL_OK) break;
      if (random() % 2) {
        freed.push_back(buffer);
      } else if (!freed.empty()) {
        moved += bytes;
      }
    }
    for (gpupool_buffer buffer : freed) ok(gpupool_buffer_close(buffer));

    auto bandwidth = [&](auto move) {
      auto start = Clock::now();
      move();
      ok(cuStreamSynchronize(raw));
      return static_cast<double>(moved) / ns_since(start);
    };
    ours.push_back(bandwidth([&] { ok(gpupool_arena_defrag(arena, p.streams[0])); }));
    theirs.push_back(bandwidth([&] { ok(cuMemcpyDtoDAsync(device, device + capacity, moved, raw)); }));
    ok(gpupool_arena_close(arena));
  }
  report("T5 defragment 4 GiB", "gpupool", "GB/s", ours);
  report("T5 defragment 4 GiB", "one device copy", "GB/s", theirs);
  ok(cuMemFree(device));
}

Group groups[] = {{"staging", staging}, {"transfers", transfers}, {"defrag", defrag}};

}  // namespace
