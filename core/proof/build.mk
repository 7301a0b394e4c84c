# The long runs of core/proof. Under plain `go test` each is short.

TESTS += test-proof
KIT   += build/tests/cgo/proof.test

# A program replays only on one thread, so the soak is a hundred runs of a million operations, one
# on each core at a time. A run takes far fewer seeds than the thousand that lie between two.
SOAK_RUNS := $(addprefix soak-random-,$(shell seq 100))
SOAK      := build/soak.test -test.timeout=2h

.PHONY: test-proof soak soak-faults soak-threads $(SOAK_RUNS) mutants

test-proof:
	GPUPOOL_PROOF_OPERATIONS=1000000 GPUPOOL_PROOF_FAULT_SEEDS=1 GPUPOOL_PROOF_CALLS=10000000 GPUPOOL_PROOF_STREAMS=100000 \
		$(GO) test ./core/proof

soak:
	$(GO) test -c -o build/soak.test ./core/proof
	@$(MAKE) --no-print-directory -j$$(nproc) soak-faults soak-threads $(SOAK_RUNS) \
		FIRST_SEED=$${GPUPOOL_PROOF_SEED:-$$(shuf -n 1 -i 1-4000000000)}
	@echo "The soak passed."

soak-faults:
	GPUPOOL_PROOF_FAULT_SEEDS=20 $(SOAK) -test.run=TestEachDriverCallFails

soak-threads:
	GPUPOOL_PROOF_ROUNDS=5000 $(SOAK) -test.run=TestLoad

$(SOAK_RUNS): soak-random-%:
	GPUPOOL_PROOF_OPERATIONS=1000000 GPUPOOL_PROOF_SEED=$(shell echo $$(($(FIRST_SEED) + ($* - 1) * 1000))) $(SOAK) -test.run=TestRandomPrograms

mutants:
	GO=$(GO) $(PYTHON) ci/mutants.py

build/tests/cgo/proof.test: FORCE
	CGO_ENABLED=1 $(GO) test -c -vet=off -ldflags='-s -w' -o $@ ./core/proof
