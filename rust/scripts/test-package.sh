#!/bin/sh
# Usage: test-package.sh DIRECTORY, from the root of the checkout.
# Builds the example outside the checkout, against the crate in DIRECTORY and against the last
# commit as a git dependency. Then runs each with an empty environment.
set -eu
unset GPUPOOL_LIBRARY

checkout=$PWD
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT

# run_example NAME SOURCE
run_example() {
  mkdir -p "$outside/$1/src"
  cd "$outside/$1"
  cp "$checkout/rust/examples/two_streams.rs" src/main.rs
  printf '[package]\nname = "example"\nedition = "2024"\n\n[dependencies]\ngpupool = { %s }\n' "$2" >Cargo.toml
  "${CARGO:-cargo}" build --quiet --target-dir target
  env -i target/debug/example
}

mkdir "$outside/gpupool"
tar --extract --file "$1"/gpupool-*.crate --directory "$outside/gpupool" --strip-components 1
run_example from-crate 'path = "../gpupool"'
run_example from-git "git = \"file://$checkout\", rev = \"$(git -C "$checkout" rev-parse HEAD)\""
