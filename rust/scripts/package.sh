#!/bin/sh
# Usage: package.sh LIBRARY DIRECTORY, from the root of the checkout.
# Writes to DIRECTORY a crate that carries the library.
set -eu

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

cp -R rust/Cargo.toml rust/Cargo.lock rust/build.rs rust/src rust/examples rust/tests rust/benches "$stage"
mkdir -p "$stage/lib" "$2"
strip -o "$stage/lib/libgpupool.so" "$1"
"${CARGO:-cargo}" package --quiet --no-verify --manifest-path "$stage/Cargo.toml" --target-dir "$stage/target"
cp "$stage"/target/package/gpupool-*.crate "$2"
