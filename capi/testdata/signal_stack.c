// Rust takes a thread's signal stack away before the thread's last destructors and exit handlers run.
// Go would abort if it then sent that thread a signal.
#include <gpupool.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { STACK_BYTES = 1 << 16, BLOCKS = 1000000 };

static void check(gpupool_status status) {
  if (status == GPUPOOL_OK) return;
  fprintf(stderr, "%s\n", gpupool_last_error());
  exit(1);
}

int main(void) {
  stack_t stack = {.ss_sp = malloc(STACK_BYTES), .ss_size = STACK_BYTES};
  if (sigaltstack(&stack, NULL)) return 1;
  gpupool_pool pool;
  check(gpupool_open("host", NULL, &pool));

  stack.ss_flags = SS_DISABLE;
  if (sigaltstack(&stack, NULL)) return 1;
  static int64_t sizes[BLOCKS];
  static gpupool_ptr ptrs[BLOCKS];
  for (int i = 0; i < BLOCKS; i++) sizes[i] = 256;
  check(gpupool_pool_alloc_raw_batch(pool, sizes, BLOCKS, 0, ptrs, BLOCKS)); // long enough to be preempted
  check(gpupool_pool_close(pool));
  return 0;
}
