#!/bin/sh
# Usage: pack.sh DIRECTORY PATH...
# Makes DIRECTORY a GPU kit: run.sh, and one archive of the paths as they lie in the checkout.
set -eu

limit_mib=55
kit=$1
shift

rm -rf "$kit"
mkdir -p "$kit"
cp ci/kit/run.sh "$kit"
tar --create --file "$kit/kit.tar.xz" --use-compress-program 'xz -2 --threads=0' \
  --hard-dereference --exclude __pycache__ --exclude '.*_cache' "$@"

size_mib=$(du -sm --apparent-size "$kit" | cut -f1)
echo "$kit is $size_mib MiB"
if [ "$size_mib" -gt "$limit_mib" ]; then
  echo "That is over the limit of $limit_mib MiB." >&2
  exit 1
fi
