// The parts of a scenario that run on other threads.
#include <pthread.h>
#include <time.h>

#include "runner.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static intptr_t callbacks, resumes, given_up;

static void add(intptr_t *counter, intptr_t amount) {
  pthread_mutex_lock(&lock);
  *counter += amount;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
}

// Returns the counter once it has reached a value, or patience has run out.
static intptr_t await(const intptr_t *counter, intptr_t wanted) {
  struct timespec deadline;
  timespec_get(&deadline, TIME_UTC);
  deadline.tv_sec += PATIENCE_SECONDS;
  pthread_mutex_lock(&lock);
  while (*counter < wanted && pthread_cond_timedwait(&changed, &lock, &deadline) == 0) continue;
  intptr_t reached = *counter;
  pthread_mutex_unlock(&lock);
  return reached;
}

void count_notice(void *unused, gpupool_status status) {
  (void)unused;
  add(&callbacks, status == GPUPOOL_OK);
}

void close_and_count(void *buffer, int64_t bytes) {
  add(&callbacks, bytes > 0 && gpupool_buffer_close(buffer) == GPUPOOL_OK);
}

int await_callbacks(int wanted) { return await(&callbacks, wanted); }

static void wait_for_resume(void *ticket) { add(&given_up, await(&resumes, (intptr_t)ticket) < (intptr_t)ticket); }

void stall(void) { check(gpupool_stream_enqueue(handle(0), wait_for_resume, (void *)(resumes + 1), NULL)); }

void resume(void) { add(&resumes, 1); }

bool stall_gave_up(void) { return await(&given_up, 0) > 0; }

void reset_callbacks(void) {
  pthread_mutex_lock(&lock);
  callbacks = given_up = 0;
  pthread_mutex_unlock(&lock);
}
