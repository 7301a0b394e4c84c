#!/bin/sh
# Builds the optional abi3 module. Usage: build.sh [PYTHON [OUTPUT]]
set -eu
here=$(dirname "$0")
headers=$("${1:-python3}" -c 'import sysconfig; print(sysconfig.get_path("include"))')
${CC:-cc} -O2 -Wall -Werror -shared -fPIC -fvisibility=hidden -fno-plt \
  -I "$headers" -I "$here/../../include" "$here"/*.c \
  -o "${2:-$here/../gpupool/_native.abi3.so}"
