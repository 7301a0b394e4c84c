// A forked child never enters Go: frees succeed, the rest is refused, and the parent is unharmed.
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static void count(void *calls) { ++*(int *)calls; }

int main(void) {
  open_pool();
  gpupool_buffer buffer;
  gpupool_ptr ptr;
  OK(gpupool_pool_alloc(pool, 16, 1, stream, NULL, &buffer));
  OK(gpupool_pool_alloc_raw(pool, 256, stream, &ptr));

  pid_t child = fork();
  if (child == 0) {
    FAILS(gpupool_pool_alloc_raw(pool, 256, stream, &ptr), GPUPOOL_ERR_FORKED, "spawn");
    int calls = 0;
    CHECK(gpupool_stream_enqueue(stream, count, &calls, count) == GPUPOOL_ERR_FORKED && calls == 1);
    OK(gpupool_pool_free_raw(pool, ptr, stream));
    OK(gpupool_buffer_close(buffer));
    gpupool_discard(stream);
    OK(gpupool_pool_close(pool));
    exit(0); // runs the library's exit handler too
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  OK(gpupool_buffer_upload(buffer, "sixteen bytes...", 16, stream, 0));
  OK(gpupool_pool_free_raw(pool, ptr, stream));
  OK(gpupool_pool_close(pool));
}
