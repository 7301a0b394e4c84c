// Returns from main with live buffers, guards and queued work, and closes some of them afterwards,
// as a static destructor would.
#include <unistd.h>

#include "../testdata/check.h"

static gpupool_buffer buffers[20];
static gpupool_guard guard;

static void dawdle(void *unused) { (void)unused, usleep(1000); }
static void ignore(void *unused, gpupool_status status) { (void)unused, (void)status; }

static void close_late(void) {
  OK(gpupool_guard_release(guard));
  for (size_t i = 0; i < COUNT(buffers); i += 2) OK(gpupool_buffer_close(buffers[i]));
}

int main(void) {
  atexit(close_late);  // before the library's own handler, so it runs after that

  gpupool_pool pool;
  gpupool_stream stream;
  gpupool_transaction transaction;
  gpupool_staged staged;
  OK(gpupool_open(test_device(), NULL, &pool));
  OK(gpupool_pool_new_stream(pool, &stream));
  OK(gpupool_pool_stage(pool, stream, NULL, &transaction));
  OK(gpupool_transaction_alloc(transaction, 64, 0, &staged));
  for (size_t i = 0; i < COUNT(buffers); i++) {
    gpupool_fence fence;
    OK(gpupool_pool_alloc(pool, 1 << 16, 1, stream, NULL, &buffers[i]));
    OK(gpupool_buffer_fill(buffers[i], "x", 1, stream));
    OK(gpupool_stream_enqueue(stream, dawdle, NULL, NULL));
    OK(gpupool_stream_fence(stream, &fence));
    OK(gpupool_fence_notify(fence, ignore, NULL, NULL));
  }
  OK(gpupool_buffer_write(buffers[0], stream, &guard));
}
