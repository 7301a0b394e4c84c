# Usage: fixture.sh DIRECTORY, from the root of the checkout.
# Makes DIRECTORY a repository whose core is the fixture, and tests the crate generated from it.
root=$1
export CARGO_TARGET_DIR="$PWD/build/cargo/fixture" GPUPOOL_LIBRARY="$root/libgpupool.so"

gen/testdata/fixture-tree.sh "$root" rust/src/runtime rust/src/sys rust/src/untyped rust/Cargo.lock
install -D -m 644 -t "$root/rust/tests" gen/rust/testdata/fixture.rs
cat >"$root/rust/Cargo.toml" <<'END'
package = { name = "gpupool", edition = "2024" }
features = { cudarc = [] }
dependencies = { bytemuck = "1", libloading = "0.9" }
END
cat >"$root/rust/src/lib.rs" <<'END'
#![allow(dead_code, unused_imports, reason = "the fixture has no borrowing handle")]
mod runtime;
pub mod sys;
pub mod untyped;
pub use {runtime::*, untyped::*};
END

go run ./gen -root "$root"
cd "$root"
go build -trimpath -buildmode=c-shared -o "$GPUPOOL_LIBRARY" ./capi
cd rust
cargo test --quiet --test fixture -- --test-threads 1
RUSTDOCFLAGS=-Dwarnings cargo doc --quiet --no-deps
grep -q 'Doubles <a href="[^"]*#method.total"' "$CARGO_TARGET_DIR/doc/gpupool/untyped/struct.Counter.html"
