// What the benchmarks that call CUDA themselves have in common.
#pragma once

#include <cuda.h>

#include "allocator.hpp"

inline void ok(CUresult result) {
  const char *name = "an unknown CUDA error";
  if (result == CUDA_SUCCESS) return;
  cuGetErrorName(result, &name);
  throw std::runtime_error(name);
}

inline void use_primary_context() {
  static CUcontext context = [] {
    CUcontext primary;
    ok(cuInit(0));
    ok(cuDevicePrimaryCtxRetain(&primary, 0));
    return primary;
  }();
  ok(cuCtxSetCurrent(context));
}

// Streams that the benchmark owns.
struct Streams {
  explicit Streams(size_t count) : raw(count) {
    use_primary_context();
    for (CUstream &stream : raw) ok(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  }
  Streams(const Streams &) = delete;
  ~Streams() {
    for (CUstream stream : raw) cuStreamDestroy(stream);
  }
  std::vector<CUstream> raw;
};

struct Peer : Allocator, Streams {
  using Streams::Streams;
  void synchronize(size_t stream) override { ok(cuStreamSynchronize(raw[stream])); }
  void enter_thread() override { use_primary_context(); }
};

// Keeps cuMemAllocAsync's memory cached, which is its best setting.
inline CUmemoryPool keep_driver_pool() {
  CUmemoryPool pool;
  cuuint64_t threshold = UINT64_MAX;
  ok(cuDeviceGetDefaultMemPool(&pool, 0));
  ok(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold));
  return pool;
}

inline CUevent new_event() {
  CUevent event;
  ok(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  return event;
}

// Kernels for the benchmarks: one that does nothing with its argument, and one that adds 1 to a word.
inline constexpr char kKernels[] = R"(
.version 7.0
.target sm_52
.address_size 64
.visible .entry idle(.param .u64 data) { ret; }
.visible .entry increment(.param .u64 data) {
  .reg .u32 %block, %size, %thread, %value;
  .reg .u64 %base, %at;
  mov.u32 %block, %ctaid.x;
  mov.u32 %size, %ntid.x;
  mov.u32 %thread, %tid.x;
  mad.lo.u32 %thread, %block, %size, %thread;
  ld.param.u64 %base, [data];
  mad.wide.u32 %at, %thread, 4, %base;
  ld.u32 %value, [%at];
  add.u32 %value, %value, 1;
  st.u32 [%at], %value;
  ret;
})";

inline CUfunction load_kernel(const char *name) {
  CUmodule module;
  CUfunction function;
  ok(cuModuleLoadData(&module, kKernels));
  ok(cuModuleGetFunction(&function, module, name));
  return function;
}

inline void launch(CUfunction function, unsigned blocks, unsigned threads, CUstream stream, CUdeviceptr data) {
  void *params[] = {&data};
  ok(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, params, nullptr));
}
