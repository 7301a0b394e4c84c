// What the C tests share.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpupool.h"

#define CHECK(condition)                                                   \
  do {                                                                     \
    if (!(condition)) {                                                    \
      fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__,   \
              #condition, gpupool_last_error());                           \
      exit(1);                                                             \
    }                                                                      \
  } while (0)

#define OK(call) CHECK((call) == GPUPOOL_OK)
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(gpupool_last_error(), text))

static gpupool_pool pool;
static gpupool_stream stream;

static void open_pool(void) {
  const char *device = getenv("GPUPOOL_TEST_DEVICE");
  OK(gpupool_open(device ? device : "host", NULL, &pool));
  OK(gpupool_pool_new_stream(pool, &stream));
}
