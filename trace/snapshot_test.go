package trace_test

import (
	"encoding/binary"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/trace"
)

func twoGPUs(t testing.TB) string {
	t.Helper()
	file, err := os.ReadFile("testdata/two_gpus.pickle")
	require.NoError(t, err)
	return string(file)
}

// These write the instructions of a pickle.

func pickled(body string) string  { return "\x80\x02" + body + "." }
func list(items ...string) string { return "](" + strings.Join(items, "") + "e" }
func dict(pairs ...string) string { return "}(" + strings.Join(pairs, "") + "u" }
func number(n int) string         { return "J" + string(binary.LittleEndian.AppendUint32(nil, uint32(n))) }
func text(s string) string        { return "X" + number(len(s))[1:] + s }

func action(name string, addr, size int) string {
	return dict(text("action"), text(name), text("addr"), number(addr), text("size"), number(size), text("stream"), number(0))
}

func snapshotOf(histories ...string) string {
	return pickled(dict(text("segments"), list(), text("device_traces"), list(histories...)))
}

func TestSnapshotGivesATraceForEachGPU(t *testing.T) {
	const mib = 1 << 20
	want := []*trace.Trace{{
		Events: []trace.Event{
			{Op: trace.Alloc, Block: 0},
			{Op: trace.Alloc, Block: 1},
			{Op: trace.Alloc, Block: 2, Stream: 1, Line: 3},
			{Op: trace.Free, Block: 1, Line: 4},
			{Op: trace.Alloc, Block: 3, Line: 5},
			{Op: trace.Free, Block: 2, Stream: 1, Line: 7},
			{Op: trace.Free, Block: 3, Line: 11},
		},
		Blocks: []trace.Block{
			{Bytes: 4*mib - 8, Label: trace.OlderLabel},
			{Bytes: 10 * mib, Label: trace.OlderLabel},
			{Bytes: 50 * mib, Label: "model.py:12 forward"},
			{Bytes: 6 * mib, Label: "vit.py:80 attend"},
		},
		Streams: 2, PeakLiveBytes: 64*mib - 8, FailedRequests: 1,
		Snapshot: &trace.Snapshot{
			OlderBlocks: 2,
			Reserved:    trace.Series{{Bytes: 20 * mib}, {Event: 2, Bytes: 84 * mib}, {Event: 6, Bytes: 20 * mib}},
		},
	}, {
		Events: []trace.Event{
			{Op: trace.Alloc, Block: 0, Line: 2},
			{Op: trace.Alloc, Block: 1, Line: 3},
			{Op: trace.Free, Block: 1, Line: 5},
		},
		Blocks:  []trace.Block{{Bytes: 2 * mib, Label: "model.py:12 forward"}, {Bytes: 30 * mib}},
		Streams: 1, PeakLiveBytes: 32 * mib,
		Snapshot: &trace.Snapshot{GPU: 2, Reserved: trace.Series{{}, {Bytes: 40 * mib}, {Event: 3, Bytes: 20 * mib}}},
	}}
	for _, file := range []string{twoGPUs(t), gzipped(t, twoGPUs(t))} {
		traces, err := trace.Read(strings.NewReader(file))
		require.NoError(t, err)
		assert.Equal(t, want, traces)
	}
}

func TestHistoryWithoutCompletedFreesUsesTheRequests(t *testing.T) {
	parsed := read(t, snapshotOf(list(action("alloc", 16, 8), action("free_requested", 16, 8), action("alloc", 16, 9))))
	assert.Equal(t, 9, parsed.PeakLiveBytes)
}

func TestBadPicklesNameTheCause(t *testing.T) {
	const remember, recall = "q\x00", "h\x00"
	manyTimes := func(item string) string { return item + remember + strings.Repeat(recall, 1000) }
	for _, c := range []struct{ file, want string }{
		{pickled("cos\ngetcwd\n)R"), "byte 2: the pickle has the instruction 0x63, which is not plain data"},
		{pickled(text("collections") + text("OrderedDict") + "\x93)R"), "0x93, which is not plain data"},
		{pickled("\x8d\x00\x00\x00\x00\x00\x01\x00\x00"), "cut short"},
		{pickled("\x95\xff\xff\xff\xff\xff\xff\xff\x7f"), "cut short"},
		{pickled(strings.Repeat("}", 1<<20)), "too much memory"},
		{pickled(dict("N")), "the pickle is damaged"},
		{pickled(list()), `not a PyTorch memory snapshot: expected a dictionary with "segments"`},
		{snapshotOf(list()), "the snapshot has no allocation"},
		{snapshotOf("]" + remember + recall + "a"), `entry 1: expected a dictionary with "action"`},
		{snapshotOf(list(manyTimes(action("oom", 0, 8))) + "q\x01" + strings.Repeat("h\x01", 1000)), "repeats its parts"},
		{snapshotOf(list(action("alloc", 16, -1))), `GPU 0: entry 1: "size" is missing, or is not a whole number`},
		{snapshotOf(list(action("alloc", 16, 8), action("alloc", 16, 8))), `entry 2: id "0x10" was allocated earlier (entry 1)`},
	} {
		_, err := trace.Read(strings.NewReader(c.file))
		assert.ErrorContains(t, err, c.want)
	}
}

func TestSnapshotCutAtAnyByteSaysSo(t *testing.T) {
	file := twoGPUs(t)
	for cut := 1; cut < len(file); cut++ {
		_, err := trace.Read(strings.NewReader(file[:cut]))
		require.ErrorContains(t, err, "cut short", cut)
	}
}

func FuzzReadSnapshot(f *testing.F) {
	f.Add([]byte(twoGPUs(f)))
	f.Add([]byte(snapshotOf(list(action("free_completed", 16, 8), action("alloc", 16, 8), action("segment_map", 0, 64)))))
	f.Fuzz(requireConsistentOrRefused)
}
