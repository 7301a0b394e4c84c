# The packages. A language adds its targets to DIST, which fills build/dist, and to DIST_TESTS.

DIST       += dist-python dist-c
DIST_TESTS += test-dist-wheel test-dist-git test-dist-c test-dist-go

.PHONY: dist test-dist dist-python dist-c test-dist-wheel test-dist-git test-dist-c test-dist-go

# The lists are complete only once every build.mk has been read, so they are expanded in the recipes.
dist:
	rm -rf build/dist
	$(MAKE) --no-print-directory $(DIST)

test-dist:
	rm -rf build/dist
	$(MAKE) --no-print-directory $(DIST_TESTS)

# The wheel is built from the sdist, which shows that the sdist is complete.
dist-python: $(VENV)/pyproject-build
	rm -f build/dist/*.whl
	$< --outdir build/dist .

dist-c: $(LIBRARY)
	dist/pack-c.sh $< build/dist

test-dist-wheel: dist-python
test-dist-c: dist-c
test-dist-wheel test-dist-git test-dist-c test-dist-go: test-dist-%:
	GO=$(GO) PYTHON=$(PYTHON) dist/test.sh $*

$(VENV)/pyproject-build: | $(VENV)/pip
	$(VENV)/pip install --quiet --disable-pip-version-check build
