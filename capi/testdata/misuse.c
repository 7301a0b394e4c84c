// Bad arguments give an error that names the cause, and change nothing.
#include <pthread.h>

#include "check.h"

#define INVALID(call, text) FAILS(call, GPUPOOL_ERR_INVALID_ARGUMENT, text)

static void *fail_elsewhere(void *unused) {
  CHECK(strcmp(gpupool_last_error(), "") == 0);
  INVALID(gpupool_open("host", NULL, NULL), "out is NULL");
  return unused;
}

int main(void) {
  CHECK(gpupool_abi_version() == GPUPOOL_ABI_VERSION);
  open_pool();
  gpupool_buffer buffer;
  gpupool_ptr ptr = 7;
  char data[16] = {0};

  INVALID(gpupool_pool_alloc_raw(pool, 256, stream, NULL), "is NULL");
  INVALID(gpupool_pool_alloc(pool, 16, 1, stream, NULL, NULL), "is NULL");
  INVALID(gpupool_pool_get_stats(pool, NULL), "is NULL");
  INVALID(gpupool_stream_enqueue(stream, NULL, NULL, NULL), "is NULL");
  CHECK(gpupool_pool_alloc_raw(pool, (int64_t)(UINT64_MAX - 3), stream, &ptr) && ptr == 7);
  CHECK(gpupool_pool_alloc(pool, INT64_MAX / 2, 8, stream, NULL, &buffer));
  CHECK(gpupool_pool_alloc_raw(NULL, 256, stream, &ptr) == GPUPOOL_ERR_INVALID_HANDLE);
  CHECK(gpupool_pool_alloc_raw((gpupool_pool)stream, 256, stream, &ptr) == GPUPOOL_ERR_INVALID_HANDLE);

  const size_t bad_sizes[] = {0, 4, sizeof(gpupool_stats) - 1, SIZE_MAX - 7};
  for (size_t i = 0; i < sizeof bad_sizes / sizeof *bad_sizes; i++) {
    gpupool_stats stats = {.struct_size = bad_sizes[i]};
    gpupool_buffer_options options = {.struct_size = bad_sizes[i]};
    INVALID(gpupool_pool_get_stats(pool, &stats), "struct_size");
    INVALID(gpupool_pool_alloc(pool, 16, 1, stream, &options, &buffer), "struct_size");
  }

  gpupool_stats stats = {.struct_size = sizeof stats};
  OK(gpupool_pool_get_stats(pool, &stats));
  CHECK(stats.live_bytes == 0);

  OK(gpupool_pool_alloc(pool, 16, 1, stream, NULL, &buffer));
  INVALID(gpupool_pool_free_raw_batch(pool, &ptr, (size_t)1 << 40, stream), "too long");
  INVALID(gpupool_buffer_upload(buffer, data, SIZE_MAX, stream, 0), "too long");
  INVALID(gpupool_buffer_upload(buffer, NULL, 16, stream, 0), "data is NULL");

  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, fail_elsewhere, NULL) == 0 && pthread_join(thread, NULL) == 0);
  CHECK(strstr(gpupool_last_error(), "data is NULL"));
  OK(gpupool_pool_close(pool));
}
