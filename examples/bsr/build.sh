#!/bin/sh
# Builds build/examples/bsr for this machine's GPU, after `make lib`, from the root of the checkout.
set -eu

mkdir -p build/examples
nvcc -std=c++17 -O2 -lineinfo -arch="${CUDA_ARCH:-native}" -Xcompiler -Wall,-Werror \
  -Iinclude -Lbuild -lgpupool -Xlinker -rpath,"$PWD/build" -o build/examples/bsr examples/bsr/main.cu
