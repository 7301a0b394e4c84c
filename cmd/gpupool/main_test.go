package main

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	head      = "op,id,bytes,stream\n"
	twoBlocks = head + "alloc,1,41943040,0\nalloc,2,41943040,1\nfree,1,41943040,0\n" // 40 MiB each
	tiny      = head + "alloc,1,100,0\n"
	snapshot  = "../../trace/testdata/two_gpus.pickle"
)

var testDevice = cmp.Or(os.Getenv("GPUPOOL_TEST_DEVICE"), "host")

type outcome struct {
	status       int
	out, remarks string
}

func gpupool(args ...string) outcome {
	var out, remarks strings.Builder
	status := run(args, console{out: &out, remarks: &remarks})
	return outcome{status, out.String(), remarks.String()}
}

func replay(args ...string) outcome {
	return gpupool(append([]string{"replay", "--device", testDevice}, args...)...)
}

func saved(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func objects[T any](t *testing.T, o outcome) (all []T) {
	t.Helper()
	for line := range strings.Lines(o.out) {
		var object T
		require.NoError(t, json.Unmarshal([]byte(line), &object))
		all = append(all, object)
	}
	require.NotEmpty(t, all, o.remarks)
	return all
}

func TestRecordedTracesReserveLittleMoreThanIsLive(t *testing.T) {
	paths, err := filepath.Glob("../../bench/traces/*.csv.gz")
	require.NoError(t, err)
	o := replay(append(paths, "--json")...)
	require.Zero(t, o.status, o.remarks)
	reports := objects[replayReport](t, o)
	require.Len(t, reports, 6)
	for _, r := range reports {
		t.Logf("%s: %.4f with %d page moves", r.Trace, r.Ratio, r.PageMoves)
		assert.GreaterOrEqual(t, r.Ratio, 1.0)
	}
	assert.LessOrEqual(t, meanRatio(reports), 1.05)
}

func TestMeanRatioIsGeometric(t *testing.T) {
	assert.InDelta(t, 2.0, meanRatio([]replayReport{{Ratio: 1}, {Ratio: 4}}), 1e-12)
}

func TestJSONHasTheFixedKeys(t *testing.T) {
	o := replay(saved(t, "two.csv", twoBlocks), "--json", "--verify", "--run-ahead", "--limit", "1GiB")
	require.Zero(t, o.status, o.remarks)
	assert.Empty(t, o.remarks)
	report := objects[map[string]any](t, o)[0]
	assert.EqualValues(t, 80<<20, report["peak_live_bytes"])
	assert.GreaterOrEqual(t, report["peak_reserved_bytes"], report["peak_live_bytes"])
	assert.EqualValues(t, 0, report["page_moves"])
	assert.EqualValues(t, 1<<30, report["limit_bytes"])
	assert.Positive(t, report["marks_checked"])
}

func TestSeveralTracesGetAMean(t *testing.T) {
	o := replay(saved(t, "two.csv", twoBlocks), saved(t, "tiny.csv", tiny))
	require.Zero(t, o.status, o.remarks)
	assert.Regexp(t, `\ntwo +3 +80.00 MiB .*\ntiny +1 +100 B .*\ngeometric mean +\d+\.\d{3}\n$`, o.out)
}

func TestTraceThatDoesNotFitExitsWithOne(t *testing.T) {
	o := replay(saved(t, "two.csv", twoBlocks), saved(t, "tiny.csv", tiny), "--limit", "64MiB", "--json")
	assert.Equal(t, 1, o.status)
	assert.Contains(t, o.remarks, "two.csv does not fit: line 3: ")
	reports := objects[replayReport](t, o)
	assert.False(t, reports[0].Fits)
	assert.True(t, reports[1].Fits)
}

func TestFitReportsALimitThatWorks(t *testing.T) {
	path := saved(t, "two.csv", twoBlocks)
	limit := objects[replayReport](t, replay(path, "--fit", "--json"))[0].LimitBytes
	assert.Zero(t, replay(path, "--limit", strconv.Itoa(limit)).status)
	assert.Equal(t, 1, replay(path, "--limit", strconv.Itoa(limit-1)).status)
}

func TestTraceLargerThanTheMachineReplaysOnTheHost(t *testing.T) {
	path := saved(t, "huge.csv", head+"alloc,1,1099511627776,0\n")
	o := gpupool("replay", path, "--device", "host", "--fit", "--json")
	require.Zero(t, o.status, o.remarks)
	assert.Equal(t, 1<<40, objects[replayReport](t, o)[0].LimitBytes)
	assert.Zero(t, gpupool("view", path, "-o", "-").status)
}

func TestSnapshotShowsWhatPyTorchReserved(t *testing.T) {
	o := replay(snapshot)
	require.Zero(t, o.status, o.remarks)
	assert.Regexp(t, `PyTorch reserved\ntwo_gpus \(GPU 0\) .* 84.00 MiB \(1.313\)\ntwo_gpus \(GPU 2\) .* 40.00 MiB \(1.250\)\n`, o.out)
	assert.Contains(t, o.remarks, "two_gpus (GPU 0): the program ran out of memory")
	assert.Equal(t, &originalReport{GPU: 2, PeakReservedBytes: 40 << 20}, objects[replayReport](t, replay(snapshot, "--json"))[1].Original)
	assert.Contains(t, replay(snapshot, "--limit", "32MiB").remarks, "does not fit: entry 3: ")
}

func TestViewWritesThePageWhereAsked(t *testing.T) {
	assert.Contains(t, gpupool("view", snapshot, "-o", "-").out, "<h1>two_gpus (GPU 0)</h1>")
	assert.Contains(t, gpupool("view", snapshot, "-o", "-", "--gpu", "2").out, "<h1>two_gpus (GPU 2)</h1>")

	path := saved(t, "run.csv", tiny)
	t.Chdir(t.TempDir())
	assert.Contains(t, gpupool("view", path).out, "Wrote run.html")
	assert.FileExists(t, "run.html")
}

func TestLeftoverVariableDoesNotOverwriteTheTrace(t *testing.T) {
	path := saved(t, "run.csv", twoBlocks)
	t.Setenv("GPUPOOL_TRACE", path)
	assert.Equal(t, 3, objects[replayReport](t, replay(path, "--json"))[0].Events)
	files, err := os.ReadDir(filepath.Dir(path))
	require.NoError(t, err)
	assert.Len(t, files, 1)
}

func TestTraceCutShortSaysSo(t *testing.T) {
	o := replay(saved(t, "crash.csv", "# gpupool trace 1\n"+tiny+"alloc,2,4"))
	assert.Zero(t, o.status)
	assert.Contains(t, o.remarks, "crash.csv is cut short; replaying up to line 3")
}

func TestBadInputExitsWithTwoAndNamesTheCause(t *testing.T) {
	good := saved(t, "tiny.csv", tiny)
	for want, o := range map[string]outcome{
		"broken.csv: line 3: ":       replay(saved(t, "broken.csv", tiny+"free,2,8,0\n")),
		"absent.csv: no such file":   replay(filepath.Join(t.TempDir(), "absent.csv")),
		`"tpu"`:                      gpupool("replay", good, "--device", "tpu"),
		`"lots" is not a size`:       replay(good, "--limit", "lots"),
		`"1,5GiB" is not a size`:     replay(good, "--limit", "1,5GiB"),
		`"0" is not a size`:          replay(good, "--limit", "0"),
		`"9EiB" is not a size`:       replay(good, "--limit", "9EiB"),
		"can't be used together":     replay(good, "--limit", "1GiB", "--fit"),
		`expected "<trace> ..."`:     replay(),
		"would overwrite the trace":  gpupool("view", good, "-o", good),
		"--gpu is for PyTorch":       gpupool("view", good, "--gpu", "0"),
		"nothing on GPU 1":           gpupool("view", snapshot, "--gpu", "1"),
		"unexpected argument replya": gpupool("replya"),
	} {
		assert.Equal(t, 2, o.status, want)
		assert.Contains(t, o.remarks, want)
		assert.Empty(t, o.out, want)
	}
}

func TestInfoListsTheDeviceUnderTest(t *testing.T) {
	device, err := describe(testDevice)
	require.NoError(t, err)
	assert.Contains(t, gpupool("info").out, "\n"+device.Device+" ")

	autos := 0
	for _, report := range objects[deviceReport](t, gpupool("info", "--json")) {
		assert.Positive(t, report.TotalBytes)
		if report.Auto {
			autos++
		}
	}
	assert.Equal(t, 1, autos)
}

func TestProgressShowsOnlyOnceDue(t *testing.T) {
	var terminal strings.Builder
	meter := progress{terminal: &terminal, name: "run", total: 200, due: time.Now().Add(time.Hour)}
	meter.show(10)
	assert.Empty(t, terminal.String())
	meter.due = time.Time{}
	meter.show(50)
	assert.Equal(t, eraseLine+"run: 25% of 200 events", terminal.String())
}
