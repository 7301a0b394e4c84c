/* Uploads on one stream and computes on another, with nothing but guards between them.
 * The upload is held up, so that a control without the guards computes from stale input.
 *
 * Usage: pipeline DEVICE PTX
 */
#define _POSIX_C_SOURCE 200809L

#include <errno.h>
#include <gpupool.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { COUNT = 1 << 16, BLOCK_SIZE = 256, MAX_STALL_S = 10 };

typedef struct pipeline {
  gpupool_stream copy, compute;
  gpupool_buffer input, output;
  gpupool_kernel kernel; /* NULL on the host driver */
  gpupool_ptr input_ptr, output_ptr;
  sem_t resume;
} pipeline;

static void require(bool condition, const char *problem) {
  if (condition) return;
  fprintf(stderr, "pipeline: %s\n", problem);
  exit(EXIT_FAILURE);
}

static void check(gpupool_status status) { require(status == GPUPOOL_OK, gpupool_last_error()); }

/* Stands in for the kernel on the host driver, whose device memory is the process's own. */
static void transform_on_host(void *data) {
  const pipeline *p = data;
  const uint32_t *from = (const uint32_t *)(uintptr_t)p->input_ptr;
  uint32_t *to = (uint32_t *)(uintptr_t)p->output_ptr;
  for (int i = 0; i < COUNT; i++) to[i] = 3 * from[i] + 1;
}

static void launch(pipeline *p) {
  if (!p->kernel) {
    check(gpupool_stream_enqueue(p->compute, transform_on_host, p, NULL));
    return;
  }
  gpupool_dim grid = {.x = COUNT / BLOCK_SIZE}, block = {.x = BLOCK_SIZE};
  gpupool_arg args[] = {
      {.kind = GPUPOOL_ARG_INT, .int_ = (int64_t)p->input_ptr},
      {.kind = GPUPOOL_ARG_INT, .int_ = (int64_t)p->output_ptr},
      {.kind = GPUPOOL_ARG_INT, .int_ = COUNT},
  };
  check(gpupool_kernel_launch_with(p->kernel, p->compute, grid, block, 0, args, 3));
}

/* Says what the kernel reads and writes, and so the kernel follows the upload. */
static void with_guards(pipeline *p) {
  gpupool_use uses[] = {{.buffer = p->input}, {.buffer = p->output, .write = true}};
  gpupool_view views[2];
  gpupool_guard guard;
  check(gpupool_stream_guard(p->compute, uses, 2, views, 2, &guard));
  p->input_ptr = views[0].ptr;
  p->output_ptr = views[1].ptr;
  launch(p);
  check(gpupool_guard_release(guard));
}

/* Makes the classic mistake: uses the addresses of an earlier guard, with no order. */
static void without_guards(pipeline *p) {
  launch(p);
  check(gpupool_stream_synchronize(p->compute));
}

/* The deadline turns a deadlock into a failed check. */
static void stall(void *resume) {
  struct timespec deadline = {.tv_sec = time(NULL) + MAX_STALL_S};
  while (sem_timedwait(resume, &deadline) != 0 && errno == EINTR) {
  }
}

/* Queues an upload behind a stall, calls compute, ends the stall, and counts wrong results. */
static int run(pipeline *p, void (*compute)(pipeline *)) {
  static uint32_t values[COUNT], results[COUNT];
  memset(values, 0, sizeof values);
  check(gpupool_buffer_upload(p->input, values, sizeof values, p->copy, 0));
  check(gpupool_stream_synchronize(p->copy));
  for (int i = 0; i < COUNT; i++) values[i] = i + 1;

  check(gpupool_stream_enqueue(p->copy, stall, &p->resume, NULL));
  /* Staged in pinned memory, so this returns at once. */
  check(gpupool_buffer_upload(p->input, values, sizeof values, p->copy, 0));
  compute(p);
  sem_post(&p->resume);

  check(gpupool_buffer_download(p->output, results, sizeof results, 0));
  int wrong = 0;
  for (int i = 0; i < COUNT; i++) wrong += results[i] != 3 * values[i] + 1;
  return wrong;
}

static gpupool_kernel load_kernel(gpupool_pool pool, const char *path) {
  static char ptx[1 << 16];
  FILE *file = fopen(path, "rb");
  require(file != NULL, "cannot open the PTX file");
  size_t bytes = fread(ptx, 1, sizeof ptx, file);
  require(feof(file), "cannot read the whole PTX file");
  fclose(file);

  gpupool_module module;
  gpupool_kernel kernel;
  check(gpupool_pool_load_module(pool, ptx, bytes, &module));
  check(gpupool_module_kernel(module, "transform", &kernel));
  return kernel;
}

int main(int argc, char **argv) {
  require(argc == 3, "usage: pipeline DEVICE PTX");
  require(gpupool_abi_version() == GPUPOOL_ABI_VERSION, "the library does not match gpupool.h");
  gpupool_pool pool;
  gpupool_device_info device = {.struct_size = sizeof device};
  check(gpupool_open(argv[1], NULL, &pool));
  check(gpupool_pool_get_info(pool, &device));

  pipeline p = {0};
  sem_init(&p.resume, 0, 0);
  check(gpupool_pool_new_stream(pool, &p.copy));
  check(gpupool_pool_new_stream(pool, &p.compute));
  check(gpupool_pool_alloc(pool, COUNT, sizeof(uint32_t), p.copy, NULL, &p.input));
  check(gpupool_pool_alloc(pool, COUNT, sizeof(uint32_t), p.compute, NULL, &p.output));
  if (strcmp(device.driver, "cuda") == 0) p.kernel = load_kernel(pool, argv[2]);

  int guarded = run(&p, with_guards);
  int unguarded = run(&p, without_guards);
  check(gpupool_pool_close(pool)); /* and with it, all that came from it */
  printf("C       on %s: %d of %d values wrong with guards, %d without\n", device.device, guarded,
         COUNT, unguarded);
  require(guarded == 0 && unguarded == COUNT, "expected none wrong with guards, and all without");
  return EXIT_SUCCESS;
}
