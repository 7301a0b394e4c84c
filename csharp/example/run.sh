#!/bin/sh
# Usage: run.sh DIRECTORY
# Runs the example from the nupkg in DIRECTORY: outside the checkout, and with an empty environment.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
feed=$(realpath "$1")
dotnet=$here/../dotnet.sh
project=$(mktemp -d)
trap 'rm -rf "$project"' EXIT

cp "$here/Example.csproj" "$here/Program.cs" "$project"
cd "$project"
# A package folder of its own, or NuGet would reuse an earlier build of the same version.
NUGET_PACKAGES=$project/packages "$dotnet" build --source "$feed" --output app --verbosity quiet

output=$(env -i "$("$dotnet" --root)/dotnet" app/Example.dll)
echo "$output"
[ "$output" = "1 2 3 4" ]
