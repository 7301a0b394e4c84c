// What the C programs here share.
#ifndef CHECK_H
#define CHECK_H

#include <gpupool.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                                                    \
  do {                                                                                                      \
    if (!(condition)) {                                                                                     \
      fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition, gpupool_last_error()); \
      _Exit(1);                                                                                             \
    }                                                                                                       \
  } while (0)

#define OK(call) CHECK((call) == GPUPOOL_OK)
#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline const char *test_device(void) {
  const char *device = getenv("GPUPOOL_TEST_DEVICE");
  return device ? device : "host";
}

#endif
