#!/usr/bin/env bash
# Usage: go-test.sh cgo|nocgo PACKAGE [FLAG...]
# Runs a package's prebuilt tests from its directory, as `go test` would.
set -uo pipefail

binary=$PWD/build/tests/$1/${2##*/}.test
mkdir -p "$2" && cd "$2" || exit
output=$(mktemp -p .)

# Go's own timeout comes before the kit's, so that a hang prints its stacks.
"$binary" -test.v -test.timeout=100s "${@:3}" 2>&1 | tee "$output" && exit

# The kit shows only the end of a log, so repeat there what failed.
echo "Failures:"
grep -m 5 -A 4 'Error Trace:' "$output"
grep -E '^\s*--- FAIL|^panic:|^fatal error:|^SIG' "$output"
exit 1
