#!/bin/sh
# Usage: pack-c.sh LIBRARY DIRECTORY, from the root of the checkout.
# Writes the C tarball, which works wherever it is unpacked.
set -eu

version=$(sed -n 's/^version = "\(.*\)"$/\1/p' pyproject.toml)
name=gpupool-$version-linux-$(uname -m)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

install -D -m 644 -t "$stage/$name/include" include/gpupool.h
install -D -m 644 -t "$stage/$name/share/gpupool" docs/c.md dist/examples/example.c
install -D -m 755 -t "$stage/$name/lib" "$1"
mkdir -p "$stage/$name/lib/pkgconfig" "$2"
sed "s/@VERSION@/$version/" dist/gpupool.pc.in >"$stage/$name/lib/pkgconfig/gpupool.pc"
tar --create --gzip --owner 0 --group 0 --file "$2/$name.tar.gz" --directory "$stage" "$name"
