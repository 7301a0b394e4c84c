#!/bin/sh
# Usage: exit.sh COMMAND...
# Runs a program that exits in the midst of its work 100 times. Each run must end with status 0 and no output.
set -eu

runs=100
output=$(seq $runs | xargs -P 4 -I {} sh -c 'timeout 60 "$@" || echo "a run ended with status $?"' sh "$@" 2>&1)
if [ -n "$output" ]; then
  printf '%s\n' "$output" | head -n 60
  echo "FAILED: $* did not always exit cleanly"
  exit 1
fi
echo "$*: $runs clean exits"
