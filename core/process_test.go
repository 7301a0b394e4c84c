package core_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
)

const childVariable = "GPUPOOL_TEST_CHILD"

func inChild() bool { return os.Getenv(childVariable) != "" }

// runChild runs the test in a new process, which must succeed, and returns its output.
func runChild(t *testing.T) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
	defer cancel()
	executable, err := os.Executable()
	require.NoError(t, err)
	child := exec.CommandContext(ctx, executable, "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), childVariable+"=1", "GORACE=atexit_sleep_ms=0")
	output, err := child.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return string(output)
}

// m4rs-mt/ILGPU#1305
func TestClosingFinishesAndReportsAFault(t *testing.T) {
	if testDriver == "sim" {
		t.Skip("the simulator refuses a bad address when the work is queued")
	}
	if !inChild() { // a fault ruins the process
		require.Contains(t, runChild(t), "PASS")
		return
	}
	r := &rig{Assertions: require.New(t), t: t}
	r.pool = must(core.Open(testDriver, core.PoolOptions{}))(r)
	s := r.stream()
	b, kept := r.filled(kib, 1, s), r.filled(kib, 1, s)
	g, gate, notice := must(kept.Read(s))(r), make(chan struct{}), make(chan error, 1)
	nowhere := must(r.pool.Wrap(4*kib, 3, 4, 0, core.BufferOptions{}, nil))(r)
	fault := func() error { return nowhere.Fill([]byte{1}, s) }
	if testDriver == "cuda" {
		axpy := r.warmAxpy(s)
		fault = func() error { return axpy.Launch(s, one, warp, core.Read(b), core.Write(nowhere), 1.0, 3) }
	}
	r.NoError(s.Enqueue(func() { <-gate }))
	r.NoError(fault())
	r.fill(b, 2, s)
	f := must(s.Fence())(r)
	r.NoError(f.Notify(func(err error) { notice <- err }))
	close(gate)

	for _, err := range []error{
		s.Synchronize(), <-notice, f.Wait(core.Forever), errOf(r.pool.AllocRaw(kib, s)), errOf(r.pool.NewStream()),
		errOf(b.Read(s)), b.Download(make([]byte, 1), 0), r.pool.Trim(),
	} {
		r.refused(err, core.ErrDevice)
		r.Regexp("(?i)illegal.address", err.Error())
	}
	r.refused(g.Release(), core.ErrDevice)
	r.NoError(errors.Join(b.Close(), f.Close(), s.Close()))
	r.refused(r.pool.Close(), core.ErrDevice)
	r.NoError(r.pool.Close())
}

// rapidsai/rmm#2366
func TestExitWithLiveBuffersGuardsAndWork(t *testing.T) {
	if inChild() {
		r := newRig(t)
		handles, _ := r.everything()
		s := core.Stream(handles[1])
		b := r.alloc(32*mib, s)
		for range 10 {
			r.fill(b, 1, s)
		}
		r.NoError(must(s.Fence())(r).Notify(func(error) {}))
		os.Exit(0)
	}
	exits := 100
	if testDriver == "cuda" {
		exits = 3 // each takes a second or so to make its context
	}
	for range exits {
		require.Empty(t, runChild(t))
	}
}

func TestNoCallbackComesAfterQuiesce(t *testing.T) {
	if !inChild() {
		require.Contains(t, runChild(t), "PASS")
		return
	}
	r := newRig(t)
	s := r.stream()
	resume := r.stall(s)
	r.NoError(s.Enqueue(func() { t.Error("a host function has run") }))
	r.NoError(must(s.Fence())(r).Notify(func(error) { t.Error("a notice has come") }))
	core.Quiesce()
	r.blocksUntil(resume, s.Synchronize)
	r.settle()
}
