# The Rust crate. rust/.cargo/config.toml puts Cargo's output in build/cargo.

CARGO      ?= cargo
RUST_ENV   := GPUPOOL_LIBRARY=$(CURDIR)/$(LIBRARY)
RUST_CARGO := cd rust && $(RUST_ENV) $(CARGO)

TESTS      += test-rust
LINTS      += lint-rust
DIST       += dist-rust
DIST_TESTS += test-dist-rust
KIT        += bindings/scenarios build/rust

.PHONY: test-rust lint-rust dist-rust test-dist-rust

test-rust: $(LIBRARY)
	$(RUST_CARGO) test --locked --all-features --quiet
	bindings/play.sh sh -c '$(RUST_CARGO) test --locked --all-features --quiet --test scenarios -- "$$0"'

lint-rust:
	$(RUST_CARGO) fmt --check
	$(RUST_CARGO) clippy --locked --quiet -- -D warnings
	$(RUST_CARGO) clippy --locked --quiet --all-features --all-targets -- -D warnings
	cd rust && $(RUST_ENV) RUSTDOCFLAGS=-Dwarnings $(CARGO) doc --locked --quiet --all-features --no-deps

reach-rust: TESTS_OF = ci/kit/test/rust && build/rust/process --role=quiesce
reach-rust: build/rust

dist-rust: $(LIBRARY)
	CARGO=$(CARGO) rust/scripts/package.sh $(LIBRARY) build/dist

test-dist-rust: dist-rust
	CARGO=$(CARGO) rust/scripts/test-package.sh build/dist

# The tests and the benchmark, stripped, under names that have no hash.
build/rust: FORCE
	rm -rf $@ && mkdir -p $@
	$(RUST_CARGO) build --locked --release --all-features --tests --benches \
		--message-format json-render-diagnostics >$(CURDIR)/build/cargo-artifacts.json
	for name in scenarios idioms process cudarc speed; do \
		cp "$$(grep -o "/[^\"]*/deps/$$name-[0-9a-f]*\"" build/cargo-artifacts.json | tr -d '"' | tail -n 1)" $@/$$name || exit; \
	done
