// Whether running out of memory was hopeless is a part of each thread's last error.
#include <pthread.h>

#include "check.h"

#define MIB (1 << 20)
#define RUNS_OUT(bytes) \
  FAILS(gpupool_pool_alloc_raw(pool, bytes, stream, &(gpupool_ptr){0}), GPUPOOL_ERR_OUT_OF_MEMORY, "asked for")

static void count(void *calls, int64_t bytes) {
  (void)bytes;
  ++*(int *)calls;
}

static void *run_out_elsewhere(void *unused) {
  CHECK(!gpupool_last_error_is_hopeless());
  RUNS_OUT(48 * MIB);
  return unused;
}

int main(void) {
  open_pool();
  int pressure_calls = 0;
  gpupool_subscription subscription;
  gpupool_ptr held;
  OK(gpupool_pool_set_limit(pool, 64 * MIB));
  OK(gpupool_pool_on_pressure(pool, count, &pressure_calls, NULL, &subscription));
  OK(gpupool_pool_alloc_raw(pool, 48 * MIB, stream, &held));

  RUNS_OUT(65 * MIB);
  CHECK(gpupool_last_error_is_hopeless() && pressure_calls == 0);
  RUNS_OUT(64 * MIB);
  CHECK(!gpupool_last_error_is_hopeless() && pressure_calls == 1);

  RUNS_OUT(65 * MIB);
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, run_out_elsewhere, NULL) == 0 && pthread_join(thread, NULL) == 0);
  CHECK(gpupool_last_error_is_hopeless());
  FAILS(gpupool_open("host", NULL, NULL), GPUPOOL_ERR_INVALID_ARGUMENT, "NULL");
  CHECK(!gpupool_last_error_is_hopeless());

  OK(gpupool_pool_set_limit(pool, 0));
  RUNS_OUT((int64_t)1 << 44); // more than any device has
  CHECK(gpupool_last_error_is_hopeless());
  OK(gpupool_pool_close(pool));
}
