// libgpupool.so, loaded on first use so that a process which has not touched CUDA can still fork.
#pragma once

#include <c10/cuda/CUDAException.h>
#include <dlfcn.h>
#include <gpupool.h>

#include <optional>
#include <string>

namespace gpupool {

inline std::string library_path;

// A child inherits tensors and locks, but neither threads nor CUDA. The library refuses its calls.
inline bool forked;

class Library {
  void* const dll_ = open();

  static void* open() {
    void* dll = dlopen(library_path.c_str(), RTLD_NOW);
    TORCH_CHECK(dll, "Cannot load the gpupool library: ", dlerror());
    return dll;
  }

  void* find(const char* name) const {
    void* function = dlsym(dll_, name);
    TORCH_CHECK(function, library_path, " is older than the gpupool package: it lacks ", name);
    return function;
  }

 public:
#define IMPORT(name) \
  decltype(&gpupool_##name) const name = reinterpret_cast<decltype(name)>(find("gpupool_" #name))
  IMPORT(abi_version);
  IMPORT(last_error);
  IMPORT(default_pool);
  IMPORT(pool_available);
  IMPORT(pool_get_info);
  IMPORT(pool_get_stats);
  IMPORT(pool_reset_peaks);
  IMPORT(pool_trim);
  IMPORT(pool_on_pressure);
  IMPORT(pool_new_framework);
  IMPORT(framework_set_limit);
  IMPORT(framework_alloc);
  IMPORT(framework_alloc_pinned);
  IMPORT(framework_trim_pinned);
  IMPORT(framework_free_later);
  IMPORT(framework_record_use);
  IMPORT(framework_begin_capture);
  IMPORT(framework_end_capture);
#undef IMPORT

  [[gnu::cold, gnu::noinline]] Library() {
    TORCH_CHECK(abi_version() == GPUPOOL_ABI_VERSION, library_path, " has ABI version ",
                abi_version(), ", but the gpupool package needs ", GPUPOOL_ABI_VERSION);
  }
};

// Opening a device loads it, so whoever has a device can call it with no check.
inline std::optional<Library> library;

[[noreturn, gnu::cold, gnu::noinline]] inline void fail(gpupool_status status) {
  // Nothing else closes a default pool while the process runs.
  TORCH_CHECK(status != GPUPOOL_ERR_INVALID_HANDLE,
              "gpupool: the device has been reset, as by Numba's cuda.close(), so PyTorch cannot "
              "use it again in this process");
  // The runtime reports a device fault too, and PyTorch makes that an AcceleratorError.
  size_t free_bytes, total_bytes;
  if (status == GPUPOOL_ERR_DEVICE) C10_CUDA_CHECK(cudaMemGetInfo(&free_bytes, &total_bytes));
  TORCH_CHECK(false, "gpupool: ", library->last_error());
}

inline void check(gpupool_status status) {
  if (status != GPUPOOL_OK) fail(status);
}

}  // namespace gpupool
