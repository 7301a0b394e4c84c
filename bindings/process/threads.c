// Calls one pool from many short-lived threads. On CUDA, half of them have no context and half have
// another one current, and each must be left as it was.
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "../testdata/check.h"

enum { WAVES = 4, THREADS = 8, ROUNDS = 50 };

static gpupool_pool pool;
static void *other_context;
static int (*get_context)(void **), (*set_context)(void *);

static void make_other_context(void) {
  void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
  CHECK(cuda);
  int (*create)(void **, void *, unsigned, int) = dlsym(cuda, "cuCtxCreate_v4");
  get_context = dlsym(cuda, "cuCtxGetCurrent");
  set_context = dlsym(cuda, "cuCtxSetCurrent");
  CHECK(create && get_context && set_context && create(&other_context, NULL, 0, 0) == 0);
}

static void expect_context(void *expected) {
  void *current = NULL;
  CHECK(!get_context || get_context(&current) == 0);
  CHECK(current == expected);
}

#define OK_IN_PLACE(call) do { OK(call); expect_context(context); } while (0)

static void *work(void *number) {
  uintptr_t thread = (uintptr_t)number;
  void *context = thread % 2 ? other_context : NULL;
  if (context) CHECK(set_context(context) == 0);

  gpupool_stream first, second;
  OK_IN_PLACE(gpupool_pool_new_stream(pool, &first));
  OK_IN_PLACE(gpupool_pool_new_stream(pool, &second));
  for (uint32_t round = 0; round < ROUNDS; round++) {
    uint32_t sent[2] = {thread, round}, received[2];
    gpupool_buffer source, copy;
    OK_IN_PLACE(gpupool_pool_alloc(pool, 2, sizeof *sent, first, NULL, &source));
    OK_IN_PLACE(gpupool_pool_alloc(pool, 2, sizeof *sent, second, NULL, &copy));
    OK_IN_PLACE(gpupool_buffer_upload(source, sent, sizeof sent, first, 0));
    OK_IN_PLACE(gpupool_buffer_copy_from(copy, source, second));
    OK_IN_PLACE(gpupool_buffer_close(source));
    OK_IN_PLACE(gpupool_buffer_download(copy, received, sizeof received, 0));
    OK_IN_PLACE(gpupool_buffer_close(copy));
    CHECK(memcmp(sent, received, sizeof sent) == 0);
  }
  OK_IN_PLACE(gpupool_stream_close(first));
  OK_IN_PLACE(gpupool_stream_close(second));
  OK_IN_PLACE(gpupool_pool_trim(pool));
  return NULL;
}

int main(void) {
  OK(gpupool_open(test_device(), NULL, &pool));
  if (strncmp(test_device(), "cuda", 4) == 0) make_other_context();
  for (uintptr_t wave = 0; wave < WAVES; wave++) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, work, (void *)(wave * THREADS + i)) == 0);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
  }
  gpupool_stats stats = {.struct_size = sizeof stats};
  OK(gpupool_pool_get_stats(pool, &stats));
  CHECK(stats.live_bytes == 0);
  OK(gpupool_pool_close(pool));
  expect_context(other_context);
  printf("%d threads used the pool and were left as they were\n", WAVES * THREADS);
}
