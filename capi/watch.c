#include "watch.h"

struct watch_table *_Atomic gp_watches;

HIDDEN void gp_use_watches(uintptr_t table) { gp_watches = (struct watch_table *)table; }
