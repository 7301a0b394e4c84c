#!/bin/sh
# Usage: check.sh LANGUAGE COMMAND
# Runs a language's tests, a line of shell, on the host and on the fake GPU. Fails if they never make
# some call of the API. They must find the library through GPUPOOL_LIBRARY or LD_LIBRARY_PATH, or, in Go,
# be built with -cover.
set -eu

if [ ! -f build/fake-cuda/libcuda.so.1 ]; then
  echo "Skipped the reach of the $1 tests: the kernel calls need the fake GPU, and that needs cuda.h."
  exit 0
fi

language=$1 tests=$2
recorder=$PWD/build/reach work=$PWD/build/reach/$1
rm -rf "$work"
mkdir -p "$work/coverage"
: >"$work/calls"

for device in "env GPUPOOL_TEST_DEVICE=host" bindings/with-fake-cuda.sh; do
  GPUPOOL_REACH_LOG=$work/calls GOCOVERDIR=$work/coverage GPUPOOL_LIBRARY=$recorder/libgpupool.so \
    LD_LIBRARY_PATH=$recorder $device sh -c "$tests" >"$work/output" 2>&1 || {
    cat "$work/output"
    echo "FAILED: $device $tests"
    exit 1
  }
done

if [ "$language" = go ]; then
  "${GO:-go}" tool covdata textfmt -i "$work/coverage" -o "$work/profile"
  "$recorder/tool" from-profile "$work/profile" >"$work/calls"
fi
"$recorder/tool" check "$language" "$work/calls"
