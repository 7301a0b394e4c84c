TESTS += test-capture
KIT   += build/capi/capture

.PHONY: test-capture

test-capture: build/capi/capture build/fake-cuda
	bindings/with-fake-cuda.sh $<

build/capi/capture: capi/testdata/cuda/capture.c capi/testdata/check.h $(LIBRARY)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(WARNINGS) -pthread -o $@ $< $(LINK_LIBRARY) -ldl
