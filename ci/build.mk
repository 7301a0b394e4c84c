# Linters, the race detector, lesser devices, and the Go tests of the GPU kit.

GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT         ?= build/tools/$(GOLANGCI_LINT_VERSION)/golangci-lint

LINTS += lint-generated lint-go lint-python
TESTS += test-lesser-devices
KIT   += ci/kit trace/testdata build/tests/cgo build/tests/nocgo

.PHONY: lint-generated lint-go lint-python test-race test-lesser-devices

lint-generated:
	$(GO) run ./gen -check

lint-go: $(GOLANGCI_LINT)
	$(GOLANGCI_LINT) run

lint-python: $(VENV)/mypy
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy
	MYPYPATH=python $(VENV)/mypy examples

# A device with no virtual memory, and the oldest driver. On that, a guard after an export blocks the host.
test-lesser-devices: build/bindings/scenarios-c build/fake-cuda
	GPUPOOL_VIRTUAL_MEMORY=0 $(GO) test ./core
	GPUPOOL_VIRTUAL_MEMORY=0 bindings/with-fake-cuda.sh $< bindings/scenarios
	GPUPOOL_CUDA_VERSION=12.2 $(GO) test ./core
	rm -rf build/old-scenarios && cp -r bindings/scenarios build/old-scenarios && rm build/old-scenarios/exports.txt
	GPUPOOL_CUDA_VERSION=12.2 bindings/with-fake-cuda.sh $< build/old-scenarios

test-race:
	$(GO) test -race ./...

build/tools/%/golangci-lint:
	GOTOOLCHAIN=$(LIBRARY_TOOLCHAIN) GOBIN=$(CURDIR)/$(@D) \
		$(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$*

$(VENV)/mypy: ci/requirements-lint.txt $(VENV)/pytest
	$(VENV)/pip install --quiet --disable-pip-version-check -r $<
	touch $@

# The cuda driver calls the library in another way with cgo than without, so it is tested both ways.
build/tests/cgo: FORCE
	CGO_ENABLED=1 $(GO) test -c -vet=off -ldflags='-s -w' -o $@/ ./core ./core/driver/cuda

build/tests/nocgo: FORCE
	CGO_ENABLED=0 $(GO) test -c -vet=off -ldflags='-s -w' -o $@/ ./core/driver/cuda ./trace ./cmd/gpupool
