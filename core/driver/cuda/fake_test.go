package cuda_test

import (
	_ "embed"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/cuda"
	"github.com/gpupool/gpupool/core/driver/drivertest"
)

//go:embed testdata/fake_libcuda.c
var fakeSource string

// buildFake returns the setting under which a process finds the fake library.
func buildFake(t *testing.T, flags ...string) string {
	dir := t.TempDir()
	cuda.Compile(t, fakeSource, append(flags, "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic", "-o", filepath.Join(dir, "libcuda.so.1"))...)
	return "LD_LIBRARY_PATH=" + dir
}

// rerun runs tests in another process, since a process loads the library only once.
func rerun(t *testing.T, binary, prefix string, env ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), binary, "-test.run=^"+prefix, "-test.v", "-test.timeout=2m")
	cmd.Env = append(os.Environ(), env...)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS: "+strings.TrimSuffix(prefix, "$"))
}

func TestAgainstAFakeLibrary(t *testing.T) {
	fake := buildFake(t)
	t.Run("AsBuilt", func(t *testing.T) { rerun(t, os.Args[0], "TestGPU", fake, "GPUPOOL_TEST_DEVICE=cuda") })
	t.Run("WithoutCgo", func(t *testing.T) {
		binary := filepath.Join(t.TempDir(), "test")
		build := exec.CommandContext(t.Context(), "go", "test", "-c", "-o", binary)
		build.Env = append(os.Environ(), "CGO_ENABLED=0")
		output, err := build.CombinedOutput()
		require.NoError(t, err, "%s", output)
		rerun(t, binary, "TestGPU", fake, "GPUPOOL_TEST_DEVICE=cuda")
	})
}

// Two devices may not be connected, or one may have as many peers as it can.
func TestDevicesThatAreNotPeersStillCopy(t *testing.T) {
	fake := buildFake(t)
	for _, defect := range []string{"no-peers", "peers-taken"} {
		rerun(t, os.Args[0], "TestGPUSuite$", fake, "GPUPOOL_TEST_DEVICE=cuda", "FAKE_CUDA="+defect)
	}
}

func TestDevicesWithoutVirtualMemory(t *testing.T) {
	fake := buildFake(t)
	for _, setting := range []string{"FAKE_CUDA=no-vmm", "GPUPOOL_VIRTUAL_MEMORY=0"} {
		rerun(t, os.Args[0], "TestGPU", fake, "GPUPOOL_TEST_DEVICE=cuda", setting)
	}
}

// Drivers 535 and 550.
func TestOlderDrivers(t *testing.T) {
	for _, version := range []string{"12020", "12040"} {
		rerun(t, os.Args[0], "TestGPU", buildFake(t, "-DFAKE_VERSION="+version), "GPUPOOL_TEST_DEVICE=cuda")
	}
}

// The library claims to be new, so it would be refused if a symbol that it lacks were looked for.
func TestAForcedVersionBindsNothingNewer(t *testing.T) {
	fake := buildFake(t, "-DFAKE_VERSION=12020")
	rerun(t, os.Args[0], "TestGPUSuite$", fake, "GPUPOOL_TEST_DEVICE=cuda", "FAKE_CUDA=boasts", "GPUPOOL_CUDA_VERSION=12.2")
}

// Whatever CUDA says is free, all of the device can be had but for the 8 MiB that CUDA needs itself.
func TestOnlyAFailedAllocationMeansFull(t *testing.T) {
	defects := os.Getenv("FAKE_CUDA")
	if defects == "" {
		fake := buildFake(t)
		for _, defects := range []string{"", ",under-reports", ",no-vmm", ",no-vmm,under-reports"} {
			rerun(t, os.Args[0], t.Name(), fake, "FAKE_CUDA=finite"+defects)
		}
		return
	}
	const size = 4 << 20
	d, _ := holdPrimary(t)
	require.Equal(t, !strings.Contains(defects, "no-vmm"), d.Info().VirtualMemory)
	want := int(d.Info().TotalBytes-8<<20) / size

	resume := func() {}
	if defects != "finite,no-vmm,under-reports" {
		resume = drivertest.Stall(t, d, driver.Legacy)
	}
	addrs := exhaust(t, func() (uint64, error) { return d.AllocWhole(size) })
	require.Len(t, addrs, want)
	resume()
	for _, addr := range addrs {
		require.NoError(t, d.FreeWhole(addr))
	}
	if d.Info().VirtualMemory {
		drivertest.Stall(t, d, driver.Legacy)
		require.Len(t, exhaust(t, func() (driver.Page, error) { return d.CreatePage(size) }), want)
	}
}

// The fake's own pinned memory is private, which tells it from a registered mapping.
func TestLargePinnedMemoryIsRegisteredWherePossible(t *testing.T) {
	defect := os.Getenv("FAKE_CUDA")
	if defect == "" {
		fake := buildFake(t)
		for _, defect := range []string{"none", "no-register", "register-fails", "other-address"} {
			rerun(t, os.Args[0], t.Name(), fake, "FAKE_CUDA="+defect)
		}
		return
	}
	d, _ := holdPrimary(t)
	sharedMappings := func() int {
		maps, err := os.ReadFile("/proc/self/maps")
		require.NoError(t, err)
		return strings.Count(string(maps), " rw-s ")
	}
	before, want := sharedMappings(), map[string]int{"none": 1}[defect]
	addr, err := d.AllocPinned(8<<20 + 1)
	require.NoError(t, err)
	require.Equal(t, before+want, sharedMappings())
	require.NoError(t, d.FreePinned(addr))
	require.Equal(t, before, sharedMappings())
}

func exhaust[T any](t *testing.T, take func() (T, error)) (taken []T) {
	for {
		next, err := take()
		if err != nil {
			require.ErrorIs(t, err, driver.ErrOutOfMemory)
			return taken
		}
		taken = append(taken, next)
	}
}

func TestUnfitDriversAreRefused(t *testing.T) {
	defects := map[string]struct {
		message  string
		noDevice bool
	}{
		"stub":      {"(34)", true},
		"no-device": {"(100)", true},
		"no-count":  {"reports none", true},
		"broken":    {"cuInit failed with CUDA_ERROR_UNKNOWN", false},
		"old":       {"supports CUDA 12.1, and gpupool needs 12.2", false},
	}
	if want, ok := defects[os.Getenv("FAKE_CUDA")]; ok {
		_, err := cuda.Open(0)
		require.ErrorContains(t, err, want.message)
		require.Equal(t, want.noDevice, errors.Is(err, driver.ErrNoDevice))
		return
	}
	fake := buildFake(t)
	for defect := range defects {
		rerun(t, os.Args[0], t.Name(), fake, "FAKE_CUDA="+defect)
	}
}
