// Uses the library generated from the fixture. TestFixture runs it.
#include <assert.h>
#include <string.h>

#include "gpupool.h"

static void count(void *calls) { ++*(int *)calls; }

static void test_structs_of_older_and_newer_headers(void) {
  gpupool_counter counter;
  gpupool_counter_options older = {offsetof(gpupool_counter_options, suffix), 4, "unseen", true};
  assert(gpupool_open("old", &older, &counter) == GPUPOOL_OK);

  gpupool_counter_info short_info = {.struct_size = offsetof(gpupool_counter_info, total), .total = -1};
  assert(gpupool_counter_get_info(counter, &short_info) == GPUPOOL_OK);
  assert(strcmp(short_info.name, "old") == 0 && short_info.total == -1);

  struct {
    gpupool_counter_info known;
    int64_t later;
  } long_info = {{.struct_size = sizeof long_info}, -1};
  assert(gpupool_counter_get_info(counter, &long_info.known) == GPUPOOL_OK);
  assert(long_info.known.total == 4 && long_info.known.self == counter && long_info.later == 0);

  struct {
    gpupool_counter_options known;
    int64_t later;
  } newer = {{.struct_size = sizeof newer}, 0};
  assert(gpupool_open("new", &newer.known, &counter) == GPUPOOL_OK);
  newer.later = 1;
  assert(gpupool_open("new", &newer.known, &counter) == GPUPOOL_ERR_INVALID_ARGUMENT);
}

static void test_user_data_is_destroyed_once(void) {
  gpupool_counter counter;
  assert(gpupool_open("c", NULL, &counter) == GPUPOOL_OK);
  int calls = 0;
  assert(gpupool_counter_run(counter, count, &calls, count) == GPUPOOL_OK && calls == 2);
  assert(gpupool_counter_run(NULL, count, &calls, count) != GPUPOOL_OK && calls == 3);
  assert(gpupool_counter_run(counter, NULL, &calls, count) != GPUPOOL_OK && calls == 4);
  assert(gpupool_counter_probe(counter, NULL, &calls, count) == GPUPOOL_OK && calls == 5);
  gpupool_quiesce();
  assert(gpupool_counter_run(counter, count, &calls, count) == GPUPOOL_OK && calls == 5);
}

static void test_a_method_added_in_go_alone(void) {
  gpupool_counter counter;
  gpupool_counter_options options = {.struct_size = sizeof options, .start = 21};
  int64_t twice;
  assert(gpupool_open("c", &options, &counter) == GPUPOOL_OK);
  assert(gpupool_counter_twice_over(counter, &twice) == GPUPOOL_OK && twice == 42);
}

int main(void) {
  test_structs_of_older_and_newer_headers();
  test_a_method_added_in_go_alone();
  test_user_data_is_destroyed_once();
}
