# Everything that a target builds or installs lands in build/, but for Python's compiled module.
#
# A directory joins in through its own build.mk, which may define targets and add to these lists:
#   TESTS  the targets of `make test`
#   LINTS  the targets of `make lint`
#   KIT    the files and directories that `make gpu-kit` builds, if they have a rule, and packs
# ci/kit/README.md says how to add a test or a benchmark to the kit.

GO     ?= go
PYTHON ?= python3
CFLAGS ?= -O2

# Before Go 1.27, all calls from C into Go contend for one lock.
LIBRARY_TOOLCHAIN := go1.27.3
# Go preempts a thread with a signal, and aborts if the thread has given up its signal stack, as Rust's do at their end.
NO_SIGNALS        := -X=runtime.godebugDefault=asyncpreemptoff=1
WARNINGS          := -Wall -Wextra -Werror
LIBRARY           := build/libgpupool.so
PYTHON_MODULE     := python/gpupool/_native.abi3.so
VENV              := build/venv/bin
PYTHON_ENV        := PYTHONPATH=$(CURDIR)/python GPUPOOL_LIBRARY=$(CURDIR)/$(LIBRARY)
# For a program one directory below build/.
LINK_LIBRARY      := -Iinclude -Lbuild -lgpupool -Wl,-rpath,'$$ORIGIN/..'

TESTS := test-go test-python
LINTS :=
KIT   := $(LIBRARY) $(PYTHON_MODULE) build/gpupool include python pyproject.toml bench/traces

.DEFAULT_GOAL := lib
.DELETE_ON_ERROR:
.PHONY: lib generate test test-go test-python lint gpu-kit clean FORCE

include $(wildcard */build.mk core/*/build.mk)

lib: $(LIBRARY) build/gpupool

# The go command knows best what is stale, so its targets always ask it.
$(LIBRARY): FORCE
	GOTOOLCHAIN=$(LIBRARY_TOOLCHAIN) $(GO) build -buildmode=c-shared -o $@ \
		-ldflags='$(NO_SIGNALS) -extldflags=-Wl,--version-script=$(CURDIR)/capi/exports.map' ./capi

build/gpupool: FORCE
	CGO_ENABLED=0 $(GO) build -o $@ ./cmd/gpupool

$(PYTHON_MODULE): $(wildcard python/native/*) include/gpupool.h
	python/native/build.sh $(PYTHON) $@

generate:
	$(GO) run ./gen

test: $(TESTS)

test-go: lib
	GPUPOOL_CUDA_INCLUDE=$$(ci/cuda-headers.sh) $(GO) test $(GO_TEST_FLAGS) ./...

test-python: $(LIBRARY) $(PYTHON_MODULE) $(VENV)/pytest build/fake-cuda
	$(PYTHON_ENV) GPUPOOL_BINDING=ctypes $(VENV)/pytest -q python/tests
	$(PYTHON_ENV) GPUPOOL_BINDING=native $(VENV)/pytest -q python/tests

lint: $(LINTS)

gpu-kit: $(KIT)
	ci/kit/pack.sh build/gpu-kit $(sort $(KIT))

clean:
	rm -rf build $(PYTHON_MODULE)

$(VENV)/pip:
	$(PYTHON) -m venv build/venv

$(VENV)/pytest: ci/requirements-test.txt | $(VENV)/pip
	$(VENV)/pip install --quiet --disable-pip-version-check -r $<
	touch $@
