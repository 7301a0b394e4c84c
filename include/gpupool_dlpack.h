/* The parts of a DLPack export that must be native code. A consumer may drop its array on any
 * thread, without the GIL, or after its interpreter has gone.
 */
#ifndef GPUPOOL_DLPACK_H
#define GPUPOOL_DLPACK_H

#include "gpupool.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Returns zeroed room for a managed tensor and its shape, which takes over the export. Returns NULL,
 * and takes over nothing, if the host is out of memory.
 */
void *gpupool_dlpack_new(gpupool_export export_, size_t bytes);

/* The deleter of such a tensor, versioned or not. It frees the room and discards the export. */
void gpupool_dlpack_delete(void *managed);

/* The destructor of a Python capsule that holds such a tensor. It deletes one that nobody took. */
void gpupool_dlpack_drop_capsule(void *capsule);

#ifdef __cplusplus
}
#endif

#endif /* GPUPOOL_DLPACK_H */
