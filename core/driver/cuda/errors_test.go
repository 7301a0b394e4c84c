package cuda

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver"
)

func TestOnlyAnAbsentLibraryIsNotInstalled(t *testing.T) {
	for message, want := range map[string]bool{
		"libcuda.so.1: cannot open shared object file: No such file or directory":     true,
		"libcuda.so.1: Kann die Shared-Object-Datei nicht öffnen":                     true,
		"libcuda.so.1: cannot open shared object file: Permission denied":             false,
		"libcuda.so.1: wrong ELF class: ELFCLASS32":                                   false,
		"/usr/lib/libcuda.so.1: file too short":                                       false,
		"libnvidia-x.so.1: cannot open shared object file: No such file or directory": false,
	} {
		require.Equal(t, want, notInstalled(message), message)
	}
}

func TestResultsHaveTheirMeanings(t *testing.T) {
	require.ErrorIs(t, &callError{result: deinitialized}, driver.ErrShutdown)
	require.NotErrorIs(t, &callError{result: captureImplicit}, driver.ErrCapturing, "it may have harmed the capture")
	for _, r := range []result{700, 702, 710, 714, 715, 716, 717, 718, 719} {
		require.True(t, r.sticky(), r)
	}
	for _, r := range []result{invalidValue, outOfMemory, notReady, 701, 720} {
		require.False(t, r.sticky(), r)
	}
}
