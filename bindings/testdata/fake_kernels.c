// Gives the cuda driver's fake libcuda the kernel of ../scenarios/kernels.ptx, so that the cuda
// scenarios run without a GPU. This library links to that one, and its symbols are found first.
#include <cuda.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define SCALE ((CUfunction)1)
#define IDLE ((CUfunction)2)  // takes the first two parameters and touches nothing, for the fuzzer

struct launch {
  const uint32_t *in;
  uint32_t *out;
  float factor;
  uint32_t count, threads;
};

static void scale(void *data) {
  struct launch *l = data;
  for (uint32_t i = 0; i < l->count && i < l->threads; i++) l->out[i] = l->in[i] * l->factor;
  free(l);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = strcmp(name, "scale") == 0 ? SCALE : strcmp(name, "idle") == 0 ? IDLE : NULL;
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

#if FAKE_VERSION >= 12040
static const size_t parameter_bytes[] = {8, 8, 4, 4};

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *bytes) {
  if (index >= (function == IDLE ? 2 : sizeof parameter_bytes / sizeof *parameter_bytes)) return CUDA_ERROR_INVALID_VALUE;
  *offset = 0;
  for (size_t i = 0; i < index; i++) *offset += parameter_bytes[i];
  *bytes = parameter_bytes[index];
  return CUDA_SUCCESS;
}
#endif

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters,
                        void **extra) {
  if (function == IDLE) return CUDA_SUCCESS;
  struct launch *l = malloc(sizeof *l);
  *l = (struct launch){*(uint32_t **)parameters[0], *(uint32_t **)parameters[1], *(float *)parameters[2],
                       *(uint32_t *)parameters[3], grid_x * block_x};
  return cuLaunchHostFunc(stream, scale, l);
}
