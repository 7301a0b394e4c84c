#!/bin/sh
# Usage: fixture-tree.sh DIRECTORY [PATH...], from the root of the checkout.
# Makes DIRECTORY a repository whose core is the fixture, with one method added in Go alone.
# It has capi and the given paths of the checkout, and nothing is generated yet.
set -eu

root=$1
shift
cp -R --parents capi/*.* "$@" "$root"
cp -R gen/testdata/fixture "$root/core"
cp gen/testdata/added.go "$root/core"
printf 'module github.com/gpupool/gpupool\n\ngo 1.26.0\n' >"$root/go.mod"
