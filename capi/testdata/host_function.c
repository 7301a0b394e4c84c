// A host function may end handles and nothing else, and one that never returns does not stop exit.
#include <semaphore.h>
#include <unistd.h>

#include "check.h"

static sem_t stuck;
static int destroyed;

static void close_buffer(void *buffer) {
  gpupool_ptr ptr;
  FAILS(gpupool_pool_alloc_raw(pool, 256, stream, &ptr), GPUPOOL_ERR_UNSUPPORTED, "host function");
  OK(gpupool_buffer_close(buffer));
}

static void destroy(void *unused) { (void)unused, destroyed++; }

static void never_return(void *unused) {
  (void)unused;
  sem_post(&stuck);
  for (;;) pause();
}

int main(void) {
  open_pool();
  gpupool_buffer buffer;
  OK(gpupool_pool_alloc(pool, 4096, 1, stream, NULL, &buffer));
  OK(gpupool_stream_enqueue(stream, close_buffer, buffer, destroy));
  OK(gpupool_stream_synchronize(stream));
  CHECK(destroyed == 1);

  OK(gpupool_pool_trim(pool));
  gpupool_stats stats = {.struct_size = sizeof stats};
  OK(gpupool_pool_get_stats(pool, &stats));
  CHECK(stats.live_bytes == 0);

  sem_init(&stuck, 0, 0);
  OK(gpupool_stream_enqueue(stream, never_return, NULL, NULL));
  while (sem_wait(&stuck) != 0) continue;
}
