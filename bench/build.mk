RMM_VERSION := 26.10.0

KIT += bench/native bench/python bench/report.py build/bench/go build/bench/rmm

.PHONY: bench

# The kit is the one place that knows how to run every benchmark.
bench: gpu-kit
	GPUPOOL_TEST_DEVICE=$${GPUPOOL_TEST_DEVICE:-$$(build/gpupool info | grep -qw cuda && echo cuda || echo host)} \
		GPUPOOL_KIT_LOGS=build/bench/logs build/gpu-kit/run.sh bench

build/bench/go: FORCE
	$(GO) build -ldflags=-s -o $@ ./bench/go

# RMM's headers and libraries, from its wheels.
build/bench/rmm: | $(VENV)/pip
	$(VENV)/pip install --quiet --disable-pip-version-check --upgrade --target $@.wheels librmm-cu13==$(RMM_VERSION)
	mkdir -p $@/include $@/lib64
	cp -r $@.wheels/*/include/* $@/include
	cp $@.wheels/*/lib64/*.so $@/lib64
	rm -rf $@.wheels
