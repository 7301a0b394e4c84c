// What the runner (runner.c) gives its verbs (verbs.c and callbacks.c).
#ifndef RUNNER_H
#define RUNNER_H

#include <gpupool.h>

enum { MAX_WORDS = 32, PATIENCE_SECONDS = 10 };

typedef enum {
  NUMBER, POOL, STREAM, FENCE, BUFFER, GUARD, PARTITIONED,
  TRANSACTION, SCOPE, ARENA, MODULE, KERNEL, SUBSCRIPTION, EXPORT, FRAMEWORK,
} value_kind;

typedef struct {
  value_kind kind;
  int64_t bits;
} value;

extern const char *directory, *device;

// The arguments of the current step. "-" is the number zero and the null handle.
extern int argument_count;
const char *word(int i);
bool word_is(int i, const char *text);
value argument(int i);
static inline int64_t number(int i) { return argument(i).bits; }
static inline void *handle(int i) { return (void *)(intptr_t)argument(i).bits; }

// Each adds a result to the current step.
void give(int64_t number);
void give_handle(value_kind kind, void *handle);

// These leave the current step: check if the call has failed, and fail always.
void check(gpupool_status status);
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

void perform(const char *verb);
gpupool_status end(value handle);

// Callbacks, which are counted, and the stall.
void count_notice(void *unused, gpupool_status status);
void close_and_count(void *buffer, int64_t bytes);
int await_callbacks(int wanted);
void stall(void);
void resume(void);
bool stall_gave_up(void);
void reset_callbacks(void);

#endif
