PIPELINES := build/examples/pipeline-go build/examples/pipeline-c

TESTS += test-examples
KIT   += examples $(PIPELINES)

.PHONY: demo test-examples

demo: build/gpupool $(PIPELINES)
	@$(PYTHON_ENV) PYTHON=$(PYTHON) examples/demo.sh auto

test-examples: build/gpupool $(PIPELINES)
	$(PYTHON_ENV) PYTHON=$(PYTHON) examples/demo.sh "$${GPUPOOL_TEST_DEVICE:-host}"

build/examples/pipeline-go: FORCE
	CGO_ENABLED=0 $(GO) build -o $@ ./examples/pipeline/go

build/examples/pipeline-c: examples/pipeline/c/pipeline.c $(LIBRARY)
	@mkdir -p $(@D)
	$(CC) -std=c99 $(CFLAGS) $(WARNINGS) -pthread -o $@ $< $(LINK_LIBRARY)
