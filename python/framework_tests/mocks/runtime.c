// The calls that PyTorch's allocator and the tests make to the CUDA runtime, on the fake libcuda.
// It is preloaded over the real libcudart, and compiled against that one's headers. The two APIs
// number their errors alike.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static __thread int device;
static __thread cudaError_t last_error;

static cudaError_t note(CUresult result) {
  return result ? last_error = (cudaError_t)result : cudaSuccess;
}

static void enter(void) {
  CUcontext context;
  if (!cuCtxGetCurrent(&context) && !context) cudaSetDevice(device);
}

#define DRIVER(call) (enter(), note(call))

// Devices

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
cudaError_t cudaDriverGetVersion(int* version) { return note(cuDriverGetVersion(version)); }
cudaError_t cudaGetDeviceCount(int* count) { return note(cuDeviceGetCount(count)); }
cudaError_t cudaGetDevice(int* current) { return *current = device, cudaSuccess; }
cudaError_t cudaSetDevice(int next) {
  CUcontext context;
  cuDevicePrimaryCtxRetain(&context, device = next);
  return note(cuCtxSetCurrent(context));
}
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int of) {
  *properties = (struct cudaDeviceProp){.name = "Fake GPU", .major = 9, .multiProcessorCount = 1};
  return note(cuDeviceTotalMem(&properties->totalGlobalMem, of));
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -1, cudaSuccess;
}
cudaError_t cudaDeviceSynchronize(void) {
  CUcontext context;
  CUevent event;
  if (DRIVER(cuCtxGetCurrent(&context)) || note(cuEventCreate(&event, 0))) return last_error;
  CUresult result = cuCtxRecordEvent(context, event) ?: cuEventSynchronize(event);
  cuEventDestroy(event);
  return note(result);
}

// PyTorch looks up many driver calls at once, and insists on some that it then never makes.

static CUresult unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

// Expandable segments name no alignment and may name an address, neither of which the fake expects.
static CUresult reserve(CUdeviceptr* start, size_t bytes, size_t align, CUdeviceptr wanted,
                        unsigned long long flags) {
  if (!wanted) return cuMemAddressReserve(start, bytes, align ?: 2 << 20, 0, flags);
  *start = (CUdeviceptr)mmap((void*)wanted, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult* status) {
  *function = strcmp(name, "cuMemAddressReserve") ? dlsym(RTLD_DEFAULT, name) ?: (void*)unsupported
                                                  : (void*)reserve;
  *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Memory. The fake's pinned memory is as good as any, and is barred in a capture as cudaMalloc is.

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return DRIVER(cuMemGetInfo(available, total));
}
cudaError_t cudaMalloc(void** ptr, size_t bytes) { return DRIVER(cuMemHostAlloc(ptr, bytes, 0)); }
cudaError_t cudaFree(void* ptr) { return cudaDeviceSynchronize() ?: note(cuMemFreeHost(ptr)); }
cudaError_t cudaHostAlloc(void** ptr, size_t bytes, unsigned flags) {
  return cudaMalloc(ptr, bytes);
}
cudaError_t cudaFreeHost(void* ptr) { return cudaFree(ptr); }
cudaError_t cudaMemsetAsync(void* ptr, int value, size_t bytes, cudaStream_t s) {
  return DRIVER(cuMemsetD8Async((CUdeviceptr)ptr, value, bytes, s));
}

// The fake would make the host wait for a copy within pinned memory. A graph may repeat the copy,
// so its description is never freed.
struct copy {
  void* to;
  const void* from;
  size_t bytes;
};
static void run_copy(void* data) {
  struct copy* copy = data;
  memcpy(copy->to, copy->from, copy->bytes);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t s) {
  struct copy* copy = malloc(sizeof *copy);
  *copy = (struct copy){to, from, bytes};
  return cudaLaunchHostFunc(s, run_copy, copy);
}

// Streams and events

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned flags) {
  return DRIVER(cuStreamCreate(s, flags));
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned flags, int priority) {
  return cudaStreamCreateWithFlags(s, flags);
}
cudaError_t cudaStreamDestroy(cudaStream_t s) { return DRIVER(cuStreamDestroy(s)); }
cudaError_t cudaStreamSynchronize(cudaStream_t s) { return DRIVER(cuStreamSynchronize(s)); }
cudaError_t cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t e, unsigned flags) {
  return DRIVER(cuStreamWaitEvent(s, e, flags));
}
cudaError_t cudaLaunchHostFunc(cudaStream_t s, cudaHostFn_t function, void* data) {
  return DRIVER(cuLaunchHostFunc(s, function, data));
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned flags) {
  return DRIVER(cuEventCreate(e, flags));
}
cudaError_t cudaEventDestroy(cudaEvent_t e) { return DRIVER(cuEventDestroy(e)); }
cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) { return DRIVER(cuEventRecord(e, s)); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned flags) {
  return cudaEventRecord(e, s);
}
cudaError_t cudaEventQuery(cudaEvent_t e) { return DRIVER(cuEventQuery(e)); }
cudaError_t cudaEventSynchronize(cudaEvent_t e) { return DRIVER(cuEventSynchronize(e)); }

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode* mode) {
  return note(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode*)mode));
}
cudaError_t cudaStreamBeginCapture(cudaStream_t s, enum cudaStreamCaptureMode mode) {
  return DRIVER(cuStreamBeginCapture(s, (CUstreamCaptureMode)mode));
}
cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t* graph) {
  return DRIVER(cuStreamEndCapture(s, graph));
}
cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus* status) {
  return DRIVER(cuStreamIsCapturing(s, (CUstreamCaptureStatus*)status));
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, enum cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** edges,
#endif
                                     size_t* count) {
  cuuint64_t found_id = 0;
  CUgraph found_graph = NULL;
  CUresult result = (enter(), cuStreamGetCaptureInfo_v3(s, (CUstreamCaptureStatus*)status,
                                                        &found_id, &found_graph, NULL, NULL, NULL));
  if (id) *id = found_id;
  if (graph) *graph = found_graph;
  if (count) *count = 0;
  return note(result);
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* exec, cudaGraph_t graph,
                                          unsigned long long flags) {
  return DRIVER(cuGraphInstantiateWithFlags(exec, graph, flags));
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t s) {
  return DRIVER(cuGraphLaunch(exec, s));
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t exec) { return DRIVER(cuGraphExecDestroy(exec)); }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return DRIVER(cuGraphDestroy(graph)); }
