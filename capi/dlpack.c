// Managed tensors that hold an export, as include/gpupool_dlpack.h describes. Bindings fill them in.
#include <stdlib.h>

#include "process.h"

// Only a Python process has these, and only it makes capsules.
__attribute__((weak)) int PyCapsule_IsValid(void *capsule, const char *name);
__attribute__((weak)) void *PyCapsule_GetPointer(void *capsule, const char *name);

PUBLIC void *gpupool_dlpack_new(gpupool_handle export_, size_t bytes) {
  gpupool_handle *room = calloc(bytes / sizeof *room + 2, sizeof *room);
  if (!room) return NULL;
  room[0] = export_;
  return room + 1;
}

PUBLIC void gpupool_dlpack_delete(void *managed) {
  if (!managed) return;
  gpupool_handle *room = (gpupool_handle *)managed - 1;
  gpupool_discard(room[0]);
  free(room);
}

PUBLIC void gpupool_dlpack_drop_capsule(void *capsule) {
  // A consumer renames the capsule when it takes the tensor.
  static const char *const untaken[] = {"dltensor", "dltensor_versioned"};
  for (size_t i = 0; i < 2 && PyCapsule_IsValid; i++) {
    if (PyCapsule_IsValid(capsule, untaken[i])) {
      gpupool_dlpack_delete(PyCapsule_GetPointer(capsule, untaken[i]));
    }
  }
}
