# The suite that all languages share, and the checks on the C ABI. See README.md.

SHARED        := build/bindings
SCENARIOS     := bindings/scenarios
WITH_FAKE_GPU := bindings/with-fake-cuda.sh
SHARED_C       = @mkdir -p $(@D) && $(CC) -std=gnu11 $(CFLAGS) $(WARNINGS) -pthread -I$(SHARED) -o $@ $(filter %.c,$^) $(LINK_LIBRARY) -ldl

RUNNERS          := $(SHARED)/scenarios-go $(SHARED)/scenarios-c
PROCESS_PROGRAMS := $(SHARED)/exit-c $(SHARED)/threads-c

TESTS += test-scenarios test-process test-abi test-fuzz test-reach
KIT   += bindings/python bindings/process/exit.sh $(SCENARIOS) $(RUNNERS) $(PROCESS_PROGRAMS)

.PHONY: test-scenarios test-process test-abi abi-baseline test-fuzz test-reach

test-scenarios: $(RUNNERS) $(PYTHON_MODULE)
	bindings/play.sh $(SHARED)/scenarios-go
	bindings/play.sh $(SHARED)/scenarios-c
	$(PYTHON_ENV) GPUPOOL_BINDING=ctypes bindings/play.sh $(PYTHON) bindings/python/runner.py
	$(PYTHON_ENV) GPUPOOL_BINDING=native bindings/play.sh $(PYTHON) bindings/python/runner.py

test-process: $(PROCESS_PROGRAMS) build/fake-cuda
	bindings/process/exit.sh $(SHARED)/exit-c
	$(SHARED)/threads-c
	$(WITH_FAKE_GPU) $(SHARED)/threads-c

test-abi:
	$(GO) run ./bindings/abi include/gpupool.h bindings/abi/baseline.txt

abi-baseline:
	$(GO) run ./bindings/abi -update include/gpupool.h bindings/abi/baseline.txt

test-fuzz: $(SHARED)/fuzz build/fake-cuda
	GPUPOOL_TEST_DEVICE=host $< $(SHARED) $(FUZZ_SEEDS)
	$(WITH_FAKE_GPU) $< $(SHARED) $(FUZZ_SEEDS)

# Each language's reach-* target names what its tests need, and has their command in TESTS_OF.
test-reach: reach-go reach-c reach-python reach-csharp reach-rust

reach-go:     TESTS_OF = $(GO) run -cover -coverpkg=./core,./bindings/go ./bindings/go $(SCENARIOS)
reach-c:      TESTS_OF = $(SHARED)/scenarios-c $(SCENARIOS)
reach-python: TESTS_OF = PYTHONPATH=python $(PYTHON) bindings/python/runner.py $(SCENARIOS)

reach-c: $(SHARED)/scenarios-c
reach-python: $(PYTHON_MODULE)

reach-%: build/reach/libgpupool.so build/fake-cuda
	GO=$(GO) bindings/reach/check.sh $* '$(TESTS_OF)'

$(SHARED)/scenarios-go: FORCE
	CGO_ENABLED=0 $(GO) build -ldflags='-s -w' -o $@ ./bindings/go

$(SHARED)/scenarios-c: $(wildcard bindings/c/*) $(LIBRARY)
	$(SHARED_C)

$(SHARED)/%-c: bindings/process/%.c $(LIBRARY)
	$(SHARED_C)

$(SHARED)/fuzz: $(wildcard bindings/fuzz/c/*) $(SHARED)/calls.h $(LIBRARY)
	$(SHARED_C)

$(SHARED)/calls.h: bindings/fuzz/main.go include/gpupool.h
	@mkdir -p $(@D)
	$(GO) run ./bindings/fuzz >$@

build/reach/tool: FORCE
	$(GO) build -o $@ ./bindings/reach

build/reach/libgpupool.so: build/reach/tool $(LIBRARY)
	$< recorder | $(CC) $(WARNINGS) -shared -fPIC -Iinclude -o $@ -xc - -xnone -Wl,--no-as-needed $(CURDIR)/$(LIBRARY) -ldl

# Without cuda.h the directory stays empty, and what needs the fake GPU skips.
build/fake-cuda: FORCE
	@bindings/testdata/build-fake-cuda.sh $@
