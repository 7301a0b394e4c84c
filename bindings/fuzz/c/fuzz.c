// Makes every call of the C ABI with seeded arguments, good and bad: first on one thread, then on
// several that close what the others are using. Nothing may crash, hang or report an internal fault.
//
// Usage: fuzz SCRATCH_DIRECTORY [FIRST_SEED [EPISODES]]
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "../../testdata/check.h"
#include "draw.h"

enum { EPISODES = 400, CALLS_PER_EPISODE = 400, RACERS = 4, PATIENCE_SECONDS = 60 };

struct call {
  const char *name;
  gpupool_status (*make)(void);
  bool ends_a_handle;
};

static void on_gpupool_host_func(void *data) { CHECK(data == NULL); }
static void on_gpupool_notice(void *data, gpupool_status status) { CHECK(data == NULL && status != GPUPOOL_ERR_INTERNAL); }

static void on_gpupool_pressure_handler(void *data, int64_t bytes) {
  CHECK(data == NULL && bytes > 0);
  gpupool_buffer_close(draw_handle("gpupool_buffer"));
}

#include "calls.h"

static atomic_long successes[COUNT(calls)], refusals;
static uint64_t seed;
static bool racing;
static const char *_Atomic in_progress[RACERS];

static void tell_where(void) {
  fprintf(stderr, "FAILED with seed %" PRIu64 "%s, in", seed, racing ? ", while racing" : "");
  for (int i = 0; i < RACERS; i++) fprintf(stderr, " %s", in_progress[i] ? in_progress[i] : "");
  fprintf(stderr, "\n");
}

static void on_hang(int signal) {
  tell_where();
  _Exit(128 + signal);
}

static const char *fault_of(gpupool_status status) {
  if (status == GPUPOOL_OK) return must_fail() ? "an invalid handle was accepted" : NULL;
  if (status < 0 || status >= GPUPOOL_ERR_FORKED) return gpupool_last_error();
  return *gpupool_last_error() ? NULL : "the error has no message";
}

static void *make_calls(void *number) {
  uintptr_t thread = (uintptr_t)number;
  begin_thread(seed * RACERS + thread);
  for (int made = 0; made < CALLS_PER_EPISODE / (racing ? 2 : 1);) {
    size_t i = draw_below(COUNT(calls));
    // Pools must last a while, and one should be the usual one, or few calls would get past their checks.
    bool on_pools = strstr("gpupool_open gpupool_default_pool gpupool_close_default_pool gpupool_pool_close", calls[i].name);
    if (draw_below(on_pools ? 8 : calls[i].ends_a_handle && !racing ? 3 : 1)) continue;
    made++;

    in_progress[thread] = calls[i].name;
    begin_call();
    gpupool_status status = calls[i].make();
    const char *fault = fault_of(status);
    if (fault) tell_where(), fprintf(stderr, "%s: %s\n", calls[i].name, fault), _Exit(1);
    ++*(status == GPUPOOL_OK ? &successes[i] : &refusals);
  }
  in_progress[thread] = NULL;
  end_thread();
  return NULL;
}

static void play_episode(void) {
  gpupool_pool pool;
  OK(gpupool_open(test_device(), &(gpupool_pool_options){sizeof(gpupool_pool_options), .limit = 64 << 20}, &pool));
  keep_handle("gpupool_pool", pool);
  for (int i = 0; i < 2; i++) {
    gpupool_stream stream;
    OK(gpupool_pool_new_stream(pool, &stream));
    keep_handle("gpupool_stream", stream);
  }
  // Chance seldom gets as far as a kernel. The host has none.
  gpupool_module module;
  gpupool_kernel kernel;
  if (gpupool_pool_load_module(pool, "idle", 4, &module) == GPUPOOL_OK) {
    OK(gpupool_module_kernel(module, "idle", &kernel));
    keep_handle("gpupool_module", module);
    keep_handle("gpupool_kernel", kernel);
  }

  alarm(PATIENCE_SECONDS);
  pthread_t threads[RACERS];
  uintptr_t count = racing ? RACERS : 1;
  for (uintptr_t i = 0; i < count; i++) CHECK(pthread_create(&threads[i], NULL, make_calls, (void *)i) == 0);
  for (uintptr_t i = 0; i < count; i++) CHECK(pthread_join(threads[i], NULL) == 0);
  OK(gpupool_pool_close(pool));
  discard_kept();
}

// Crashes kill the process unannounced, so the seed is kept where they cannot.
static void note_seed(void) {
  char path[1024];
  snprintf(path, sizeof path, "%s/last-seed", scratch_directory);
  FILE *file = fopen(path, "w");
  CHECK(file);
  fprintf(file, "%" PRIu64 "\n", seed);
  fclose(file);
}

int main(int argc, char **argv) {
  if (argc < 2) return fprintf(stderr, "usage: %s SCRATCH_DIRECTORY [FIRST_SEED [EPISODES]]\n", argv[0]), 2;
  scratch_directory = argv[1];
  uint64_t first = argc > 2 ? strtoull(argv[2], NULL, 10) : 0, episodes = argc > 3 ? strtoull(argv[3], NULL, 10) : EPISODES;
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_hang, .sa_flags = SA_ONSTACK}, NULL);

  for (seed = first; seed < first + episodes; seed++) {
    racing = seed % 2;
    note_seed();
    play_episode();
  }

  long total = 0;
  bool shallow = false;
  for (size_t i = 0; i < COUNT(calls); i++) {
    total += successes[i];
    // The host refuses kernels and foreign streams whatever the arguments.
    if (!successes[i] && episodes >= EPISODES && strcmp(test_device(), "host") != 0) {
      printf("FAILED: %s never got arguments that it accepts\n", calls[i].name);
      shallow = true;
    }
  }
  printf("fuzzed %zu calls on %s: %ld accepted, %ld refused\n", COUNT(calls), test_device(), total, (long)refusals);
  return shallow;
}
