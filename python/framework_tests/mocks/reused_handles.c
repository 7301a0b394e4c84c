// Makes the fake libcuda treat stream handles as the real one does: the next stream gets the handle
// of the last that was destroyed, whose work goes on, and using a destroyed handle ends the
// process. This library links to the fake one, and its symbols are found first.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define QUOTE(name) #name
#define FAKE(name) ((__typeof__(&name))dlsym(RTLD_NEXT, QUOTE(name)))

// The handles that have ever been destroyed, each with the stream that has it now, if any.
static struct reuse {
  CUstream handle, stream;
} reuses[1024], *end = reuses;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct reuse* find(CUstream handle) {
  struct reuse* r = reuses;
  while (r < end && r->handle != handle) r++;
  return r;
}

static CUstream stream_of(CUstream handle) {
  pthread_mutex_lock(&lock);
  struct reuse* r = find(handle);
  if (r < end && !(handle = r->stream)) {
    fputs("A destroyed stream's handle was used.\n", stderr);
    abort();
  }
  pthread_mutex_unlock(&lock);
  return handle;
}

CUresult cuStreamCreate(CUstream* s, unsigned flags) {
  CUresult result = FAKE(cuStreamCreate)(s, flags);
  pthread_mutex_lock(&lock);
  for (struct reuse* r = end; !result && r-- > reuses;) {
    if (r->stream) continue;
    r->stream = *s, *s = r->handle;
    break;
  }
  pthread_mutex_unlock(&lock);
  return result;
}

CUresult cuStreamDestroy(CUstream s) {
  CUresult result = FAKE(cuStreamDestroy)(stream_of(s));
  pthread_mutex_lock(&lock);
  struct reuse* r = find(s);
  if (r == end && ++end == reuses + sizeof reuses / sizeof *reuses) abort();
  *r = (struct reuse){s, NULL};
  pthread_mutex_unlock(&lock);
  return result;
}

#define WRAP(name, parameters, ...)        \
  CUresult name parameters {               \
    static __typeof__(&name) _Atomic fake; \
    if (!fake) fake = FAKE(name);          \
    s = stream_of(s);                      \
    return fake(__VA_ARGS__);              \
  }

WRAP(cuStreamSynchronize, (CUstream s), s)
WRAP(cuStreamGetId, (CUstream s, unsigned long long* id), s, id)
WRAP(cuStreamGetCtx, (CUstream s, CUcontext* context), s, context)
WRAP(cuStreamGetCtx_v2, (CUstream s, CUcontext* context, CUgreenCtx* green), s, context, green)
WRAP(cuStreamWaitEvent, (CUstream s, CUevent e, unsigned flags), s, e, flags)
WRAP(cuEventRecord, (CUevent e, CUstream s), e, s)
WRAP(cuLaunchHostFunc, (CUstream s, CUhostFn function, void* data), s, function, data)
WRAP(cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream s), to, from, bytes,
     s)
WRAP(cuMemsetD8Async, (CUdeviceptr to, unsigned char value, size_t count, CUstream s), to, value,
     count, s)
WRAP(cuStreamBeginCapture, (CUstream s, CUstreamCaptureMode mode), s, mode)
WRAP(cuStreamEndCapture, (CUstream s, CUgraph* graph), s, graph)
WRAP(cuStreamIsCapturing, (CUstream s, CUstreamCaptureStatus* status), s, status)
WRAP(cuStreamGetCaptureInfo,
     (CUstream s, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
      const CUgraphNode** nodes, const CUgraphEdgeData** edges, size_t* count),
     s, status, id, graph, nodes, edges, count)
WRAP(cuGraphLaunch, (CUgraphExec graph, CUstream s), graph, s)

// torch.cuda.init() asks this, which the fake lacks.
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, CUDA_SUCCESS;
}
