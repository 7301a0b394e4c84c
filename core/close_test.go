package core_test

import (
	"errors"
	"math/rand/v2"
	"runtime"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/gpupool/gpupool/core"
)

// everything returns a handle of each kind, with work queued on their memory.
func (r *rig) everything() (handles []core.Handle, closers []func() error) {
	s := r.stream()
	b, arena, scope := r.alloc(kib, s), r.arena(mib), must(r.pool.Scope(s))(r)
	member, temporary := r.inArena(arena, kib), r.temporary(scope, kib)
	whole := must(r.pool.AllocPartitioned(2*kib, 1, halves, s, pinned))(r)
	uses := []core.Use{{Buffer: b}, {Buffer: member}, {Buffer: temporary}, {Buffer: must(whole.Part(0))(r)}}
	for _, use := range uses {
		r.fill(use.Buffer, 1, s)
	}
	guard := must(s.Guard(uses, make([]core.View, len(uses))))(r)
	tx, f, subscription := r.stage(s), must(s.Fence())(r), must(r.pool.OnPressure(func(int) {}))(r)
	r.put(tx, kib, 1)
	r.NoError(tx.Flush())
	handles = []core.Handle{
		core.Handle(r.pool), core.Handle(s), core.Handle(b), core.Handle(arena), core.Handle(scope), core.Handle(member),
		core.Handle(whole), core.Handle(guard), core.Handle(tx), core.Handle(f), core.Handle(subscription),
	}
	return handles, []func() error{
		r.pool.Close, s.Close, b.Close, arena.Close, scope.End, member.Close,
		whole.Close, guard.Release, tx.End, f.Close, subscription.Close,
	}
}

func (r *rig) isGivenBack() {
	r.t.Helper()
	r.eventually(r.calls.closed.Load, "the pool still holds its device")
}

func TestClosingOrderDoesNotMatter(t *testing.T) {
	for seed := range uint64(20) {
		t.Run("", func(t *testing.T) {
			r := newCUDALikeRig(t)
			_, closers := r.everything()
			closers = append(closers, closers...)
			for _, i := range rand.New(rand.NewPCG(seed, 0)).Perm(len(closers)) {
				r.NoError(closers[i]())
			}
			r.isGivenBack()
		})
	}
}

func TestEveryKindOfHandleCanBeDiscarded(t *testing.T) {
	r := newRig(t)
	handles, _ := r.everything()
	for _, h := range append(handles[1:], handles[1], 0, 12345) {
		core.Discard(h)
	}
	r.NoError(r.pool.Trim())
	r.Zero(r.usage())
	core.Discard(handles[0])
	r.isGivenBack()
}

func TestClosingAPoolWaitsForItsWorkAndEndsItsHandles(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b, f, arena := r.filled(kib, 1, s), must(s.Fence())(r), r.arena(kib)
	resume := r.stall(s)
	saw := r.read(b, s)
	r.blocksUntil(resume, r.pool.Close)
	saw(1)
	r.True(r.calls.closed.Load())
	for _, err := range []error{errOf(r.pool.NewStream()), s.Synchronize(), errOf(b.Info()), f.Wait(0), errOf(arena.Info())} {
		r.refused(err, core.ErrInvalidHandle, "closed")
	}
}

func TestClosingAPoolWaitsForAnyWorkOnBlocksThatAreLive(t *testing.T) {
	r := newRig(t)
	ptr, stranger := r.marked(kib, 1, r.stream()), must(r.secondPool().NewStream())(r)
	resume := r.stall(stranger)
	saw := r.peek(ptr, stranger)
	r.blocksUntil(resume, r.pool.Close)
	saw(1)
}

func TestGuardOutlivesItsBufferStreamAndPool(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b, out := r.filled(kib, 1, s), must(r.secondPool().NewStream())(r)
	g := must(b.Write(s))(r)
	ptr := must(g.Ptr())(r)
	r.peek(ptr, out)(1)
	resume := r.stall(s)
	saw := r.peek(ptr, s)
	r.NoError(r.pool.Close())
	r.Equal(ptr, must(g.Ptr())(r))

	r.NoError(g.Release())
	r.settle()
	r.False(r.calls.closed.Load(), "the memory was freed under pending work")
	resume()
	saw(1)
	r.isGivenBack()
}

func TestClosedStreamFinishesItsWork(t *testing.T) {
	r := newRig(t)
	s, other := r.stream(), r.stream()
	b, ptr := r.alloc(kib, s), r.marked(6*mib, 1, s)
	resume := r.stall(s)
	r.fill(b, 2, s)
	sawBlock := r.peek(ptr, s)
	r.NoError(s.Close())
	r.refused(errOf(b.Read(s)), core.ErrInvalidHandle, "stream is closed")

	r.NoError(r.pool.FreeRaw(ptr, other))
	r.neverHandsOut(ptr, 6*mib, other)
	sawBuffer := r.read(b, other)
	r.isHeld(other)
	resume()
	sawBlock(1)
	sawBuffer(2)
}

func TestDiscardCallsNoDriver(t *testing.T) {
	r := openRig(t, "sim", core.PoolOptions{})
	handles, _ := r.everything()
	r.NoError(core.Stream(handles[1]).Enqueue(func() {
		for _, h := range handles[1:] {
			core.Discard(h)
		}
	}))
	calls := r.machine.Calls()
	r.machine.Drain()
	r.Equal(calls, r.machine.Calls())
	r.Zero(r.stats().LiveBytes)
}

// LMCache/LMCache#2952
func TestHostFunctionDiscardsWhileOtherThreadsWait(t *testing.T) {
	r := newRig(t)
	var threads errgroup.Group
	for range 3 {
		s := r.stream()
		threads.Go(func() (err error) {
			for i := 0; i < 50 && err == nil; i++ {
				b, allocErr := r.pool.Alloc(kib, 1, s, core.BufferOptions{})
				err = errors.Join(allocErr, b.Fill([]byte{1}, s),
					s.Enqueue(func() { core.Discard(core.Handle(b)) }), s.Synchronize())
			}
			return err
		})
	}
	_, finish := r.start(threads.Wait)
	r.NoError(finish())
	r.Zero(r.stats().LiveBytes)
}

func TestDiscardedGuardCoversItsStreamsWork(t *testing.T) {
	r := newCUDALikeRig(t)
	r.needContextEvents()
	foreign, destroy := r.foreign(false)
	reader := r.stream()
	for writer, end := range map[core.Stream]func(){r.stream(): func() {}, foreign: destroy} {
		b := r.filled(kib, 1, writer)
		g := must(b.Write(writer))(r)
		resume := r.stall(writer)
		r.poke(must(g.Ptr())(r), 2, writer)
		end()
		core.Discard(core.Handle(g))

		saw := r.read(b, reader)
		r.isHeld(reader)
		resume()
		saw(2)
	}
}

func TestHandleIsClosedWithItsOwner(t *testing.T) {
	r := newRig(t)
	kept, dropped := new([64]byte), new([64]byte)
	core.CloseWith(kept, r.alloc(1, 0))
	core.CloseWith(dropped, r.alloc(kib, 0))
	r.eventually(func() bool {
		runtime.GC()
		return r.stats().LiveBytes == 1
	}, "the buffer has outlived its owner")
	runtime.KeepAlive(kept)
}

// m4rs-mt/ILGPU#367
func TestPoolClosesWhileFinalizersFreeItsBuffers(t *testing.T) {
	for range 5 {
		t.Run("", func(t *testing.T) {
			r := newCUDALikeRig(t)
			s, buffers := r.stream(), make([]core.Buffer, 100)
			for i := range buffers {
				buffers[i] = r.alloc(kib<<(i%8), s)
				r.fill(buffers[i], 1, s)
				core.CloseWith(new([64]byte), buffers[i])
			}
			var threads errgroup.Group
			threads.Go(func() (err error) {
				runtime.GC()
				for _, b := range buffers {
					err = errors.Join(err, b.Close())
				}
				return err
			})
			threads.Go(r.pool.Close)
			r.NoError(threads.Wait())
			r.isGivenBack()
		})
	}
}
