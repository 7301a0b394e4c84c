// The entry points ask about captures in C (watch.h). This shows that Go hears the right answer.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>

#include "../check.h"

enum { BYTES = 4096, GLOBAL_MODE = 0, NON_BLOCKING = 1 };

static int (*begin_capture)(uintptr_t, int), (*end_capture)(uintptr_t, void **), (*destroy_graph)(void *);
static int (*create_stream)(uintptr_t *, unsigned), (*destroy_stream)(uintptr_t);

static void *symbol(const char *name) {
  void *address = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  CHECK(address);
  return address;
}

static gpupool_ptr address_of(gpupool_buffer buffer, gpupool_stream stream) {
  gpupool_guard guard;
  gpupool_ptr ptr;
  OK(gpupool_buffer_write(buffer, stream, &guard));
  OK(gpupool_guard_ptr(guard, &ptr));
  OK(gpupool_guard_release(guard));
  return ptr;
}

static void graph_keeps_its_memory(void) {
  uintptr_t raw;
  gpupool_ptr kept[3], later;
  gpupool_buffer straddling, temporary;
  gpupool_guard guard;
  gpupool_scope scope;
  gpupool_transaction open, refused;
  void *graph;
  OK(gpupool_stream_handle(stream, &raw));
  OK(gpupool_pool_alloc(pool, BYTES, 1, stream, NULL, &straddling));
  OK(gpupool_buffer_write(straddling, stream, &guard));
  OK(gpupool_guard_ptr(guard, &kept[0]));
  OK(gpupool_pool_scope(pool, stream, &scope));
  OK(gpupool_pool_stage(pool, stream, NULL, &open));

  OK(begin_capture(raw, GLOBAL_MODE));
  OK(gpupool_guard_release(guard));
  OK(gpupool_buffer_close(straddling));
  OK(gpupool_scope_alloc(scope, BYTES, 1, NULL, &temporary));
  kept[1] = address_of(temporary, stream);
  OK(gpupool_pool_alloc_raw(pool, BYTES, stream, &kept[2]));
  OK(gpupool_pool_free_raw(pool, kept[2], stream));
  CHECK(gpupool_pool_stage(pool, stream, NULL, &refused) == GPUPOOL_ERR_CAPTURE);
  CHECK(gpupool_transaction_flush(open) == GPUPOOL_ERR_CAPTURE);
  OK(gpupool_transaction_end(open));
  OK(end_capture(raw, &graph));

  OK(gpupool_scope_end(scope));
  OK(gpupool_stream_synchronize(stream));
  for (int i = 0; i < 1000; i++) {
    OK(gpupool_pool_alloc_raw(pool, BYTES, stream, &later));
    CHECK(later != kept[0] && later != kept[1] && later != kept[2]);
  }
  OK(destroy_graph(graph));
  OK(gpupool_stream_close(stream));
}

static void *use_until_closed(void *stream) {
  for (gpupool_fence fence; gpupool_stream_fence(stream, &fence) == GPUPOOL_OK;) OK(gpupool_fence_close(fence));
  return NULL;
}

// More streams than the table has slots, so that each slot serves several.
static void closing_races_with_use(void) {
  for (int i = 0; i < 300; i++) {
    gpupool_stream stream;
    uintptr_t raw;
    pthread_t user;
    OK(gpupool_pool_new_stream(pool, &stream));
    OK(gpupool_stream_handle(stream, &raw));
    OK(pthread_create(&user, NULL, use_until_closed, stream));
    OK(gpupool_stream_synchronize(stream));
    OK(gpupool_stream_close(stream));
    OK(pthread_join(user, NULL));
  }
}

int main(void) {
  uintptr_t raw;
  void *context;
  open_pool();
  begin_capture = symbol("cuStreamBeginCapture_v2"), end_capture = symbol("cuStreamEndCapture");
  create_stream = symbol("cuStreamCreate"), destroy_stream = symbol("cuStreamDestroy_v2");
  destroy_graph = symbol("cuGraphDestroy");
  OK(((int (*)(void **, int))symbol("cuDevicePrimaryCtxRetain"))(&context, 0));
  OK(((int (*)(void *))symbol("cuCtxSetCurrent"))(context));

  CHECK(gpupool_stream_synchronize((gpupool_stream)((uintptr_t)stream | 1ull << 63)) == GPUPOOL_ERR_INVALID_HANDLE);
  graph_keeps_its_memory();
  for (int lasting = 0; lasting < 2; lasting++) {
    OK(create_stream(&raw, NON_BLOCKING));
    OK(gpupool_pool_wrap_stream(pool, raw, lasting, &stream));
    graph_keeps_its_memory();
    OK(destroy_stream(raw));
    CHECK(gpupool_stream_synchronize(stream) == GPUPOOL_ERR_INVALID_HANDLE);
  }
  closing_races_with_use();
  OK(gpupool_pool_close(pool));
  puts("Captures were seen on own, lasting and other foreign streams.");
}
