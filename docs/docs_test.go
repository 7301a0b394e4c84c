// Package docs_test runs the manual's samples. Those in C, C# and Rust, and those that need a
// framework, run with that language's tests.
package docs_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func matches(t *testing.T, page, pattern string) (found []string) {
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	for _, match := range regexp.MustCompile(pattern).FindAllSubmatch(text, -1) {
		found = append(found, string(match[1]))
	}
	return found
}

func samples(t *testing.T, page, language string) []string {
	found := matches(t, page, "(?s)```"+language+"\n(.*?)```")
	require.NotEmpty(t, found, "%s has no %s sample", page, language)
	return found
}

// run runs a command in the root of the checkout.
func run(t *testing.T, command ...string) string {
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Dir, cmd.Env = "..", append(os.Environ(), "PYTHONPATH=python", "GPUPOOL_LIBRARY=build/libgpupool.so")
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%v\n%s", command, output)
	return string(output)
}

func needsBuild(t *testing.T) {
	for _, built := range []string{"../build/libgpupool.so", "../build/gpupool"} {
		if _, err := os.Stat(built); err != nil {
			t.Skip("run `make lib` first")
		}
	}
}

func TestGoSample(t *testing.T) {
	program := filepath.Join(t.TempDir(), "main.go")
	require.NoError(t, os.WriteFile(program, []byte(samples(t, "go.md", "go")[0]), 0o600))
	assert.Equal(t, "[1 2 3]\n", run(t, "go", "run", program))
}

func TestPythonSamples(t *testing.T) {
	needsBuild(t)
	for _, page := range []string{"../README.md", "concepts.md"} {
		for _, sample := range samples(t, page, "python") {
			run(t, "python3", "-c", sample)
		}
	}
}

func TestCommandLineSamples(t *testing.T) {
	needsBuild(t)
	for _, sample := range samples(t, "command-line.md", "sh") {
		run(t, "sh", "-ec", sample)
	}
}

func TestCSharpSampleIsTheExampleThatThePackageRuns(t *testing.T) {
	example, err := os.ReadFile("../csharp/example/Program.cs")
	require.NoError(t, err)
	assert.Equal(t, []string{string(example)}, samples(t, "csharp.md", "csharp"))
}

func TestLinksLeadSomewhere(t *testing.T) {
	pages, err := filepath.Glob("../*/*.md")
	require.NoError(t, err)
	for _, page := range append(pages, "../README.md") {
		for _, link := range matches(t, page, `[^T]\]\(([\w./-]+)[#)]`) {
			_, err := os.Stat(filepath.Join(filepath.Dir(page), link))
			assert.NoError(t, err, "in %s", page)
		}
	}
}
