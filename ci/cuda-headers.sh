#!/bin/sh
# Prints a directory that holds cuda.h, for the test that checks the cuda driver against it.
# Without one it prints nothing, and that test skips.
set -eu

prefix=$PWD/build/cuda
if [ -n "${GPUPOOL_CUDA_INCLUDE:-}" ]; then
  echo "$GPUPOOL_CUDA_INCLUDE"
  exit
fi
if [ ! -d "$prefix" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "Skipping the check against cuda.h: install micromamba, or set GPUPOOL_CUDA_INCLUDE." >&2
    exit
  fi
  micromamba create --yes --quiet --root-prefix "$PWD/build/mamba" --prefix "$prefix" \
    --channel conda-forge cuda-cudart-dev cuda-driver-dev cuda-version=13.0 >&2
fi
echo "$prefix"/targets/*/include
