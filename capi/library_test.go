package main

import (
	"context"
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func run(t *testing.T, command ...string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	output, err := exec.CommandContext(ctx, command[0], command[1:]...).CombinedOutput()
	require.NoError(t, err, "%s\n%s", strings.Join(command, " "), output)
	require.NotContains(t, string(output), "warning")
}

func TestHeaderIsCleanCAndCxx(t *testing.T) {
	strict := []string{"-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", "../include/gpupool.h"}
	run(t, append([]string{"cc", "-std=c99", "-Wstrict-prototypes", "-xc"}, strict...)...)
	run(t, append([]string{"c++", "-std=c++17", "-xc++"}, strict...)...)
}

func TestLibrary(t *testing.T) {
	dir := t.TempDir()
	library := filepath.Join(dir, "libgpupool.so")
	// The signal handling leans on the start-up order of the Go that ships, so use the Makefile's.
	t.Setenv("GOTOOLCHAIN", "go1.27.3")
	script, err := filepath.Abs("exports.map")
	require.NoError(t, err)
	run(t, "go", "build", "-buildmode=c-shared",
		"-ldflags=-X=runtime.godebugDefault=asyncpreemptoff=1 -extldflags=-Wl,--version-script="+script, "-o", library)

	t.Run("symbols", func(t *testing.T) { require.ElementsMatch(t, declared(t), exported(t, library)) })
	sources, err := filepath.Glob("testdata/*.c")
	require.NoError(t, err)
	for _, source := range append(sources, manualSample(t)) {
		t.Run(filepath.Base(source), func(t *testing.T) {
			program := filepath.Join(t.TempDir(), "program")
			run(t, "cc", "-Wall", "-Wextra", "-Werror", "-pthread", "-I../include", source,
				"-o", program, "-L"+dir, "-Wl,-rpath,"+dir, "-Wl,--as-needed", "-lgpupool", "-ldl")
			run(t, program, library)
		})
	}
}

func manualSample(t *testing.T) (path string) {
	manual, err := os.ReadFile("../docs/c.md")
	require.NoError(t, err)
	path = filepath.Join(t.TempDir(), "manual.c")
	require.NoError(t, os.WriteFile(path, regexp.MustCompile("(?s)```c\n(.*?)```").FindSubmatch(manual)[1], 0o644))
	return path
}

func declared(t *testing.T) (names []string) {
	header, err := os.ReadFile("../include/gpupool.h")
	require.NoError(t, err)
	dlpack, err := os.ReadFile("../include/gpupool_dlpack.h")
	require.NoError(t, err)
	for _, match := range regexp.MustCompile(`(?m)^\w[\w ]*[ *](gpupool_\w+)\(`).FindAllSubmatch(slices.Concat(header, dlpack), -1) {
		names = append(names, string(match[1]))
	}
	return names
}

func exported(t *testing.T, library string) (names []string) {
	file, err := elf.Open(library)
	require.NoError(t, err)
	defer file.Close()
	symbols, err := file.DynamicSymbols()
	require.NoError(t, err)
	for _, symbol := range slices.DeleteFunc(symbols, func(s elf.Symbol) bool { return s.Section == elf.SHN_UNDEF }) {
		names = append(names, symbol.Name)
	}
	return names
}
