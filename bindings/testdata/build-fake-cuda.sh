#!/bin/sh
# Usage: build-fake-cuda.sh DIRECTORY
# DIRECTORY/12.2 gets a variant that lacks what driver 535 lacks.
set -eu

mkdir -p "$1"
include=$(ci/cuda-headers.sh)
[ -n "$include" ] || exit 0

compile() { "${CC:-cc}" -Wall -Werror -shared -fPIC -pthread -I"$include" "$@"; }
build() {
  mkdir -p "$1"
  compile -DFAKE_VERSION="$2" -o "$1/libfake.so" core/driver/cuda/testdata/fake_libcuda.c -Wl,-Bsymbolic
  compile -DFAKE_VERSION="$2" -o "$1/libcuda.so.1" bindings/testdata/fake_kernels.c -L"$1" -lfake -Wl,-rpath,"\$ORIGIN"
}
build "$1" CUDA_VERSION
build "$1/12.2" 12020
