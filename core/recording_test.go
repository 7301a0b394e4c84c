package core_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
)

// recorded is the rows of a recording that has ended.
func (r *rig) recorded(path string) []string {
	r.t.Helper()
	lines := strings.Split(strings.TrimSpace(string(must(os.ReadFile(path))(r))), "\n")
	r.Equal([]string{"# gpupool trace 1 (recorded)", "op,id,bytes,stream,label"}, lines[:2])
	r.Equal("# end", lines[len(lines)-1])
	return lines[2 : len(lines)-1]
}

func TestRecordingHoldsTheDeviceMemoryThatCameAndWent(t *testing.T) {
	r := newRig(t)
	first, second, path := r.stream(), r.stream(), filepath.Join(t.TempDir(), "trace.csv")
	older := r.raw(50, first)
	r.NoError(r.pool.StartRecording(path))
	ptr, b := r.raw(100, first), r.labelled(200, `a, "b"`, second)
	r.NoError(errors.Join(r.pool.FreeRaw(older, first), r.pool.FreeRaw(ptr, second), r.allocPinned(kib).Close()))
	r.inArena(r.arena(kib), 10)
	core.Discard(core.Handle(b))
	r.NoError(errors.Join(r.pool.StopRecording(), r.pool.StopRecording()))
	r.raw(300, first)
	r.Equal([]string{
		"alloc,1,100,1,", `alloc,2,200,2,"a, ""b"""`, "free,1,100,2,", "alloc,3,1024,0,", "free,2,200,2,",
	}, r.recorded(path))
}

func TestRecordingEndsWithTheNextOrWithItsPool(t *testing.T) {
	r := newRig(t)
	first, second := filepath.Join(t.TempDir(), "first"), filepath.Join(t.TempDir(), "second")
	r.NoError(os.WriteFile(second, noise(kib, 1), 0o600))
	r.NoError(r.pool.StartRecording(first))
	r.raw(100, 0)
	r.NoError(r.pool.StartRecording(second))
	r.Equal([]string{"alloc,1,100,0,"}, r.recorded(first))
	r.raw(200, 0)
	r.NoError(r.pool.Close())
	r.Equal([]string{"alloc,1,200,0,"}, r.recorded(second))
}

func TestRefusedRecordingChangesNothing(t *testing.T) {
	r := newRig(t)
	path := filepath.Join(t.TempDir(), "trace.csv")
	r.NoError(r.pool.StartRecording(path))
	r.raw(100, 0)
	r.refused(r.pool.StartRecording(filepath.Join(path, "below")), core.ErrInvalidArgument, "cannot record", "below")
	r.refused(r.secondPool().StartRecording(path), core.ErrInvalidArgument, "another pool is recording")
	r.raw(200, 0)
	r.NoError(r.pool.StopRecording())
	r.Equal([]string{"alloc,1,100,0,", "alloc,2,200,0,"}, r.recorded(path))
}

func TestRecordingReachesItsFileBeforeItEnds(t *testing.T) {
	r := newRig(t)
	path := filepath.Join(t.TempDir(), "trace.csv")
	r.NoError(r.pool.StartRecording(path))
	r.raw(100, 0)
	r.eventually(func() bool {
		return strings.HasSuffix(string(must(os.ReadFile(path))(r)), "alloc,1,100,0,\n")
	}, "a crash would lose the row")
}

func TestEnvironmentGivesEachPoolATraceOfItsOwn(t *testing.T) {
	if !inChild() { // the files are numbered through the process
		require.Contains(t, runChild(t), "PASS")
		return
	}
	r := &rig{Assertions: require.New(t), t: t}
	t.Chdir(t.TempDir())
	open := func(bytes int) core.Pool {
		r.pool = must(core.Open("host", core.PoolOptions{}))(r)
		r.raw(bytes, 0)
		return r.pool
	}
	r.NoError(open(1).StartRecording("run-3.csv"))

	t.Setenv("GPUPOOL_TRACE", "run.csv")
	r.NoError(open(100).Close())
	open(200)
	open(300)
	t.Setenv("GPUPOOL_TRACE", "nowhere/run.csv")
	r.refused(errOf(core.Open("host", core.PoolOptions{})), core.ErrInvalidArgument, "GPUPOOL_TRACE", "nowhere")

	core.Quiesce()
	r.Equal([]string{"alloc,1,100,0,"}, r.recorded("run.csv"))
	r.Equal([]string{"alloc,1,200,0,"}, r.recorded("run-2.csv"))
	r.Empty(r.recorded("run-3.csv"))
	r.Equal([]string{"alloc,1,300,0,"}, r.recorded("run-4.csv"))
}

func TestRecordingCanStartOverInItsOwnFile(t *testing.T) {
	r := newRig(t)
	path := filepath.Join(t.TempDir(), "trace.csv")
	for _, bytes := range []int{100, 200} {
		r.NoError(r.pool.StartRecording(path))
		r.raw(bytes, 0)
	}
	r.NoError(r.pool.StopRecording())
	r.Equal([]string{"alloc,1,200,0,"}, r.recorded(path))
}
