#!/bin/sh
# Usage: with-fake-cuda.sh COMMAND...
# Runs a test on the device "cuda", with a libcuda that needs no GPU. `make build/fake-cuda` builds that.
# Under GPUPOOL_CUDA_VERSION=12.2 it is the variant that really lacks the newer functions.
fake=$(cd "$(dirname "$0")/.." && pwd)/build/fake-cuda
[ "${GPUPOOL_CUDA_VERSION:-}" != 12.2 ] || fake=$fake/12.2
if [ ! -f "$fake/libcuda.so.1" ]; then
  echo "Skipped, since the fake GPU needs cuda.h: $*"
  exit 0
fi
GPUPOOL_TEST_DEVICE=cuda LD_LIBRARY_PATH=$fake${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} exec "$@"
