// Stands in for .NET: handles signals without SA_ONSTACK, loads the library, and calls it from fresh
// threads in a storm of signals. A handler must never run off its thread's own stack.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "gpupool.h"

#define LOOK_UP(name) ((__typeof__(name) *)dlsym(library, #name))
#define REQUIRE(condition) ((condition) ? (void)0 : die("failed: " #condition "\n"))
#define die(text) ((void)!write(2, text, sizeof text - 1), _exit(1))

enum { ROUNDS = 150, THREADS = 4, CALLS = 40 };

static void *library;
static gpupool_pool pool;
static atomic_long handled, callbacks;

// glibc keeps a thread's descriptor at the top of its stack. Goroutine stacks lie in Go's heap.
static void on_signal(int sig) {
  (void)sig;
  stack_t alternate;
  sigaltstack(NULL, &alternate);
  uintptr_t depth = (uintptr_t)pthread_self() - (uintptr_t)__builtin_frame_address(0);
  REQUIRE(!(alternate.ss_flags & SS_ONSTACK));
  REQUIRE(depth < 1 << 20);
  handled++;
}

static bool is_blocked(int sig) {
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, NULL, &mask);
  return sigismember(&mask, sig);
}

static void host_function(void *unused) {
  (void)unused;
  REQUIRE(!is_blocked(SIGRTMIN));
  callbacks++;
}

static void *call_in(void *unused) {
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, NULL);

  gpupool_stream stream;
  REQUIRE(!LOOK_UP(gpupool_pool_new_stream)(pool, &stream));
  for (int i = 0; i < CALLS; i++) {
    gpupool_ptr ptr;
    REQUIRE(!LOOK_UP(gpupool_pool_alloc_raw)(pool, 256 << i % 8, stream, &ptr));
    REQUIRE(!LOOK_UP(gpupool_pool_free_raw)(pool, ptr, stream));
  }
  REQUIRE(!LOOK_UP(gpupool_stream_enqueue)(stream, host_function, NULL, NULL));
  REQUIRE(!LOOK_UP(gpupool_stream_synchronize)(stream));
  REQUIRE(!LOOK_UP(gpupool_stream_close)(stream));
  REQUIRE(!is_blocked(SIGRTMIN) && !is_blocked(SIGCHLD));
  return unused;
}

int main(int argc, char **argv) {
  // The main thread takes no signal, which sends them all to threads that run Go.
  const int signals[] = {SIGRTMIN, SIGCHLD};
  sigset_t storm;
  sigemptyset(&storm);
  for (int i = 0; i < 2; i++) {
    sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
    sigaddset(&storm, signals[i]);
  }
  pthread_sigmask(SIG_BLOCK, &storm, NULL);

  REQUIRE(argc == 2 && (library = dlopen(argv[1], RTLD_NOW)));
  REQUIRE(!LOOK_UP(gpupool_open)("host", NULL, &pool));

  for (int i = 0; i < 2; i++) {
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signals[i]};
    REQUIRE(!timer_create(CLOCK_MONOTONIC, &event, &timer));
    REQUIRE(!timer_settime(timer, 0, &(struct itimerspec){{0, 40000}, {0, 40000}}, NULL));
  }
  for (int round = 0; round < ROUNDS; round++) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) REQUIRE(!pthread_create(&threads[i], NULL, call_in, NULL));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  }
  REQUIRE(handled > 0 && callbacks == ROUNDS * THREADS);
}
