package core_test

import (
	"cmp"
	"errors"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpupool/gpupool/core"
)

// newOldDriverRig has no context-wide events. It is on the GPU if GPUPOOL_CUDA_VERSION says so too.
func newOldDriverRig(t *testing.T) *rig {
	on := cudaLike()
	if os.Getenv("GPUPOOL_CUDA_VERSION") != "12.2" {
		on = "sim"
		t.Setenv("GPUPOOL_CUDA_VERSION", "12.2")
	}
	r := openRig(t, on, core.PoolOptions{})
	r.False(r.device.Info().ContextEvents)
	return r
}

// needContextEvents is for what older drivers can do only by blocking the host.
func (r *rig) needContextEvents() {
	if !r.device.Info().ContextEvents {
		r.t.Skip("this test needs context-wide events")
	}
}

// lend exports a buffer past its guard, to a stalled reader that the pool does not know.
func (r *rig) lend(b core.Buffer, s core.Stream) (resume func(), saw func(byte)) {
	stranger := must(r.secondPool().NewStream())(r)
	g := must(b.Read(s))(r)
	export := must(g.Export(0))(r)
	resume = r.stall(stranger)
	saw = r.peek(must(g.Ptr())(r), stranger)
	r.NoError(errors.Join(g.Release(), export.Close()))
	return resume, saw
}

func TestOldDriverBlocksWhereAnExportsReaderMustBeFollowed(t *testing.T) {
	for name, follow := range map[string]func(*rig, core.Buffer, core.Stream) error{
		"a stream's write": func(_ *rig, b core.Buffer, s core.Stream) error { return b.Fill([]byte{2}, s) },
		"the host's wait":  func(_ *rig, b core.Buffer, _ core.Stream) error { return b.Synchronize() },
		"Trim":             func(r *rig, b core.Buffer, _ core.Stream) error { return errors.Join(b.Close(), r.pool.Trim()) },
		"Close":            func(r *rig, _ core.Buffer, _ core.Stream) error { return r.pool.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			r := newOldDriverRig(t)
			s := r.stream()
			b := r.filled(16*mib, 1, s)
			resume, saw := r.lend(b, s)
			r.blocksUntil(resume, func() error { return follow(r, b, s) })
			saw(1)
		})
	}
}

func TestOldDriverKeepsAnExportsMemoryWithoutBlocking(t *testing.T) {
	r := newOldDriverRig(t)
	s := r.stream()
	b := r.filled(16*mib, 1, s)
	ptr := r.touch(b.Read(s))
	resume, saw := r.lend(b, s)
	r.NoError(b.Close())
	r.neverHandsOut(ptr, 16*mib, s)
	resume()
	saw(1)
	r.trimsToNothing()
}

func TestOldDriverReleasesADiscardedPoolAfterAllWork(t *testing.T) {
	r := newOldDriverRig(t)
	s := r.stream()
	resume, saw := r.lend(r.filled(kib, 1, s), s)
	core.Discard(core.Handle(r.pool))
	r.settle()
	r.False(r.calls.closed.Load())
	resume()
	r.eventually(r.calls.closed.Load, "the pool is never released")
	saw(1)
}

func TestOldDriverGivesWrappedMemoryBackAfterAllWork(t *testing.T) {
	r := newOldDriverRig(t)
	s := r.stream()
	var released atomic.Bool
	b := must(r.pool.Wrap(r.othersMemory(kib), kib, 1, 0, core.BufferOptions{}, func(err error) { released.Store(err == nil) }))(r)
	resume, _ := r.lend(b, s)
	r.NoError(b.Close())
	r.settle()
	r.False(released.Load())
	resume()
	r.eventually(released.Load, "the notice never comes")
}

func TestOldDriverBoundsStreamlessBlocks(t *testing.T) {
	r := newOldDriverRig(t)
	f := r.framework()
	for range 300 {
		f.drop(must(f.AllocStreamless(4 * mib))(r))
	}
	r.LessOrEqual(r.stats().PeakReservedBytes, 64*mib)
}

func TestOldDriverBeginsACaptureOnlyAfterItsOwnWait(t *testing.T) {
	r := newOldDriverRig(t)
	f, s := r.framework(), r.stream()
	f.drop(f.take(16*mib, s))
	resume := r.stall(s)
	r.NoError(cmp.Or(f.BeginCapture(), r.pool.Trim(), f.EndCapture()), "and none of them waits for the stall")

	_, finishTrim := r.start(r.pool.Trim)
	r.settle()
	time.Sleep(100 * time.Millisecond) // nothing shows that Trim has reached the driver
	r.blocksUntil(resume, f.BeginCapture)
	r.NoError(errors.Join(finishTrim(), f.EndCapture()))
	r.Zero(r.stats().ReservedBytes)
}
