#!/bin/sh
# Usage: run.sh DEVICE, from the root of the checkout.
# Runs the pipeline from each language, and fails if any of them does.
set -u

ptx=examples/pipeline/transform.ptx
status=0
build/examples/pipeline-go "$1" "$ptx" || status=1
build/examples/pipeline-c "$1" "$ptx" || status=1
"${PYTHON:-python3}" examples/pipeline/python/pipeline.py "$1" "$ptx" || status=1
exit $status
