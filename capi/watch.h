// Asks the driver whether a handle's stream is being captured, which is far cheaper here than from
// inside Go. core/internal/watch owns the table and explains it.
#ifndef GPUPOOL_WATCH_H
#define GPUPOOL_WATCH_H

#include <stdatomic.h>

#include "process.h"

struct watch {
  _Atomic uintptr_t stream;
  int (*_Atomic ask)(uintptr_t stream, int *capture_status);
  _Atomic int64_t readers;
  char padding[40];
};

HIDDEN extern struct watch *_Atomic gp_watches;

// Returns the handle, with its top bit set if its stream is known to be in no capture.
static inline uint64_t gp_vouch(uint64_t handle) {
  const uint64_t vouched = 1ull << 63;
  if (UNLIKELY(handle & vouched)) return UINT64_MAX; // no handle has that bit
  struct watch *table = atomic_load_explicit(&gp_watches, memory_order_acquire);
  if (UNLIKELY(!table)) return handle;
  struct watch *watch = &table[handle >> 56];
  if (!atomic_load_explicit(&watch->stream, memory_order_relaxed)) return handle;

  watch->readers++; // the stream is not destroyed while there are any
  uintptr_t stream = watch->stream;
  int status;
  bool outside = stream && watch->ask(stream, &status) == 0 && status == 0;
  watch->readers--;
  return outside ? handle | vouched : handle;
}

#endif
