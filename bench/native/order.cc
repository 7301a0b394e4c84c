// Rows G1 and G3, and a buffer's life: guards beside events placed by hand.
#include "cuda.hpp"

namespace {

void guards() {
  for (size_t count : {8, 2}) {
    for (size_t stream_count : {1, 2}) {
      std::string row = "G1 guard " + std::to_string(count) + " buffers, last written " + (stream_count == 1 ? "here" : "elsewhere");
      Pool p(stream_count);
      std::vector<CUstream> raw;
      for (size_t i = 0; i < stream_count; i++) raw.push_back(reinterpret_cast<CUstream>(p.handle(i)));
      use_primary_context();
      size_t turn = 0;

      std::vector<gpupool_use> uses;
      std::vector<gpupool_view> views(count);
      for (size_t i = 0; i < count; i++) uses.push_back({p.alloc(4 * KiB), true});
      auto guarded = [&] {
        gpupool_guard guard;
        ok(gpupool_stream_guard(p.streams[turn++ % stream_count], uses.data(), count, views.data(), count, &guard));
        ok(gpupool_guard_release(guard));
      };
      report(row, "gpupool", "ns", time_steps(400, guarded, [&] { p.synchronize(); }, 25));

      CUevent last = new_event();
      auto by_hand = [&] {
        CUstream stream = raw[turn++ % stream_count];
        for (size_t i = 0; i < count; i++) ok(cuStreamWaitEvent(stream, last, 0));
        ok(cuEventDestroy(last));
        ok(cuEventRecord(last = new_event(), stream));
      };
      report(row, "events by hand", "ns", time_steps(400, by_hand, [&] { p.synchronize(); }, 25));
      ok(cuEventDestroy(last));
    }
  }
}

void driver_life(size_t bytes, CUstream stream, CUevent event) {
  CUdeviceptr ptr;
  ok(cuMemAllocAsync(&ptr, bytes, stream));
  ok(cuEventRecord(event, stream));
  ok(cuMemFreeAsync(ptr, stream));
}

void life() {
  Streams streams(1);
  CUstream stream = streams.raw[0];
  CUevent event = new_event();
  keep_driver_pool();
  for (size_t bytes : {4 * KiB, 64 * MiB}) {
    auto step = [&] { driver_life(bytes, stream, event); };
    report("buffer's life, " + size_name(bytes), "cuMemAllocAsync and an event", "ns",
           time_steps(500, step, [&] { ok(cuStreamSynchronize(stream)); }));
  }
}

void life_on_threads() {
  const char *row = "buffer's life on 8 threads";
  constexpr size_t bytes = 4 * KiB, steps = 2000;
  Pool p(kThreads);
  report(row, "gpupool", "ns", on_threads([&](size_t thread, auto meet) {
           gpupool_stream stream = p.streams[thread];
           p.handle(thread);
           auto step = [&] {
             gpupool_buffer buffer;
             gpupool_guard guard;
             ok(gpupool_pool_alloc(p.pool, bytes, 1, stream, nullptr, &buffer));
             ok(gpupool_buffer_write(buffer, stream, &guard));
             ok(gpupool_guard_release(guard));
             ok(gpupool_buffer_close(buffer));
           };
           return time_steps(steps, step, [&] { ok(gpupool_stream_synchronize(stream)), meet(); });
         }));

  Streams streams(kThreads);
  keep_driver_pool();
  report(row, "cuMemAllocAsync and an event", "ns", on_threads([&](size_t thread, auto meet) {
           use_primary_context();
           CUstream stream = streams.raw[thread];
           CUevent event = new_event();
           auto step = [&] { driver_life(bytes, stream, event); };
           return time_steps(steps, step, [&] { ok(cuStreamSynchronize(stream)), meet(); });
         }));
}

void overlap() {
  constexpr size_t bytes = 8 * MiB, slots = 3, pieces = 96;
  constexpr unsigned threads = 256, blocks = bytes / 4 / threads;
  enum { up, compute, down, stages };
  const char *row = "G3 upload, compute and download";
  Pool p(stages);
  use_primary_context();
  CUfunction increment = load_kernel("increment");
  CUstream raw[stages];
  for (size_t i = 0; i < stages; i++) raw[i] = reinterpret_cast<CUstream>(p.handle(i));

  struct Slot {
    gpupool_buffer in, work, out;
    void *host_in, *host_out;
    CUdeviceptr device;
    CUevent done[stages];
  } ring[slots];
  for (Slot &slot : ring) {
    slot.in = p.alloc(bytes, GPUPOOL_MEMORY_PINNED), slot.work = p.alloc(bytes), slot.out = p.alloc(bytes, GPUPOOL_MEMORY_PINNED);
    ok(cuMemAllocHost(&slot.host_in, bytes));
    ok(cuMemAllocHost(&slot.host_out, bytes));
    ok(cuMemAlloc(&slot.device, bytes));
    for (CUevent &event : slot.done) event = new_event();
  }
  auto throughput = [&](auto piece) {
    auto all = [&] {
      for (size_t i = 0; i < pieces; i++) piece(ring[i % slots]);
      p.synchronize();
    };
    return as_bandwidth(bytes * pieces, time_steps(1, all, [] {}, 1))[0];
  };

  auto guarded = [&](Slot &slot) {
    gpupool_guard guard;
    gpupool_ptr ptr;
    ok(gpupool_buffer_copy_from(slot.work, slot.in, p.streams[up]));
    ok(gpupool_buffer_write(slot.work, p.streams[compute], &guard));
    ok(gpupool_guard_ptr(guard, &ptr));
    launch(increment, blocks, threads, raw[compute], ptr);
    ok(gpupool_guard_release(guard));
    ok(gpupool_buffer_copy_from(slot.out, slot.work, p.streams[down]));
  };
  auto by_hand = [&](Slot &slot) {
    ok(cuStreamWaitEvent(raw[up], slot.done[down], 0));
    ok(cuMemcpyHtoDAsync(slot.device, slot.host_in, bytes, raw[up]));
    ok(cuEventRecord(slot.done[up], raw[up]));
    ok(cuStreamWaitEvent(raw[compute], slot.done[up], 0));
    launch(increment, blocks, threads, raw[compute], slot.device);
    ok(cuEventRecord(slot.done[compute], raw[compute]));
    ok(cuStreamWaitEvent(raw[down], slot.done[compute], 0));
    ok(cuMemcpyDtoHAsync(slot.host_out, slot.device, bytes, raw[down]));
    ok(cuEventRecord(slot.done[down], raw[down]));
  };
  // In turns, since the bus's speed drifts by more than the difference that is looked for.
  std::vector<double> ours, theirs;
  for (int repeat = 0; repeat < 2 * kRepeats + 1; repeat++) ours.push_back(throughput(guarded)), theirs.push_back(throughput(by_hand));
  report(row, "gpupool", "GB/s", ours);
  report(row, "events by hand", "GB/s", theirs);
}

Group groups[] = {{"guards", guards}, {"life", life}, {"life-threads", life_on_threads}, {"overlap", overlap}};

}  // namespace
