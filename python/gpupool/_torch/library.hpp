// libgpupool.so, loaded on first use so that a process which has not touched CUDA can still fork.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <gpupool.h>

#include <string>

namespace gpupool {

inline std::string library_path;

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
  IMPORT(discard);
  IMPORT(default_pool);
  IMPORT(pool_alloc_raw);
  IMPORT(pool_free_raw);
  IMPORT(pool_record_use);
  IMPORT(pool_available);
  IMPORT(pool_get_info);
  IMPORT(pool_get_stats);
  IMPORT(pool_reset_peaks);
  IMPORT(pool_set_limit);
  IMPORT(pool_trim);
  IMPORT(pool_on_pressure);
  IMPORT(pool_wrap_stream);
  IMPORT(stream_fence);
  IMPORT(stream_wait);
  IMPORT(fence_wait);
#undef IMPORT

  [[gnu::cold, gnu::noinline]] Library() {
    TORCH_CHECK(abi_version() == GPUPOOL_ABI_VERSION, library_path, " has ABI version ",
                abi_version(), ", but the gpupool package needs ", GPUPOOL_ABI_VERSION);
  }
};

inline const Library& library() {
  static const Library loaded;
  return loaded;
}

[[noreturn, gnu::cold, gnu::noinline]] inline void throwLastError() {
  TORCH_CHECK(false, "gpupool: ", library().last_error());
}

inline void check(gpupool_status status) {
  if (status != GPUPOOL_OK) throwLastError();
}

}  // namespace gpupool
