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
func buildFake(t *testing.T) string {
	dir := t.TempDir()
	cuda.Compile(t, fakeSource, "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic", "-o", filepath.Join(dir, "libcuda.so.1"))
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
		"old":       {"supports CUDA 12.4, and gpupool needs 12.5", false},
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
