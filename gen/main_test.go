package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

const addedMethod = `package core

// TwiceOver doubles [Counter.Total].
func (c Counter) TwiceOver() (int, error) {
	total, err := c.Total()
	return 2 * total, err
}
`

// fixtureTree makes a repository with the fixture as its core, and what is written by hand around it.
func fixtureTree(t *testing.T) (root string) {
	root = t.TempDir()
	require.NoError(t, os.CopyFS(filepath.Join(root, "core"), os.DirFS("testdata/fixture")))
	for _, pattern := range []string{"capi/*.*", "python/native/*", "python/gpupool/_*.py"} {
		paths, err := filepath.Glob("../" + pattern)
		require.NoError(t, err)
		for _, path := range paths {
			content, err := os.ReadFile(path)
			require.NoError(t, err)
			write(t, root, path[len("../"):], string(content))
		}
	}
	write(t, root, "go.mod", "module github.com/gpupool/gpupool\n\ngo 1.26.0\n")
	write(t, root, "python/gpupool/__init__.py", "from ._api import *\nfrom ._errors import *\n")
	return root
}

func write(t *testing.T, root, path, content string) {
	path = filepath.Join(root, path)
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o644))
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

	write(t, root, "core/added.go", addedMethod)
	require.ErrorContains(t, run(root, true), "include/gpupool.h is stale")
	require.Error(t, run(root, true), "checking must not write")
}

func TestFixture(t *testing.T) {
	root := fixtureTree(t)
	write(t, root, "core/added.go", addedMethod)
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
