#!/bin/sh
# Usage: pack-runtime.sh ARCHIVE
# Packs for the GPU kit as much of the .NET 8 runtime as the tests and the benchmark load.
# If one fails there with FileNotFoundException, add that assembly to the list below.
set -eu

archive=$(realpath -m "$1")
cd "$("$(dirname "$0")/dotnet.sh" --root)"
framework=$(printf '%s\n' shared/Microsoft.NETCore.App/8.* | sort -V | tail -n 1)

large='Microsoft.NETCore.App.deps.json libclrjit.so libcoreclr.so libhostpolicy.so libSystem.Native.so
  System.Collections*.dll System.Console.dll System.Diagnostics.Process.dll System.Diagnostics.StackTrace.dll
  System.ComponentModel.Primitives.dll System.IO.Compression.dll System.IO.MemoryMappedFiles.dll System.IO.Pipes.dll
  System.Linq.dll System.Memory.dll System.Net.Primitives.dll System.Net.Sockets.dll System.Private.CoreLib.dll
  System.Reflection.Metadata.dll System.Runtime.dll System.Runtime.InteropServices.dll System.Threading*.dll'

{
  printf '%s\n' dotnet host
  # The small assemblies mostly forward types to others, and cost next to nothing.
  find "$framework" -name '*.dll' -size -40k
  for pattern in $large; do find "$framework" -name "$pattern"; done
} | sort -u | tar --create --xz --dereference --file "$archive" --files-from -
