// The little of gpupool.h that this example needs, with types, destructors and exceptions.
#pragma once

#include <cuda_runtime.h>
#include <gpupool.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

inline void check(gpupool_status status) {
  if (status != GPUPOOL_OK) throw std::runtime_error(gpupool_last_error());
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Calls a function whose last parameter receives its result.
template <class Result, class Function, class... Arguments>
Result result_of(Function function, Arguments... arguments) {
  Result result;
  check(function(arguments..., &result));
  return result;
}

// Owns the handle that a function makes. Ending one fails only after a device fault, which the
// next checked call reports too.
template <class Handle, gpupool_status (*end)(Handle)>
class Owner {
 public:
  template <class Function, class... Arguments, class = std::enable_if_t<std::is_pointer_v<Function>>>
  explicit Owner(Function make, Arguments... arguments) : owned_(result_of<Handle>(make, arguments...)) {}

  Handle handle() const { return owned_.get(); }

 private:
  struct End {
    void operator()(Handle handle) const { end(handle); }
  };
  std::unique_ptr<std::remove_pointer_t<Handle>, End> owned_;
};

struct Stream : Owner<gpupool_stream, gpupool_stream_close> {
  using Owner::Owner;
  cudaStream_t cuda() const { return cudaStream_t(result_of<uintptr_t>(gpupool_stream_handle, handle())); }
};

template <class T>
struct Guard : Owner<gpupool_guard, gpupool_guard_release> {
  using Owner::Owner;
  T* get() const { return reinterpret_cast<T*>(result_of<gpupool_ptr>(gpupool_guard_ptr, handle())); }
  T* host() const { return reinterpret_cast<T*>(result_of<gpupool_ptr>(gpupool_guard_host_ptr, handle())); }
  operator T*() const { return get(); }
};

template <class T>
struct Array : Owner<gpupool_buffer, gpupool_buffer_close> {
  using Owner::Owner;

  int count() const {
    gpupool_buffer_info info{sizeof info};
    check(gpupool_buffer_get_info(handle(), &info));
    return int(info.count);
  }
  Guard<const T> read(const Stream& s) const { return Guard<const T>(gpupool_buffer_read, handle(), s.handle()); }
  Guard<T> write(const Stream& s) { return Guard<T>(gpupool_buffer_write, handle(), s.handle()); }
  Guard<const T> read_blocking() const { return Guard<const T>(gpupool_buffer_read_blocking, handle()); }

  std::vector<T> download() const {
    std::vector<T> values(count());
    check(gpupool_buffer_download(handle(), values.data(), values.size() * sizeof(T), 0));
    return values;
  }
};

struct Scope : Owner<gpupool_scope, gpupool_scope_end> {
  using Owner::Owner;

  Scope nest() { return Scope(gpupool_scope_scope, handle()); }

  template <class T>
  Array<T> alloc(size_t count) {
    return Array<T>(gpupool_scope_alloc, handle(), count, sizeof(T), nullptr);
  }
};

struct Pool : Owner<gpupool_pool, gpupool_pool_close> {
  // The CUDA runtime and the pool meet in the device's primary context.
  explicit Pool(const char* device) : Owner(gpupool_open, device, nullptr) {
    gpupool_device_info info{sizeof info};
    check(gpupool_pool_get_info(handle(), &info));
    if (std::string(info.driver) != "cuda") throw std::runtime_error("this example needs a CUDA device");
    check(cudaSetDevice(int(info.ordinal)));
  }

  Stream new_stream() { return Stream(gpupool_pool_new_stream, handle()); }
  Scope scope(const Stream& s) { return Scope(gpupool_pool_scope, handle(), s.handle()); }

  template <class T>
  Array<T> alloc(const Stream& s, size_t count, gpupool_memory memory = GPUPOOL_MEMORY_DEVICE) {
    gpupool_buffer_options options{sizeof options};
    options.memory = memory;
    return Array<T>(gpupool_pool_alloc, handle(), count, sizeof(T), s.handle(), &options);
  }

  template <class T>
  Array<T> upload(const Stream& s, const std::vector<T>& values, gpupool_memory memory = GPUPOOL_MEMORY_DEVICE) {
    Array<T> array = alloc<T>(s, values.size(), memory);
    check(gpupool_buffer_upload(array.handle(), values.data(), values.size() * sizeof(T), s.handle(), 0));
    return array;
  }

  int64_t live_bytes() const {
    gpupool_stats stats{sizeof stats};
    check(gpupool_pool_get_stats(handle(), &stats));
    return stats.live_bytes + stats.pinned_live_bytes;
  }
};
