#!/bin/sh
# Usage: build-fake-cuda.sh DIRECTORY
set -eu

mkdir -p "$1"
include=$(ci/cuda-headers.sh)
[ -n "$include" ] || exit 0

compile() { "${CC:-cc}" -Wall -Werror -shared -fPIC -pthread -I"$include" "$@"; }
compile -o "$1/libfake.so" core/driver/cuda/testdata/fake_libcuda.c -Wl,-Bsymbolic
compile -o "$1/libcuda.so.1" bindings/testdata/fake_kernels.c -L"$1" -lfake -Wl,-rpath,"\$ORIGIN"
