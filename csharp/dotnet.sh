#!/bin/sh
# Usage: dotnet.sh ARGUMENT...
#        dotnet.sh --root
# Runs `dotnet`, or prints its directory. If there is no .NET 8 SDK, it installs one into build/ first.
set -eu

build=$(cd "$(dirname "$0")/.." && pwd)/build
export DOTNET_NOLOGO=1 DOTNET_CLI_TELEMETRY_OPTOUT=1 DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1
export DOTNET_GENERATE_ASPNET_CERTIFICATE=false
# No server may outlive the command.
export MSBUILDDISABLENODEREUSE=1 DOTNET_CLI_USE_MSBUILD_SERVER=0 UseSharedCompilation=false

if dotnet --list-sdks 2>/dev/null | grep -q '^8\.'; then
  root=$(dirname "$(realpath "$(command -v dotnet)")")
else
  root=$build/dotnet/lib/dotnet
fi
if [ ! -x "$root/dotnet" ]; then
  if ! command -v micromamba >/dev/null; then
    echo "C# needs the .NET 8 SDK: install it, or install micromamba so that it can be fetched." >&2
    exit 1
  fi
  micromamba create --yes --quiet --root-prefix "$build/mamba" --prefix "$build/dotnet" \
    --channel conda-forge dotnet-sdk=8.0.408 >&2
fi

if [ "$1" = --root ]; then
  echo "$root"
else
  DOTNET_ROOT=$root exec "$root/dotnet" "$@"
fi
