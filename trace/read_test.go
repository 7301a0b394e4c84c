package trace_test

import (
	"bytes"
	"compress/gzip"
	"encoding/csv"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/trace"
)

const (
	recorded = "../bench/traces"
	head     = "op,id,bytes,stream\n"
	clean    = head + "alloc,1,100,0\nalloc,2,0,5\nalloc,3,50,5\nfree,1,100,0\nalloc,1,20,0\n"
)

func read(t *testing.T, text string) *trace.Trace {
	t.Helper()
	parsed, err := trace.Read(strings.NewReader(text))
	require.NoError(t, err)
	require.Len(t, parsed, 1)
	return parsed[0]
}

func gzipped(t testing.TB, text string) string {
	t.Helper()
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, err := io.WriteString(w, text)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	return out.String()
}

func utf16(t testing.TB, order unicode.Endianness, text string) string {
	t.Helper()
	encoded, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
	require.NoError(t, err)
	return encoded
}

func withoutLines(parsed *trace.Trace) *trace.Trace {
	for i := range parsed.Events {
		parsed.Events[i].Line = 0
	}
	return parsed
}

func TestReadCleanTrace(t *testing.T) {
	assert.Equal(t, &trace.Trace{
		Events: []trace.Event{
			{Op: trace.Alloc, Block: 0, Stream: 0, Line: 2},
			{Op: trace.Alloc, Block: 1, Stream: 1, Line: 3},
			{Op: trace.Alloc, Block: 2, Stream: 1, Line: 4},
			{Op: trace.Free, Block: 0, Stream: 0, Line: 5},
			{Op: trace.Alloc, Block: 3, Stream: 0, Line: 6},
		},
		Blocks:        []trace.Block{{Bytes: 100}, {Bytes: 0}, {Bytes: 50}, {Bytes: 20}},
		Streams:       2,
		PeakLiveBytes: 150,
	}, read(t, clean))
}

func savedForms(t testing.TB) map[string]string {
	t.Helper()
	replace := func(old, with string) string { return strings.ReplaceAll(clean, old, with) }
	return map[string]string{
		"gzip":              gzipped(t, clean),
		"CRLF":              replace("\n", "\r\n"),
		"CR":                replace("\n", "\r"),
		"BOM":               "\ufeff" + clean,
		"UTF-16LE":          utf16(t, unicode.LittleEndian, replace("\n", "\r\n")),
		"gzipped UTF-16BE":  gzipped(t, utf16(t, unicode.BigEndian, clean)),
		"semicolons":        "sep=;\n" + replace(",", ";"),
		"tabs":              replace(",", "\t"),
		"spaces":            replace(",", " , "),
		"upper case":        strings.ToUpper(clean),
		"blank lines":       "\n" + replace("\n", "\n\n,,,\n \n"),
		"no last line end":  strings.TrimSpace(clean),
		"trailing commas":   replace("\n", ",\n"),
		"quotes":            `"` + strings.TrimSuffix(strings.NewReplacer(",", `","`, "\n", "\"\n\"").Replace(clean), `"`),
		"title and comment": "Tuesday's run,,,\n" + replace("\n", "\n# a remark\n"),
		"version":           "# gpupool trace 1\n" + clean,
		"recorded":          "# gpupool trace 1 (recorded)\n" + clean + "# end\n",
		"recorded, padded":  "# gpupool trace 1 (recorded),,,\n" + clean + "\"# END\",,,\n,,,\n",
		"free without size": replace("free,1,100", "free,1,"),
		"other columns": "note,stream,bytes,op,id\n" +
			"a,0,100.0,alloc,1\n#2,5,0,alloc,2\n,5,50,alloc,3\n,0,100,free,1\n,0,20,alloc,1\n",
		"RMM log": "Thread,Time,Action,Pointer,Size,Stream\n" +
			"9,10:00:00.01,allocate,0x7f00,100,0x0\n9,10:00:00.02,allocate,0x7f10,0,0x55\n" +
			"9,10:00:00.03,allocate,(nil),0,0x55\n9,10:00:00.04,allocate,0x7f20,50,0x55\n" +
			"9,10:00:00.05,free,0x7f00,100,0x0\n9,10:00:00.06,allocate,0x7f00,20,0x0\n",
	}
}

func TestSavedFormsReadAsTheCleanTrace(t *testing.T) {
	want := withoutLines(read(t, clean))
	for name, text := range savedForms(t) {
		t.Run(name, func(t *testing.T) { assert.Equal(t, want, withoutLines(read(t, text))) })
	}
}

func TestLabels(t *testing.T) {
	parsed := read(t, "op,id,bytes,stream,label\nalloc,1,8,0,\"keys, layer 1\"\nalloc,2,9,0\n")
	assert.Equal(t, []trace.Block{{Bytes: 8, Label: "keys, layer 1"}, {Bytes: 9}}, parsed.Blocks)
}

func TestBrokenTracesNameLineAndCause(t *testing.T) {
	var manyStreams strings.Builder
	for i := range trace.MaxStreams + 1 {
		fmt.Fprintf(&manyStreams, "alloc,%d,1,%d\n", i, i)
	}
	damaged := []byte(gzipped(t, clean))
	damaged[len(damaged)-6] ^= 1

	for _, c := range []struct{ text, want string }{
		{"", "found no header"},
		{"\x00\x01\x02", "found no header"},
		{"alloc,1,8,0\n" + clean, "line 1: found no header"},
		{head, "line 1: no event follows"},
		{"op,id,size,stream\n", `line 1: the header has no column "bytes"`},
		{"op,id,bytes,stream,ID\n", `line 1: the header has the column "id" twice`},
		{"# gpupool trace 2\n" + clean, `line 1: the trace has version "2"`},
		{clean + "alloc,3,8,0\n", `line 7: id "3" was allocated earlier (line 4) and is still live`},
		{"\n" + head + "\nfree,9,8,0\n", `line 4: id "9" is freed, but was never allocated`},
		{clean + "free,3,50,0\nfree,3,50,0\n", `line 8: id "3" is freed, but`},
		{clean + "free,3,51,0\n", `line 7: id "3" is freed with 51 bytes, but line 4 allocated 50`},
		{head + "grow,1,8,0\n", `line 2: the operation "grow" is neither`},
		{head + "alloc,,8,0\n", `line 2: the column "id" is empty`},
		{head + "alloc,1,8,\n", `line 2: the row ends before the column "stream"`},
		{head + "alloc,1,8\n", `line 2: the row ends before the column "stream"`},
		{head + "alloc,1,1,024,0\n", "line 2: the row has 5 values"},
		{head + "alloc,1,\"8,0\nfree,1,8,0\n", `line 2: extraneous or missing "`},
		{head + "alloc,1,-8,0\n", `line 2: the size "-8" is negative`},
		{head + "alloc,1,1.024,0\n", `line 2: the size "1.024" is not a number of bytes`},
		{head + "alloc,1,,0\n", `line 2: the size "" is not a number of bytes`},
		{head + "alloc,1,18446744073709551612,0\n", `line 2: the size "18446744073709551612" is too large`},
		{clean + "alloc,9,9223372036854775807,0\n", "line 7: 9223372036854775807 more bytes overflow"},
		{head + manyStreams.String(), `line 10002: stream "10000" is one more than the limit`},
		{string(damaged), "gzip: invalid checksum"},
	} {
		_, err := trace.Read(strings.NewReader(c.text))
		assert.ErrorContains(t, err, c.want)
	}
}

func TestFileCutShortReadsUpToTheCut(t *testing.T) {
	var unfinished bytes.Buffer
	w := gzip.NewWriter(&unfinished)
	_, err := io.WriteString(w, clean+"alloc,8,4096,1")
	require.NoError(t, err)
	require.NoError(t, w.Flush())

	want := withoutLines(read(t, clean))
	want.CutShort = true
	assert.Equal(t, want, withoutLines(read(t, unfinished.String())))
	assert.Equal(t, want, withoutLines(read(t, "# gpupool trace 1\n"+clean+"alloc,8,40")))
}

const recording = "# gpupool trace 1 (recorded)\nop,id,bytes,stream,label\n" +
	"alloc,1,4096,10,\"two\nlines, \"\"é\"\"\"\n" + "alloc,2,512,11,keys\n" + "free,1,4096,10,\n" + "# end\n"

func TestRecordingCutAtAnyByteReadsUpToTheCut(t *testing.T) {
	whole := read(t, recording)
	require.False(t, whole.CutShort)
	rowEnds := []int{strings.Index(recording, "alloc,2"), strings.Index(recording, "free"), strings.Index(recording, "# end")}
	for cut := 1; cut < len(recording)-1; cut++ {
		rows, _ := slices.BinarySearch(rowEnds, cut+1)
		if rows == 0 {
			_, err := trace.Read(strings.NewReader(recording[:cut]))
			require.ErrorContains(t, err, "cut short before its first event", cut)
			continue
		}
		parsed := read(t, recording[:cut])
		require.True(t, parsed.CutShort, cut)
		require.Equal(t, whole.Events[:rows], parsed.Events, cut)
		require.Equal(t, whole.Blocks[:min(rows, 2)], parsed.Blocks, cut)
	}
}

// ci/kit/formats/rmm_log.cc wrote the log with RMM 26.10, and printed these figures.
func TestRealRMMLog(t *testing.T) {
	log, err := os.ReadFile("testdata/rmm.csv")
	require.NoError(t, err)
	whole := read(t, string(log))
	assert.Len(t, whole.Events, 120)
	assert.Equal(t, 2, whole.Streams)
	assert.Equal(t, 1, whole.FailedRequests)
	assert.Equal(t, 451051430, whole.PeakLiveBytes)

	for cut := bytes.LastIndexByte(log[:len(log)-1], '\n') + 2; cut <= bytes.LastIndexByte(log, ',')+1; cut++ {
		parsed := read(t, string(log[:cut]))
		require.True(t, parsed.CutShort, cut)
		require.Equal(t, whole.Events[:119], parsed.Events, cut)
	}
}

func TestOversizedTracesAreRefused(t *testing.T) {
	path := filepath.Join(t.TempDir(), "sparse.csv")
	require.NoError(t, os.WriteFile(path, []byte(clean), 0o600))
	require.NoError(t, os.Truncate(path, trace.MaxBytes+1))
	_, err := trace.ReadFile(path)
	require.ErrorIs(t, err, trace.ErrTooLarge)

	mebibyte := gzipped(t, strings.Repeat("\n", 1<<20))
	_, err = trace.Read(strings.NewReader(strings.Repeat(mebibyte, trace.MaxBytes>>20+1)))
	require.ErrorIs(t, err, trace.ErrTooLarge)
}

func TestRecordedTracesPeakWherePyTorchSaid(t *testing.T) {
	table, err := os.ReadFile(filepath.Join(recorded, "peers.csv"))
	require.NoError(t, err)
	peers, err := csv.NewReader(bytes.NewReader(table)).ReadAll()
	require.NoError(t, err)
	require.Len(t, peers, 7)
	for _, peer := range peers[1:] {
		parsed, err := trace.ReadFile(filepath.Join(recorded, peer[0]+".csv.gz"))
		require.NoError(t, err)
		assert.Equal(t, peer[1], strconv.Itoa(parsed[0].PeakLiveBytes), peer[0])
	}
}

// Whatever Read accepts must be the consistent history that Replay trusts it to be.
func FuzzRead(f *testing.F) {
	for _, text := range savedForms(f) {
		f.Add([]byte(text))
	}
	f.Add([]byte(recording))
	f.Fuzz(requireConsistentOrRefused)
}

func requireConsistentOrRefused(t *testing.T, file []byte) {
	traces, err := trace.Read(bytes.NewReader(file))
	require.NotEqual(t, err == nil, len(traces) == 0)
	for _, parsed := range traces {
		live := map[int32]bool{}
		allocated, liveBytes, peak := 0, 0, 0
		for _, event := range parsed.Events {
			require.Less(t, int(event.Stream), parsed.Streams)
			require.Equal(t, event.Op == trace.Free, live[event.Block])
			live[event.Block] = event.Op == trace.Alloc
			size := parsed.Blocks[event.Block].Bytes
			require.GreaterOrEqual(t, size, 0)
			if event.Op == trace.Free {
				liveBytes -= size
				continue
			}
			require.Equal(t, allocated, int(event.Block))
			allocated++
			liveBytes += size
			peak = max(peak, liveBytes)
		}
		require.Len(t, parsed.Blocks, allocated)
		require.Equal(t, peak, parsed.PeakLiveBytes)
	}
}

func TestPoolsRecordingReadsWholeAndReplaysAlike(t *testing.T) {
	original, err := trace.ReadFile(filepath.Join(recorded, "serve_four_streams.csv.gz"))
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "recording.csv")
	pool, err := core.Open(testDevice, core.PoolOptions{})
	require.NoError(t, err)
	require.NoError(t, pool.StartRecording(path))
	first, err := trace.Replay(pool, original[0], trace.Options{})
	require.NoError(t, err)
	require.NoError(t, pool.Close())

	file, err := os.ReadFile(path)
	require.NoError(t, err)
	again := read(t, string(file))
	assert.False(t, again.CutShort)
	assert.Equal(t, original[0].Blocks, again.Blocks)
	second, err := trace.ReplayOn("host", 0, again, trace.Options{})
	require.NoError(t, err)
	assert.InEpsilon(t, first.PeakReservedBytes, second.PeakReservedBytes, 0.02)

	lastRowEnd := bytes.LastIndexByte(file[:len(file)-1], '\n') + 1
	assert.True(t, read(t, string(file[:lastRowEnd])).CutShort)
}
