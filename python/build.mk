# The frameworks' tests and benchmarks in the GPU kit.

FILECHECK_VERSION := 1.0.3

LINTS += lint-frameworks
KIT   += bench/frameworks build/numba-suite

.PHONY: lint-frameworks

lint-frameworks: $(VENV)/mypy
	MYPYPATH=python $(VENV)/mypy bench/frameworks

# Numba's tests import this, and Numba does not depend on it.
build/numba-suite: | $(VENV)/pip
	$(VENV)/pip install --quiet --disable-pip-version-check --target $@ filecheck==$(FILECHECK_VERSION)
