// Puts the allocators in the native ones' places. gpupool/_adapter.py compiles this file.
#include <pthread.h>

#include <cstring>

#include "versions.hpp"

namespace gpupool {
namespace {

VersionedAllocator* installed;
VersionedPinnedAllocator* installed_pinned;

// PyTorch reads its settings lazily, and then wants "backend:native" to name the current allocator.
void readSettingsThatNameTheBackend() {
  for (const char* name : {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}) {
    const char* settings = std::getenv(name);
    if (settings && std::strstr(settings, "backend")) {
      c10::CachingAllocator::AcceleratorAllocatorConfig::instance();
      CUDAAllocatorConfig::instance();
    }
  }
}

}  // namespace

// It runs in destructors, where throwing would end the process.
void deleter(void* ptr) {
  try {
    installed->destroy(ptr);
  } catch (const std::exception& error) {
    TORCH_WARN_ONCE("Freeing a tensor's memory met an error: ", error.what());
  }
}

void pinnedDeleter(void* ptr) { installed_pinned->destroy(ptr); }

}  // namespace gpupool

// Returns null, or why nothing was installed.
extern "C" __attribute__((visibility("default"))) const char* gpupool_torch_install(
    const char* library_path) {
  using namespace gpupool;
  CUDAAllocator* current = allocator.load();
  if (current == installed) return nullptr;
  if (current->name() != "native") {
    return "another allocator has replaced PyTorch's native one: remove backend from "
           "PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF, and any change_current_allocator call";
  }
  if (current->initialized()) {
    return "PyTorch has already started CUDA: call gpupool.torch.install() first";
  }
  try {
    readSettingsThatNameTheBackend();
  } catch (const c10::Error&) {
    return "PyTorch cannot read PYTORCH_ALLOC_CONF or PYTORCH_CUDA_ALLOC_CONF";
  }
  auto ours = std::make_unique<VersionedAllocator>(*current);
  c10::SetAllocator(c10::kCUDA, ours.get(), kPriority);
  if (c10::GetAllocator(c10::kCUDA) != ours.get()) {
    return "another allocator is registered for CUDA at a higher priority";
  }
  gpupool::library_path = library_path;
  installed = ours.release();  // tensors are freed until the very end of the process
  allocator.store(installed);
  installed_pinned = new VersionedPinnedAllocator(*at::getHostAllocator(c10::kCUDA), *installed);
  at::setHostAllocator(c10::kCUDA, installed_pinned);
  pthread_atfork([] { installed->lockForFork(); }, [] { installed->unlockAfterFork(); },
                 [] {
                   installed->unlockAfterFork();
                   forked = installed->initialized();
                 });
  return nullptr;
}
