// What is far cheaper here than inside Go: to ask the driver whether a stream is being captured, and
// to leave a free for later. core/internal/watch owns the table and explains it.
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

enum { GP_ID_BITS = 8, GP_TRAY_PLACES = 7 };

struct tray {
  _Atomic uint64_t owner;
  _Atomic uint64_t addrs[GP_TRAY_PLACES];
};

struct watch_table {
  struct watch slots[128];
  struct tray trays[128];
  _Atomic uint64_t ids[1 << GP_ID_BITS];
  int (*_Atomic ask_capture)(uintptr_t stream, int *capture_status);
  int (*_Atomic ask_id)(uintptr_t stream, uint64_t *id);
};

#define GP_VOUCHED (1ull << 63)

HIDDEN extern struct watch_table *_Atomic gp_watches;

// Returns the handle, with its top bit set if its stream is known to be in no capture.
static inline uint64_t gp_vouch(uint64_t handle) {
  if (UNLIKELY(handle & GP_VOUCHED)) return UINT64_MAX; // no handle has that bit
  struct watch_table *table = atomic_load_explicit(&gp_watches, memory_order_acquire);
  if (UNLIKELY(!table)) return handle;
  struct watch *watch = &table->slots[handle >> 56];
  if (!atomic_load_explicit(&watch->stream, memory_order_relaxed)) return handle;

  watch->readers++; // the stream is not destroyed while there are any
  uintptr_t stream = watch->stream;
  int status;
  bool outside = stream && watch->ask(stream, &status) == 0 && status == 0;
  watch->readers--;
  return outside ? handle | GP_VOUCHED : handle;
}

// The same for a CUstream, whose id it leaves in the table. A lasting one needs no telling apart.
static inline uintptr_t gp_vouch_foreign(uintptr_t stream, bool lasting) {
  const uintptr_t legacy = 1;
  struct watch_table *table = atomic_load_explicit(&gp_watches, memory_order_acquire);
  if (stream <= legacy || !table || !table->ask_capture) return stream;

  int status;
  uint64_t id;
  if (table->ask_capture(stream, &status) || status) return stream;
  if (lasting) return stream | GP_VOUCHED;
  if (table->ask_id(stream, &id)) return stream;
  _Atomic uint64_t *found = &table->ids[stream * 0x9e3779b97f4a7c15 >> (64 - GP_ID_BITS)];
  if (*found != id) *found = id;
  return stream | GP_VOUCHED;
}

// Leaves an address in the handle's tray, and reports whether there was one, with room.
static inline bool gp_leave(uint64_t handle, uint64_t addr) {
  struct watch_table *table = atomic_load_explicit(&gp_watches, memory_order_acquire);
  if (UNLIKELY(!table || !handle)) return false;
  struct tray *tray = &table->trays[(handle & ~GP_VOUCHED) >> 56];
  if (UNLIKELY(tray->owner != handle)) return false;
  for (int i = 0; i < GP_TRAY_PLACES; i++) {
    uint64_t empty = 0;
    if (!tray->addrs[i] && atomic_compare_exchange_strong(&tray->addrs[i], &empty, addr)) return true;
  }
  return false;
}

#endif
