#!/bin/sh
# Runs every check that needs no GPU. It goes on after a failure, so that one run shows them all.
set -eu
cd "$(dirname "$0")/.."

# `make test` may do without cuda.h; here its absence would hide a check.
GPUPOOL_CUDA_INCLUDE=$(ci/cuda-headers.sh)
export GPUPOOL_CUDA_INCLUDE
test -f "$GPUPOOL_CUDA_INCLUDE/cuda.h"

ci/chromium.sh

exec make --keep-going test test-frameworks test-dist test-race mutants lint
