// A libcuda for machines without a GPU. Compiling it against the real cuda.h gives it the real
// symbols and signatures. It is strict where the driver has to be careful: about the current
// context, capture modes and peer access. It frees no handle, and knows one capture at a time.
//
// FAKE_CUDA lists defects, with commas: stub, no-device, no-count, broken, old, no-vmm, no-peers,
// peers-taken, no-register, register-fails, other-address (of registered memory, on the second
// device), finite (memory runs out), under-reports (it says that none is free) and boasts (it
// reports the newest version, whatever it lacks).
// Built with -DFAKE_VERSION=12020, it reports that version of CUDA and lacks what came later.
#define _GNU_SOURCE
#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef FAKE_VERSION
#define FAKE_VERSION CUDA_VERSION
#endif

#define OK CUDA_SUCCESS
#define NEW(type) ((type *)calloc(1, sizeof(type)))
#define CHECK(holds, error) if (!(holds)) return CUDA_ERROR_##error
#define NEEDS_CONTEXT CHECK(current(), INVALID_CONTEXT)
#define NEEDS_RELAXED CHECK(mode == CU_STREAM_CAPTURE_MODE_RELAXED || !invalidate(), STREAM_CAPTURE_UNSUPPORTED)
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)

enum { DEVICES = 2, GRANULE = 2 << 20, TOTAL_BYTES = 1 << 30, MAX = 4096 };

struct point { CUstream stream; uint64_t count; };
struct op {
    enum { WAIT, CALL, COPY, FILL, RAMP } kind;
    struct point after;
    CUhostFn fn;
    char *dst, *src;
    size_t count, width;
    unsigned value, step;
    struct op *next;
};
struct CUstream_st { CUcontext context, green; uint64_t id, queued, done; bool blocking; struct op *head, *tail; CUgraph graph; };
struct CUctx_st { CUdevice device; struct CUstream_st legacy; };
struct CUevent_st { int count; struct point points[64]; CUgraph graph; };
struct CUgraph_st { uint64_t id; bool invalid, blocking; int count; struct op ops[64], destructor; CUstream last; };
struct CUuserObject_st { struct op destructor; };
struct mapping { CUdeviceptr addr; size_t bytes; CUdevice device; bool access[DEVICES]; CUcontext whole; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static CUcontext primaries[DEVICES];
static CUstream busy[MAX];
static struct mapping mappings[MAX];
static CUdevice page_devices[MAX]; // by file descriptor
static size_t used_bytes[DEVICES];
static _Atomic uint64_t last_id;
static _Atomic CUresult fault;
static _Atomic CUgraph capture;
static __thread CUcontext stack[8];
static __thread CUstream per_thread[DEVICES];
static __thread int depth;
static __thread CUstreamCaptureMode mode;

static void unlock(int *held) { pthread_mutex_unlock(&lock); }
static CUcontext current(void) { return stack[depth]; }
static bool defect(const char *name) { return getenv("FAKE_CUDA") && strstr(getenv("FAKE_CUDA"), name); }
static bool invalidate(void) { CUgraph g = capture; return g && (g->invalid = true); }
static bool capturing(CUstream s) { return capture && s->graph == capture; }
static CUstream init_stream(CUstream s, CUcontext context, bool blocking) {
    *s = (struct CUstream_st){.context = context, .id = ++last_id, .blocking = blocking};
    return s;
}

static CUstream resolve(CUstream s) {
    if ((uintptr_t)s > 2 || !current()) return (uintptr_t)s > 2 ? s : NULL;
    if (s != CU_STREAM_PER_THREAD) return &current()->legacy;
    CUstream *own = &per_thread[current()->device];
    if (!*own || (*own)->context != current()) *own = init_stream(NEW(struct CUstream_st), current(), true);
    return *own;
}
#define RESOLVE(s) CHECK(s = resolve(s), INVALID_CONTEXT)

// Streams

static void await(struct point p) {
    LOCKED;
    while (p.stream->done < p.count) pthread_cond_wait(&progress, &lock);
}

static void await_context(CUcontext context) {
    struct point points[MAX];
    int count = 0;
    {
        LOCKED;
        for (CUstream *s = busy; s < busy + MAX; s++)
            if (*s && (*s)->context == context) points[count++] = (struct point){*s, (*s)->queued};
    }
    while (count) await(points[--count]);
}

static void run(struct op *op) {
    if (op->kind == WAIT) await(op->after);
    else if (op->kind == CALL) op->fn(op->src);
    else if (op->kind == COPY) memcpy(op->dst, op->src, op->count);
    else if (!op->dst) fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    else for (size_t i = 0; i < op->count; i++) {
        unsigned value = op->value + i * op->step;
        memcpy(op->dst + i * op->width, &value, op->width);
    }
}

static void *drain(void *slot) {
    CUstream s = *(CUstream *)slot;
    for (bool more = true; more;) {
        struct op *op = s->head;
        if (!fault) run(op);
        LOCKED;
        more = (s->head = op->next);
        if (!more) *(CUstream *)slot = NULL;
        s->done++;
        free(op);
        pthread_cond_broadcast(&progress);
    }
    return NULL;
}

static CUresult push(CUstream s, struct op op) {
    RESOLVE(s);
    LOCKED;
    if (capturing(s)) return capture->ops[capture->count++] = op, OK;
    struct op *queued = memcpy(NEW(struct op), &op, sizeof op);
    s->queued++;
    if (s->head) return s->tail = s->tail->next = queued, fault;
    s->head = s->tail = queued;
    CUstream *slot = busy;
    while (*slot) slot++;
    *slot = s;
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, drain, slot) && !pthread_detach(thread), OPERATING_SYSTEM);
    return fault;
}

static CUresult push_in_context(CUstream s, struct op op) {
    RESOLVE(s);
    CHECK(s->context == current(), INVALID_HANDLE);
    return push(s, op);
}

CUresult cuStreamCreate(CUstream *s, unsigned flags) {
    NEEDS_CONTEXT;
    *s = init_stream(NEW(struct CUstream_st), current(), flags != CU_STREAM_NON_BLOCKING);
    return fault;
}
CUresult cuStreamDestroy(CUstream s) { return fault; }
CUresult cuStreamSynchronize(CUstream s) { RESOLVE(s); NEEDS_RELAXED; await((struct point){s, s->queued}); return fault; }
CUresult cuStreamGetCtx(CUstream s, CUcontext *context) { RESOLVE(s); *context = s->green ? s->green : s->context; return OK; }
#if FAKE_VERSION >= 12050
CUresult cuStreamGetCtx_v2(CUstream s, CUcontext *context, CUgreenCtx *green) {
    RESOLVE(s);
    *context = s->context, *green = (CUgreenCtx)s->green;
    return OK;
}
// Any context serves as a green one here.
CUresult cuGreenCtxStreamCreate(CUstream *s, CUgreenCtx green, unsigned flags, int priority) {
    *s = init_stream(NEW(struct CUstream_st), primaries[((CUcontext)green)->device], false);
    (*s)->green = (CUcontext)green;
    return OK;
}
#endif
CUresult cuStreamGetId(CUstream s, unsigned long long *id) {
    RESOLVE(s);
    CHECK(!capturing(s) || !invalidate(), STREAM_CAPTURE_UNSUPPORTED);
    *id = s->id;
    return OK;
}
CUresult cuLaunchHostFunc(CUstream s, CUhostFn fn, void *data) { return push_in_context(s, (struct op){CALL, .fn = fn, .src = data}); }

// Devices and contexts

CUresult cuInit(unsigned flags) {
    CHECK(!defect("stub"), STUB_LIBRARY);
    CHECK(!defect("no-device"), NO_DEVICE);
    CHECK(!defect("broken"), UNKNOWN);
    return OK;
}
CUresult cuDriverGetVersion(int *version) { *version = defect("old") ? 12010 : defect("boasts") ? CUDA_VERSION : FAKE_VERSION; return OK; }
CUresult cuGetErrorName(CUresult r, const char **name) {
    *name = r == CUDA_ERROR_UNKNOWN ? "CUDA_ERROR_UNKNOWN" : r == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : NULL;
    return *name ? OK : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGetErrorString(CUresult r, const char **text) { *text = "a fake error"; return OK; }
CUresult cuDeviceGetCount(int *count) { *count = defect("no-count") ? 0 : DEVICES; return OK; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return OK; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { snprintf(name, size, "Fake GPU"); return OK; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { *bytes = TOTAL_BYTES; return OK; }
CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) { *can = device != peer && !defect("no-peers"); return OK; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    *value = which == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ? !defect("no-vmm")
        : which == CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED ? !defect("no-register")
        : which == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM ? device == 0 || !defect("other-address")
        : 100 << 10;
    return OK;
}

static CUcontext new_context(CUdevice device) {
    CUcontext context = NEW(struct CUctx_st);
    context->device = device;
    init_stream(&context->legacy, context, false);
    return context;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    LOCKED;
    if (!primaries[device]) primaries[device] = new_context(device);
    *context = primaries[device];
    return OK;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return OK; }
CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) { return cuCtxPushCurrent(*context = new_context(device)); }
#if FAKE_VERSION >= 12050
CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *params, unsigned flags, CUdevice device) {
    return cuCtxCreate_v2(context, flags, device);
}
#endif
CUresult cuCtxSynchronize(void) {
    NEEDS_CONTEXT;
    CHECK(!invalidate(), STREAM_CAPTURE_UNSUPPORTED);
    await_context(current());
    return fault;
}
CUresult cuCtxDestroy(CUcontext context) { return OK; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = current(); return OK; }
CUresult cuCtxSetCurrent(CUcontext context) { stack[depth] = context; return OK; }
CUresult cuCtxPushCurrent(CUcontext context) { CHECK(depth < 7, INVALID_VALUE); stack[++depth] = context; return OK; }
CUresult cuCtxPopCurrent(CUcontext *context) { CHECK(depth > 0, INVALID_CONTEXT); *context = stack[depth--]; return OK; }
CUresult cuCtxGetDevice(CUdevice *device) { NEEDS_CONTEXT; *device = current()->device; return OK; }

// Memory

static struct mapping *mapping_at(CUdeviceptr addr) {
    for (struct mapping *m = mappings; m < mappings + MAX; m++)
        if (addr ? addr - m->addr < m->bytes : !m->bytes) return m;
    return NULL;
}

static void *map(CUdeviceptr addr, size_t bytes, int protection, int fd) {
    int flags = (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED) | (addr ? MAP_FIXED : 0);
    return mmap((void *)addr, bytes, protection, flags, fd, 0);
}

static bool charge(CUdevice device, ssize_t bytes) {
    LOCKED;
    if (!defect("finite")) return bytes <= TOTAL_BYTES;
    if (used_bytes[device] + bytes > TOTAL_BYTES) return false;
    used_bytes[device] += bytes;
    return true;
}

static bool reaches(struct mapping *m) { return !m || (m->whole ? m->whole == current() : m->access[current()->device]); }

CUresult cuMemGetInfo(size_t *available, size_t *total) {
    NEEDS_CONTEXT;
    LOCKED;
    *total = TOTAL_BYTES, *available = defect("under-reports") ? 0 : TOTAL_BYTES - used_bytes[current()->device];
    return fault;
}
CUresult cuMemAlloc(CUdeviceptr *addr, size_t bytes) {
    NEEDS_CONTEXT;
    NEEDS_RELAXED;
    CHECK(bytes, INVALID_VALUE);
    CHECK(charge(current()->device, bytes), OUT_OF_MEMORY);
    LOCKED;
    struct mapping *m = mapping_at(0);
    void *start = m ? map(0, bytes, PROT_READ | PROT_WRITE, -1) : MAP_FAILED;
    CHECK(start != MAP_FAILED, OUT_OF_MEMORY);
    *m = (struct mapping){*addr = (CUdeviceptr)start, bytes, current()->device, .whole = current()};
    return OK;
}
CUresult cuMemFree(CUdeviceptr addr) {
    NEEDS_CONTEXT;
    NEEDS_RELAXED;
    await_context(current());
    size_t bytes;
    {
        LOCKED;
        struct mapping *m = mapping_at(addr);
        CHECK(m && m->whole == current() && m->addr == addr && !munmap((void *)addr, bytes = m->bytes), INVALID_VALUE);
        m->bytes = 0;
    }
    charge(current()->device, -bytes);
    return OK;
}
CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop, CUmemAllocationGranularity_flags option) {
    CHECK(!defect("no-vmm"), NOT_SUPPORTED);
    *granularity = GRANULE;
    return OK;
}
CUresult cuMemAddressReserve(CUdeviceptr *addr, size_t bytes, size_t align, CUdeviceptr hint, unsigned long long flags) {
    void *start = map(0, bytes + align, PROT_NONE, -1);
    CHECK(start != MAP_FAILED, OUT_OF_MEMORY);
    *addr = ((CUdeviceptr)start + align - 1) & -align;
    return OK;
}
CUresult cuMemAddressFree(CUdeviceptr addr, size_t bytes) { CHECK(!munmap((void *)addr, bytes), INVALID_VALUE); return OK; }
CUresult cuMemCreate(CUmemGenericAllocationHandle *page, size_t bytes, const CUmemAllocationProp *prop, unsigned long long flags) {
    CHECK(prop->type == CU_MEM_ALLOCATION_TYPE_PINNED && prop->location.type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
    CHECK(!defect("no-vmm"), NOT_SUPPORTED);
    CHECK(charge(prop->location.id, bytes) && !ftruncate(*page = memfd_create("page", 0), bytes), OUT_OF_MEMORY);
    page_devices[*page % MAX] = prop->location.id;
    return OK;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle page) {
    struct stat file;
    CHECK(!fstat(page, &file) && charge(page_devices[page % MAX], -file.st_size) && !close(page), INVALID_VALUE);
    return OK;
}
CUresult cuMemMap(CUdeviceptr addr, size_t bytes, size_t offset, CUmemGenericAllocationHandle page, unsigned long long flags) {
    LOCKED;
    CHECK(!offset && !mapping_at(addr) && map(addr, bytes, PROT_READ | PROT_WRITE, page) != MAP_FAILED, INVALID_VALUE);
    *mapping_at(0) = (struct mapping){addr, bytes, page_devices[page % MAX]};
    return OK;
}
CUresult cuMemSetAccess(CUdeviceptr addr, size_t bytes, const CUmemAccessDesc *access, size_t count) {
    LOCKED;
    for (size_t i = 0; i < count; i++)
        CHECK(access[i].location.id == mapping_at(addr)->device || !defect("peers-taken"), TOO_MANY_PEERS);
    for (size_t i = 0; i < count; i++)
        mapping_at(addr)->access[access[i].location.id] = access[i].flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return OK;
}
CUresult cuMemUnmap(CUdeviceptr addr, size_t bytes) {
    NEEDS_RELAXED;
    LOCKED;
    CHECK(mapping_at(addr) && map(addr, bytes, PROT_NONE, -1) != MAP_FAILED, INVALID_VALUE);
    mapping_at(addr)->bytes = 0;
    return OK;
}
CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
    NEEDS_CONTEXT;
    NEEDS_RELAXED;
    CHECK(!posix_memalign(memory, bytes < GRANULE ? 512 : 4096, bytes), OUT_OF_MEMORY);
    return OK;
}
CUresult cuMemFreeHost(void *memory) { NEEDS_RELAXED; free(memory); return OK; }

static void **registration(void *memory) {
    static void *registered[MAX];
    for (void **slot = registered; slot < registered + MAX; slot++)
        if (*slot == memory) return slot;
    return NULL;
}

CUresult cuMemHostRegister(void *memory, size_t bytes, unsigned flags) {
    NEEDS_CONTEXT;
    NEEDS_RELAXED;
    LOCKED;
    CHECK(flags == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP) && !msync(memory, bytes, MS_ASYNC), INVALID_VALUE);
    CHECK(!registration(memory), HOST_MEMORY_ALREADY_REGISTERED);
    CHECK(!defect("register-fails") && registration(NULL), OPERATING_SYSTEM);
    *registration(NULL) = memory;
    return OK;
}
CUresult cuMemHostUnregister(void *memory) {
    NEEDS_CONTEXT;
    NEEDS_RELAXED;
    LOCKED;
    CHECK(registration(memory) && !msync(memory, 1, MS_ASYNC), HOST_MEMORY_NOT_REGISTERED);
    *registration(memory) = NULL;
    return OK;
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t bytes, CUstream s) {
    NEEDS_CONTEXT;
    struct mapping *to = mapping_at(dst), *from = mapping_at(src);
    CHECK(reaches(to) && reaches(from), INVALID_VALUE);
    CUresult r = push_in_context(s, (struct op){COPY, .dst = (char *)dst, .src = (char *)src, .count = bytes});
    return r || to || from || capturing(resolve(s)) ? r : cuStreamSynchronize(s);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext to, CUdeviceptr src, CUcontext from, size_t bytes, CUstream s) {
    CHECK(mapping_at(dst)->device == to->device && mapping_at(src)->device == from->device, INVALID_VALUE);
    return push_in_context(s, (struct op){COPY, .dst = (char *)dst, .src = (char *)src, .count = bytes});
}

static CUresult fill(CUdeviceptr dst, unsigned value, size_t width, size_t count, CUstream s) {
    return push_in_context(s, (struct op){FILL, .dst = (char *)dst, .value = value, .width = width, .count = count});
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t count, CUstream s) { return fill(dst, value, 1, count, s); }
CUresult cuMemsetD16Async(CUdeviceptr dst, unsigned short value, size_t count, CUstream s) { return fill(dst, value, 2, count, s); }
CUresult cuMemsetD32Async(CUdeviceptr dst, unsigned value, size_t count, CUstream s) { return fill(dst, value, 4, count, s); }

// Events

CUresult cuEventCreate(CUevent *e, unsigned flags) { NEEDS_CONTEXT; *e = NEW(struct CUevent_st); return fault; }
CUresult cuEventDestroy(CUevent e) { free(e); return OK; }
CUresult cuEventRecord(CUevent e, CUstream s) {
    RESOLVE(s);
    LOCKED;
    e->count = 1, e->points[0] = (struct point){s, s->queued}, e->graph = capturing(s) ? capture : NULL;
    return fault;
}
#if FAKE_VERSION >= 12050
CUresult cuCtxRecordEvent(CUcontext context, CUevent e) {
    CHECK(!invalidate(), STREAM_CAPTURE_UNSUPPORTED);
    LOCKED;
    e->count = 0, e->graph = NULL;
    for (CUstream *s = busy; s < busy + MAX; s++) {
        CHECK(e->count < 64, NOT_SUPPORTED);
        if (*s && (*s)->context == context) e->points[e->count++] = (struct point){*s, (*s)->queued};
    }
    return fault;
}
#endif
CUresult cuEventQuery(CUevent e) {
    NEEDS_RELAXED;
    LOCKED;
    for (int i = 0; i < e->count; i++) CHECK(e->points[i].stream->done >= e->points[i].count, NOT_READY);
    return fault;
}
// This one wants a context although the driver does not expect it to, to exercise the retry.
CUresult cuEventSynchronize(CUevent e) {
    NEEDS_CONTEXT;
    NEEDS_RELAXED;
    for (int i = 0; i < e->count; i++) await(e->points[i]);
    return fault;
}
CUresult cuStreamWaitEvent(CUstream s, CUevent e, unsigned flags) {
    RESOLVE(s);
    if (e->graph) return s->graph = e->graph, OK;
    CHECK(!capturing(s) || !invalidate(), STREAM_CAPTURE_ISOLATION);
    for (int i = 0; i < e->count; i++) push(s, (struct op){WAIT, e->points[i]});
    return fault;
}

// Graphs, which replay in the order of capture

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *next) {
    CUstreamCaptureMode previous = mode;
    mode = *next, *next = previous;
    return OK;
}
CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *status) {
    RESOLVE(s);
    CHECK(s != &s->context->legacy || !capture || !capture->blocking, STREAM_CAPTURE_IMPLICIT);
    *status = !capturing(s) ? CU_STREAM_CAPTURE_STATUS_NONE
        : capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return OK;
}
CUresult cuStreamGetCaptureInfo_v2(CUstream s, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **nodes, size_t *count) {
    CHECK(!nodes && !count, INVALID_VALUE);
    if (capture) *id = capture->id, *graph = capture;
    return cuStreamIsCapturing(s, status);
}
#if FAKE_VERSION >= 12030
CUresult cuStreamGetCaptureInfo(CUstream s, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                const CUgraphNode **nodes, const CUgraphEdgeData **edges, size_t *count) {
    CHECK(!edges, INVALID_VALUE);
    return cuStreamGetCaptureInfo_v2(s, status, id, graph, nodes, count);
}
#endif
CUresult cuStreamBeginCapture(CUstream s, CUstreamCaptureMode how) {
    CHECK(!capture, NOT_SUPPORTED);
    s->graph = NEW(struct CUgraph_st);
    *s->graph = (struct CUgraph_st){.id = ++last_id, .blocking = s->blocking, .last = s};
    capture = s->graph;
    return OK;
}
CUresult cuStreamEndCapture(CUstream s, CUgraph *graph) {
    *graph = capture, capture = NULL;
    CHECK(!(*graph)->invalid, STREAM_CAPTURE_INVALIDATED);
    return OK;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *exec, CUgraph graph, unsigned long long flags) { *exec = (CUgraphExec)graph; return OK; }
CUresult cuGraphLaunch(CUgraphExec exec, CUstream s) {
    CUgraph graph = (CUgraph)exec;
    for (int i = 0; i < graph->count; i++) push(graph->last = s, graph->ops[i]);
    return fault;
}
CUresult cuGraphExecDestroy(CUgraphExec exec) { return OK; }
CUresult cuGraphDestroy(CUgraph graph) { return graph->destructor.fn ? push(graph->last, graph->destructor) : OK; }
CUresult cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destroy, unsigned refs, unsigned flags) {
    CHECK(refs == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, INVALID_VALUE);
    *object = NEW(struct CUuserObject_st);
    (*object)->destructor = (struct op){CALL, .fn = destroy, .src = data};
    return OK;
}
CUresult cuUserObjectRelease(CUuserObject object, unsigned count) { return OK; }
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
    CHECK(count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE && !graph->destructor.fn, INVALID_VALUE);
    graph->destructor = object->destructor;
    return OK;
}

// Kernels: those of the driver suite

static struct CUfunc_st { size_t params; int max_shared; } ramp = {3}, idle;

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
    NEEDS_CONTEXT;
    NEEDS_RELAXED;
    CHECK(count == 2 && options[0] == CU_JIT_ERROR_LOG_BUFFER && options[1] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, INVALID_VALUE);
    CHECK(!strstr(image, "frobnicate") || !snprintf(values[0], (size_t)values[1], "unknown instruction frobnicate"), INVALID_PTX);
    *module = (CUmodule)++last_id;
    return OK;
}
CUresult cuModuleUnload(CUmodule module) { NEEDS_CONTEXT; return OK; }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name) {
    CHECK(*f = !strcmp(name, "ramp") ? &ramp : !strcmp(name, "idle") ? &idle : NULL, NOT_FOUND);
    return OK;
}
#if FAKE_VERSION >= 12040
CUresult cuFuncGetParamInfo(CUfunction f, size_t index, size_t *offset, size_t *bytes) {
    CHECK(index < f->params, INVALID_VALUE);
    *offset = 8 * index, *bytes = (size_t[]){4, 8, 2}[index];
    return OK;
}
#endif
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction f) { *value = 0; return OK; }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute which, int value) { f->max_shared = value; return OK; }
CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared, CUstream s, void **params, void **extra) {
    CHECK(gy == 1 && gz == 1 && bx <= 1024 && by == 1 && bz == 1 && shared <= f->max_shared && !extra, INVALID_VALUE);
    if (f == &idle) return fault;
    return push_in_context(s, (struct op){RAMP, .value = *(uint32_t *)params[0], .dst = *(char **)params[1],
                                          .step = *(uint16_t *)params[2], .width = 4, .count = gx * bx});
}
