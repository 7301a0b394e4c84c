package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// fixtureTree makes a repository with the fixture as its core, and what is written by hand around it.
func fixtureTree(t *testing.T) (root string) {
	root = t.TempDir()
	shell(t, "..", "gen/testdata/fixture-tree.sh '"+root+"' python/native python/gpupool/_*.py")
	shell(t, root, `printf 'from ._api import *\nfrom ._errors import *\n' >python/gpupool/__init__.py`)
	// CuPy's allocator makes calls that the fixture does not have.
	shell(t, root, `echo 'void *new_cupy_malloc(void) { return 0; } void bind_cupy(void) {}' >python/native/cupy.c`)
	return root
}

func shell(t *testing.T, dir, command string) {
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", command)
	cmd.Dir = dir
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s\n%s", command, output)
}

func TestCheckFailsOnStaleOutput(t *testing.T) {
	root := fixtureTree(t)
	require.NoError(t, run(root, false))
	require.NoError(t, run(root, true))

	require.NoError(t, os.Remove(filepath.Join(root, "core/added.go")))
	require.ErrorContains(t, run(root, true), "include/gpupool.h is stale")
	require.Error(t, run(root, true), "checking must not write")
}

func TestFixture(t *testing.T) {
	root := fixtureTree(t)
	require.NoError(t, run(root, false))
	require.NoError(t, os.CopyFS(filepath.Join(root, "testdata"), os.DirFS("testdata")))
	shell(t, root, "go build -trimpath -buildmode=c-shared -o python/gpupool/libgpupool.so ./capi")

	t.Run("C", func(t *testing.T) {
		shell(t, root, `grep -q 'Doubles gpupool_counter_total' include/gpupool.h
			cc -Wall -Werror -Iinclude testdata/fixture_test.c -Lpython/gpupool -lgpupool -o fixture_test
			LD_LIBRARY_PATH=python/gpupool ./fixture_test`)
	})
	const python = " GPUPOOL_LIBRARY= PYTHONPATH=python timeout 60 python3 testdata/fixture_test.py"
	t.Run("ctypes", func(t *testing.T) { shell(t, root, "GPUPOOL_BINDING=ctypes"+python) })
	t.Run("abi3", func(t *testing.T) { shell(t, root, "sh python/native/build.sh; GPUPOOL_BINDING=native"+python) })
}
