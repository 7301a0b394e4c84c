# The C# binding. dotnet.sh installs the SDK if there is none.

DOTNET         := csharp/dotnet.sh
CSHARP_SOURCES := $(shell find csharp -name '*.cs' -o -name '*.csproj' -o -name '*.props')
CSHARP_BUILT   := build/csharp/built
CSHARP_RUNNER  := $(DOTNET) build/csharp/bin/GpuPool.Tests/release/GpuPool.Tests.dll
CSHARP_TESTS   := $(CSHARP_RUNNER) bindings/scenarios

TESTS      += test-csharp test-csharp-fixture
LINTS      += lint-csharp
DIST       += dist-csharp
DIST_TESTS += test-dist-csharp
KIT        += bindings/scenarios csharp/run-in-kit.sh build/csharp/runtime.tar.xz \
	build/csharp/bin/GpuPool.Tests build/csharp/bin/GpuPool.Bench

.PHONY: test-csharp test-csharp-fixture lint-csharp dist-csharp test-dist-csharp

# The analyzers run here, and their warnings are errors.
$(CSHARP_BUILT): $(CSHARP_SOURCES)
	$(DOTNET) build csharp/GpuPool.sln --configuration Release --verbosity quiet
	touch $@

build/csharp/bin/GpuPool.Tests build/csharp/bin/GpuPool.Bench: $(CSHARP_BUILT)

build/csharp/runtime.tar.xz: csharp/pack-runtime.sh | $(CSHARP_BUILT)
	$< $@

test-csharp: $(CSHARP_BUILT) $(LIBRARY)
	GPUPOOL_LIBRARY=$(CURDIR)/$(LIBRARY) WAYS=2 bindings/play.sh sh -c '$(CSHARP_RUNNER) "$$0" Scenario'
	GPUPOOL_LIBRARY=$(CURDIR)/$(LIBRARY) $(CSHARP_TESTS)

reach-csharp: TESTS_OF = $(CSHARP_TESTS) Scenario
reach-csharp: $(CSHARP_BUILT)

test-csharp-fixture: | $(CSHARP_BUILT)
	GOTOOLCHAIN=$(LIBRARY_TOOLCHAIN) csharp/fixture/run.sh

lint-csharp: $(CSHARP_BUILT)
	$(DOTNET) format csharp/GpuPool.sln --verify-no-changes --no-restore
	$(DOTNET) format whitespace csharp --folder --verify-no-changes

dist-csharp: $(CSHARP_BUILT) $(LIBRARY)
	$(DOTNET) pack csharp/src --no-build --output build/dist --verbosity quiet

test-dist-csharp: dist-csharp
	csharp/example/run.sh build/dist
