// Stands in for libtorch_cpu.so, which knows the host allocator, and for the native one that
// libtorch_cuda.so puts there. That one's rules are all in PyTorch's header, so they are the real
// ones: only its calls to CUDA are here.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/headeronly/version.h>

namespace {

using c10::cuda::CUDAStream;
using Event = std::shared_ptr<CUevent_st>;

struct Native : at::CachingHostAllocatorImpl<CUDAStream, Event> {
  // Private pools grow in the middle of a capture.
  void allocate_host_memory(size_t bytes, void** ptr) override {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    C10_CUDA_CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
    cudaError_t result = cudaHostAlloc(ptr, bytes, cudaHostAllocDefault);
    C10_CUDA_CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
    C10_CUDA_CHECK(result);
  }

  void free_block(at::HostBlock<CUDAStream>* block) override {
    C10_CUDA_CHECK(cudaFreeHost(block->ptr_));
  }

  void record_stream(std::optional<std::vector<Event>>& events, CUDAStream stream) override {
    c10::cuda::CUDAGuard guard(stream.device_index());
    cudaEvent_t event;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    events->emplace_back(event, cudaEventDestroy);
    C10_CUDA_CHECK(cudaEventRecord(event, stream));
  }

  bool query_event(Event& event) override {
    if (cudaEventQuery(event.get()) == cudaSuccess) return true;
    cudaGetLastError();
    return false;
  }

#if TORCH_VERSION_MINOR >= 11
  CUDAStream get_current_stream() const override { return c10::cuda::getCurrentCUDAStream(); }

  bool stream_is_capturing(CUDAStream stream) const override {
    cudaStreamCaptureStatus status;
    C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
    return status != cudaStreamCaptureStatusNone;
  }
#endif
};

void deleter(void* block);
auto* const native = new at::CachingHostAllocatorInterface<Native, deleter>;
void deleter(void* block) { native->free(block); }

at::HostAllocator* current = native;

}  // namespace

void at::setHostAllocator(DeviceType, HostAllocator* allocator, uint8_t) { current = allocator; }
at::HostAllocator* at::getHostAllocator(DeviceType) { return current; }
