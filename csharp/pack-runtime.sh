#!/bin/sh
# Usage: pack-runtime.sh ARCHIVE
# Packs for the GPU kit as much of the .NET 8 runtime as the tests and the benchmark load.
set -eu

archive=$(realpath -m "$1")
cd "$("$(dirname "$0")/dotnet.sh" --root)"
framework=$(printf '%s\n' shared/Microsoft.NETCore.App/8.* | sort -V | tail -n 1)

{
  echo dotnet host
  for file in Microsoft.NETCore.App.deps.json libclrjit.so libcoreclr.so libhostpolicy.so libSystem.Native.so \
    Microsoft.Win32.Primitives.dll System.Collections*.dll System.ComponentModel.Primitives.dll System.Console.dll \
    System.Diagnostics.Process.dll System.Diagnostics.StackTrace.dll System.Diagnostics.Tracing.dll \
    System.IO.MemoryMappedFiles.dll System.IO.Compression.dll System.IO.Pipes.dll System.Linq.dll System.Memory.dll \
    System.Net.Primitives.dll System.Net.Sockets.dll System.Private.CoreLib.dll System.Reflection.Metadata.dll \
    System.Runtime.dll System.Runtime.InteropServices.dll System.Text.Encoding.Extensions.dll System.Threading*.dll; do
    echo "$framework/"$file
  done
} | xargs tar --create --xz --dereference --file "$archive"
