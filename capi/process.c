// The library's place in the host process: fork, exit, and each thread's last error.
#define _GNU_SOURCE
#include "process.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

bool gp_forked;
__thread bool gp_in_host_function;

static pthread_key_t last_error; // its destructor frees the message when the thread exits
static __thread bool last_error_is_hopeless __attribute__((tls_model("initial-exec")));

static void on_fork_child(void) { gp_forked = true; }

// The priority makes this run before the Go runtime starts its threads.
__attribute__((constructor(101))) static void process_init(void) {
  pthread_key_create(&last_error, free);
  pthread_atfork(NULL, NULL, on_fork_child);
}

void gp_set_error(char *message, bool hopeless) {
  last_error_is_hopeless = hopeless;
  free(pthread_getspecific(last_error));
  if (pthread_setspecific(last_error, message) != 0) free(message);
}

gpupool_status gp_refuse(const char *call) {
  const char *why =
      gp_forked ? "in a forked child, because the parent had already loaded gpupool; start the child "
                  "with spawn instead (in Python, multiprocessing.get_context(\"spawn\"))"
                : "inside a host function, which may only close, release or discard handles; to do "
                  "more when work finishes, have a fence notify you";
  char *message;
  gp_set_error(asprintf(&message, "%s cannot be called %s", call, why) < 0 ? NULL : message, false);
  return gp_forked ? GPUPOOL_ERR_FORKED : GPUPOOL_ERR_UNSUPPORTED;
}

void gp_quiesce_at_exit(void) { atexit(gpupool_quiesce); }

void gp_run_destroy(uintptr_t destroy, uintptr_t user_data, bool in_stream) {
  CALL_OUT(in_stream, ((gpupool_destroy)destroy)((void *)user_data));
}

PUBLIC uint32_t gpupool_abi_version(void) { return GPUPOOL_ABI_VERSION; }

PUBLIC const char *gpupool_last_error(void) {
  const char *message = pthread_getspecific(last_error);
  return message ? message : "";
}

PUBLIC bool gpupool_last_error_is_hopeless(void) { return last_error_is_hopeless; }

PUBLIC void gpupool_string_free(char *string) { free(string); }
