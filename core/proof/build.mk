# The long runs of core/proof. Under plain `go test` each is short.

TESTS += test-proof
KIT   += build/tests/cgo/proof.test

.PHONY: test-proof soak mutants

test-proof:
	GPUPOOL_PROOF_OPERATIONS=1000000 GPUPOOL_PROOF_FAULT_SEEDS=1 GPUPOOL_PROOF_CALLS=10000000 GPUPOOL_PROOF_STREAMS=100000 \
		$(GO) test ./core/proof

# Each soak starts from another seed, which a failure prints.
soak:
	GPUPOOL_PROOF_OPERATIONS=100000000 GPUPOOL_PROOF_FAULT_SEEDS=20 GPUPOOL_PROOF_ROUNDS=5000 \
		GPUPOOL_PROOF_SEED=$${GPUPOOL_PROOF_SEED:-$$(date +%s)} $(GO) test -timeout=0 ./core/proof

mutants:
	GO=$(GO) $(PYTHON) ci/mutants.py

build/tests/cgo/proof.test: FORCE
	CGO_ENABLED=1 $(GO) test -c -vet=off -ldflags='-s -w' -o $@ ./core/proof
