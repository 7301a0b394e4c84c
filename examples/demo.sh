#!/bin/sh
# Usage: demo.sh DEVICE, from the root of the checkout.
set -eu

trace=serve_four_streams

echo
echo "An upload on one stream, held up on purpose, and a kernel on another:"
examples/pipeline/run.sh "$1"

echo
echo "The allocations of a BERT server on four streams, with every block's contents checked:"
build/gpupool replay --device "$1" --verify "bench/traces/$trace.csv.gz"
awk -F, -v trace=$trace '$1 == trace {
  printf "When it was recorded, reserved/live was %.2f in PyTorch, %.2f with expandable segments", $3 / $2, $4 / $2
  printf " and %.2f with cudaMallocAsync.\n", $5 / $2
}' bench/traces/peers.csv
