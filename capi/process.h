// What must happen outside Go, around every call into it and out of it. See process.c and dotnet.c.
#ifndef GPUPOOL_PROCESS_H
#define GPUPOOL_PROCESS_H

#include <signal.h>

#include "../include/gpupool.h"

#define PUBLIC __attribute__((visibility("default")))
#define HIDDEN __attribute__((visibility("hidden")))
#define UNLIKELY(condition) __builtin_expect(condition, 0)

HIDDEN extern bool gp_forked;
HIDDEN extern bool gp_dotnet;
HIDDEN extern sigset_t gp_async_signals;

// Go already makes the library use static TLS, of which a process has little to spare.
HIDDEN extern __thread bool gp_in_host_function __attribute__((tls_model("initial-exec")));

// A forked child has none of Go's threads, and a host function must not reach the driver.
static inline bool gp_barred(void) { return UNLIKELY(gp_forked | gp_in_host_function); }

// Fails a call that is barred.
HIDDEN gpupool_status gp_refuse(const char *call);

// Makes message, which came from malloc, this thread's last error.
HIDDEN void gp_set_error(char *message, bool hopeless);

HIDDEN void gp_quiesce_at_exit(void);
HIDDEN void gp_run_destroy(uintptr_t destroy, uintptr_t user_data, bool in_stream);

#define WITH_ASYNC_SIGNALS(how, statement)                   \
  do {                                                       \
    if (UNLIKELY(gp_dotnet)) {                               \
      sigset_t mask_before;                                  \
      pthread_sigmask(how, &gp_async_signals, &mask_before); \
      statement;                                             \
      pthread_sigmask(SIG_SETMASK, &mask_before, NULL);      \
    } else {                                                 \
      statement;                                             \
    }                                                        \
  } while (0)

// Runs a statement that enters Go. Blocking signals cannot stall .NET's collector, which does not
// wait for native code.
#define CALL_GO(statement) WITH_ASYNC_SIGNALS(SIG_BLOCK, statement)

// Runs a statement that calls the host. Go has left the goroutine stack by now, and managed code
// needs its signals.
#define CALL_OUT(in_stream, statement)          \
  do {                                          \
    bool was_inside = gp_in_host_function;      \
    gp_in_host_function |= in_stream;           \
    WITH_ASYNC_SIGNALS(SIG_UNBLOCK, statement); \
    gp_in_host_function = was_inside;           \
  } while (0)

#endif
