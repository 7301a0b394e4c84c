// Lets the Go runtime share a process with .NET, on Linux with glibc.
//
// Go moves every signal handler to the alternate stack, since a goroutine stack has no room for one.
// That crashes .NET: its SIGRTMIN handler overflows the alternate stack, and any handler run there
// can overwrite the signal frame of a NullReferenceException in progress. So, under .NET only:
//
//   1. Go changes no signal handler.
//   2. A thread that may be on a goroutine stack has every asynchronous signal blocked: Go's own
//      threads always, and the host's for the length of a call (CALL_GO).
//
// There, each call costs two system calls, and a nil dereference in Go kills the process. The library
// must not use os/signal, os/exec or the profiler.
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "process.h"

#define REBLOCK SIGSTKFLT // Linux never sends it, and Go always unblocks it

// The linker's --wrap=f (see main.go) sends this library's calls of f to __wrap_f.
int __real_sigaction(int, const struct sigaction *, struct sigaction *);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
HIDDEN void __real_x_cgo_bindm(void *); // hidden, so that the link fails if Go ever drops it

bool gp_dotnet;
sigset_t gp_async_signals;

// Edits the mask that the thread resumes with. See launch_thread.
static void on_reblock(int sig, siginfo_t *info, void *context) {
  (void)sig, (void)info;
  sigset_t *mask = &((ucontext_t *)context)->uc_sigmask;
  for (int s = 1; s < NSIG; s++)
    if (sigismember(&gp_async_signals, s) == 1) sigaddset(mask, s);
}

// The priority makes this run before the Go runtime's constructor.
__attribute__((constructor(101))) static void dotnet_init(void) {
  // .NET is known by its SIGRTMIN handler: a single-file app has no libcoreclr.so to look for.
  struct sigaction action;
  __real_sigaction(SIGRTMIN, NULL, &action);
  gp_dotnet = action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN &&
              !(action.sa_flags & SA_ONSTACK);
  if (!gp_dotnet) return;

  static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
  sigfillset(&gp_async_signals);
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
    sigdelset(&gp_async_signals, faults[i]);

  action = (struct sigaction){.sa_sigaction = on_reblock, .sa_flags = SA_SIGINFO | SA_RESTART};
  __real_sigaction(REBLOCK, &action, NULL);
}

// Rule 1.
HIDDEN int __wrap_sigaction(int sig, const struct sigaction *action, struct sigaction *old) {
  return __real_sigaction(sig, gp_dotnet ? NULL : action, old);
}

struct launch {
  void *(*start)(void *);
  void *arg;
};

// Rule 2 on Go's own threads. As one starts, before it runs any goroutine, Go unblocks SIGCHLD and a
// few others. A REBLOCK left pending fires then, and blocks them again.
static void *launch_thread(void *boxed) {
  struct launch launch = *(struct launch *)boxed;
  free(boxed);
  pthread_sigmask(SIG_BLOCK, &gp_async_signals, NULL);
  raise(REBLOCK);
  return launch.start(launch.arg);
}

HIDDEN int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attr,
                                 void *(*start)(void *), void *arg) {
  if (!gp_dotnet) return __real_pthread_create(thread, attr, start, arg);
  struct launch *launch = malloc(sizeof *launch);
  if (!launch) return EAGAIN;
  *launch = (struct launch){start, arg};
  int err = __real_pthread_create(thread, attr, launch_thread, launch);
  if (err) free(launch);
  return err;
}

// Rule 2 on a host thread's first call. Go unblocks the same signals, SIGRTMIN among them, then
// calls this, and only then leaves the thread's ordinary stack.
HIDDEN void __wrap_x_cgo_bindm(void *g) {
  if (gp_dotnet) pthread_sigmask(SIG_BLOCK, &gp_async_signals, NULL);
  __real_x_cgo_bindm(g);
}
