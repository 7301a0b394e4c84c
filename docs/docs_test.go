// Package docs_test runs the manual's samples, but for those that a language's own tests run.
package docs_test

import (
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// sampleCounts has the code blocks of each page by language, beside what runs them.
var sampleCounts = map[string]map[string]int{
	"README.md":            {"sh": 1, "python": 1}, // CI; TestPythonSamples
	"bindings/README.md":   {"text": 1},            // TestScenarioSample
	"docs/c.md":            {"c": 1, "sh": 1},      // TestCSample
	"docs/command-line.md": {"sh": 2, "csv": 1},    // TestCommandLineSamples; TestTraceSample
	"docs/concepts.md":     {"python": 3},          // TestPythonSamples
	"docs/csharp.md":       {"csharp": 1},          // make test-dist-csharp
	"docs/frameworks.md":   {"python": 2},          // python/tests
	"docs/go.md":           {"go": 1},              // TestGoSample
	"docs/python.md":       {"python": 1},          // python/tests
	"docs/rust.md":         {"rust": 2},            // the crate's doctests
}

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

// save writes a file in a directory of its own.
func save(t *testing.T, name, text string) (path string) {
	path = filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func pages(t *testing.T) (all []string) {
	for _, pattern := range []string{"../*.md", "../*/*.md", "../bench/*/*.md", "../ci/*/*.md"} {
		found, err := filepath.Glob(pattern)
		require.NoError(t, err)
		all = append(all, found...)
	}
	return all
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
	program := save(t, "main.go", samples(t, "go.md", "go")[0])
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

func TestTraceSample(t *testing.T) {
	needsBuild(t)
	trace := save(t, "trace.csv", samples(t, "command-line.md", "csv")[0])
	assert.Contains(t, run(t, "build/gpupool", "replay", "--json", trace), `"peak_live_bytes":4096,`)
}

func TestCSample(t *testing.T) {
	needsBuild(t)
	dir := filepath.Dir(save(t, "example.c", samples(t, "c.md", "c")[0]))
	script := `ln -s "$PWD/include" "$PWD/build" "$0"; cd "$0"; ` + samples(t, "c.md", "sh")[0] + "./a.out"
	run(t, "sh", "-ec", script, dir)
}

func TestScenarioSample(t *testing.T) {
	scenario := save(t, "sample.txt", samples(t, "../bindings/README.md", "text")[0])
	assert.Contains(t, run(t, "go", "run", "./bindings/go", filepath.Dir(scenario)), "1 passed, 0 failed")
}

func TestCSharpSampleIsTheExampleThatThePackageRuns(t *testing.T) {
	example, err := os.ReadFile("../csharp/example/Program.cs")
	require.NoError(t, err)
	assert.Equal(t, []string{string(example)}, samples(t, "csharp.md", "csharp"))
}

func TestNoSampleIsLeftOut(t *testing.T) {
	for _, page := range pages(t) {
		counts := map[string]int{}
		for _, language := range matches(t, page, "(?s)```(\\w*).*?```") {
			counts[language]++
		}
		assert.True(t, maps.Equal(sampleCounts[page[len("../"):]], counts),
			"%s has the code blocks %v: run each from a test, and list it in sampleCounts", page, counts)
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	for _, page := range pages(t) {
		for _, link := range matches(t, page, `[^T]\]\(([\w./-]+)[#)]`) {
			_, err := os.Stat(filepath.Join(filepath.Dir(page), link))
			assert.NoError(t, err, "in %s", page)
		}
	}
}
