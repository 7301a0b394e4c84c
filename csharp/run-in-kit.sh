#!/bin/sh
# Usage: run-in-kit.sh PROJECT ARGUMENT...
# Runs a built project on the runtime that the GPU kit carries.
set -eu

runtime=build/csharp/runtime
project=$1
shift

flock "$runtime.lock" sh -c "[ -d $runtime ] || python3 -W ignore -m tarfile --extract $runtime.tar.xz $runtime"
exec "$runtime/dotnet" "build/csharp/bin/$project/release/$project.dll" "$@"
