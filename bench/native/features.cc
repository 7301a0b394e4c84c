// The cost of each feature from C, small and large. It needs no CUDA.
#include "measure.hpp"

namespace {

void features() {
  Pool p(2);
  gpupool_stream stream = p.streams[0];
  p.handle(0), p.handle(1);
  auto time = [&](const std::string &row, size_t steps, auto step) {
    report(row, "gpupool", "ns", time_steps(steps, step, [&] { p.synchronize(); }));
  };
  gpupool_buffer buffer, small = p.alloc(256);
  gpupool_guard guard;

  for (size_t bytes : {4 * KiB, 64 * MiB}) {
    time("buffer's life, " + size_name(bytes), 500, [&] {
      buffer = p.alloc(bytes);
      ok(gpupool_buffer_write(buffer, stream, &guard));
      ok(gpupool_guard_release(guard));
      ok(gpupool_buffer_close(buffer));
    });
    time("pinned buffer, " + size_name(bytes), 500, [&] { ok(gpupool_buffer_close(p.alloc(bytes, GPUPOOL_MEMORY_PINNED))); });
  }
  size_t turn = 0;
  time("G2 hand a buffer over", 500, [&] {
    ok(gpupool_buffer_write(small, p.streams[turn++ % 2], &guard));
    ok(gpupool_guard_release(guard));
  });
  time("blocking guard", 2000, [&] {
    ok(gpupool_buffer_read_blocking(small, &guard));
    ok(gpupool_guard_release(guard));
  });
  time("fence", 500, [&] {
    gpupool_fence fence;
    ok(gpupool_stream_fence(stream, &fence));
    ok(gpupool_fence_close(fence));
  });
  time("fill 256 B", 200, [&] { ok(gpupool_buffer_fill(small, "x", 1, stream)); });

  for (size_t count : {10, 1000}) {
    std::string of = " of " + std::to_string(count);
    std::vector<int64_t> sizes(count, 4 * KiB);
    std::vector<gpupool_ptr> ptrs(count);
    time("batch" + of, 10000 / count, [&] {
      ok(gpupool_pool_alloc_raw_batch(p.pool, sizes.data(), count, stream, ptrs.data(), count));
      ok(gpupool_pool_free_raw_batch(p.pool, ptrs.data(), count, stream));
    });
    time("scope" + of, 5000 / count, [&] {
      gpupool_scope scope;
      ok(gpupool_pool_scope(p.pool, stream, &scope));
      for (size_t i = 0; i < count; i++) ok(gpupool_scope_alloc(scope, 4 * KiB, 1, nullptr, &buffer));
      ok(gpupool_scope_end(scope));
    });
    std::vector<gpupool_range> ranges;
    for (size_t i = 0; i < count; i++) ranges.push_back({static_cast<int64_t>(i) * 64, 64});
    time("partitioned buffer" + of, 5000 / count, [&] {
      gpupool_partitioned parts;
      ok(gpupool_pool_alloc_partitioned(p.pool, static_cast<int64_t>(count) * 64, 4, ranges.data(), count, stream, nullptr, &parts));
      ok(gpupool_partitioned_write(parts, stream, &guard));
      ok(gpupool_guard_release(guard));
      ok(gpupool_partitioned_close(parts));
    });
    gpupool_arena arena;
    std::vector<gpupool_buffer> members(count);
    ok(gpupool_pool_arena(p.pool, static_cast<int64_t>(count * 4 * KiB), nullptr, &arena));
    time("arena" + of, 5000 / count, [&] {
      for (auto &member : members) ok(gpupool_arena_alloc(arena, 4 * KiB, 1, GPUPOOL_ACCESS_READ_WRITE, &member));
      for (auto member : members) ok(gpupool_buffer_close(member));
    });
    ok(gpupool_arena_close(arena));
  }

  std::vector<char> data(256);
  time("T4 upload 256 B", 200, [&] { ok(gpupool_buffer_upload(small, data.data(), data.size(), stream, 0)); });
  time("download 256 B", 200, [&] { ok(gpupool_buffer_download(small, data.data(), data.size(), 0)); });
}

Group group("features", features);

}  // namespace
