# The frameworks' tests and benchmarks: with no GPU, and in the GPU kit.

FILECHECK_VERSION := 1.0.3

LINTS += lint-frameworks
KIT   += bench/frameworks build/numba-suite

.PHONY: test-frameworks lint-frameworks

# Not a part of `make test`, since it downloads PyTorch. TORCH_VERSIONS="2.11 2.12" chooses which.
test-frameworks: $(LIBRARY) build/fake-cuda | $(VENV)/pip
	$(PYTHON_ENV) $(VENV)/python python/framework_tests/run.py $(TORCH_VERSIONS)

lint-frameworks: $(VENV)/mypy
	MYPYPATH=python $(VENV)/mypy bench/frameworks
	MYPYPATH=python $(VENV)/mypy python/framework_tests ci/fetch-torch.py

# Numba's tests import this, and Numba does not depend on it.
build/numba-suite: | $(VENV)/pip
	$(VENV)/pip install --quiet --disable-pip-version-check --target $@ filecheck==$(FILECHECK_VERSION)
