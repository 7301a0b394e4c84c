// PyTorch's allocator asks NVML which processes hold memory when it runs out. None do.
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* bus, void** device) { return *device = 0, 0; }
int nvmlDeviceGetComputeRunningProcesses(void* device, unsigned* count, void* processes) {
  return *count = 0, 0;
}

// It also insists that these exist.
enum { NOT_SUPPORTED = 3 };
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(void) { return NOT_SUPPORTED; }
