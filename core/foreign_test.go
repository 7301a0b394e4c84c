package core_test

import (
	"slices"
	"testing"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
)

var lastingOrNot = map[string]bool{"lasting": true, "not lasting": false}

// foreign wraps a new stream of the user's. Unless destroy has been called, it is destroyed when
// the test ends, after its handle is closed.
func (r *rig) foreign(lasting bool) (s core.Stream, destroy func()) {
	r.t.Helper()
	raw, alive := must(r.user.CreateStream())(r), true
	s = must(r.pool.WrapStream(uintptr(raw), lasting))(r)
	destroy = func() {
		if alive {
			alive = false
			r.NoError(r.user.DestroyStream(raw))
		}
	}
	r.atEnd(func() error {
		defer destroy()
		return s.Close()
	})
	return s, destroy
}

func TestGuardsOrderForeignStreams(t *testing.T) {
	for name, lasting := range lastingOrNot {
		t.Run(name, func(t *testing.T) {
			r := newCUDALikeRig(t)
			foreign, _ := r.foreign(lasting)
			own := r.stream()
			for _, pair := range [][2]core.Stream{{foreign, own}, {own, foreign}} {
				writer, reader := pair[0], pair[1]
				b, unrelated := r.filled(kib, 1, writer), r.filled(kib, 1, writer)
				resume := r.stall(writer)
				r.fill(b, 2, writer)
				r.read(unrelated, reader)(1)
				saw := r.read(b, reader)
				r.isHeld(reader)
				resume()
				saw(2)
			}
		})
	}
}

func TestOnlyAFreeOnAStreamThatIsNotLastingRecords(t *testing.T) {
	r := newCUDALikeRig(t)
	for lasting, want := range map[bool]int{true: 0, false: 1} {
		s, _ := r.foreign(lasting)
		ptr := r.raw(kib, s)
		r.Equal(want, during(&r.calls.records, func() { r.NoError(r.pool.FreeRaw(ptr, s)) }))

		ptrs := make([]core.Ptr, 8)
		r.NoError(r.pool.AllocRawBatch(slices.Repeat([]int{kib}, 8), s, ptrs))
		r.Equal(want, during(&r.calls.records, func() { r.NoError(r.pool.FreeRawBatch(ptrs, s)) }))
	}
}

// rapidsai/rmm#649
func TestNewStreamWithAnOldHandleGetsNoneOfItsMemory(t *testing.T) {
	for name, wrapAgain := range map[string]bool{"wrapped again": true, "through the old wrapper": false} {
		t.Run(name, func(t *testing.T) {
			r := newCUDALikeRig(t)
			old, destroy := r.foreign(false)
			ptr := r.raw(kib, old)
			r.poke(ptr, 1, old)
			resume := r.stall(old)
			saw := r.peek(ptr, old)
			r.NoError(r.pool.FreeRaw(ptr, old))
			destroy()

			next, _ := r.foreign(false)
			if r.handle(next) != r.handle(old) {
				t.Log("the driver did not give the handle out again")
			} else if !wrapAgain {
				next = old
			}
			fresh := r.raw(kib, next)
			r.False(overlap(ptr, kib, fresh, kib), "memory was reused under pending work")
			r.poke(fresh, 2, next)
			resume()
			saw(1)
		})
	}
}

// NVIDIA-Genomics-Research/GenomeWorks#393
func TestBufferOutlivesTheStreamThatItWasUsedOn(t *testing.T) {
	r := newCUDALikeRig(t)
	s, destroy := r.foreign(false)
	own := r.stream()
	kept, closed := r.alloc(kib, s), r.alloc(6*mib, s)
	resume := r.stall(s)
	r.fill(kept, 1, s)
	r.fill(closed, 1, s)
	destroy()

	r.NoError(closed.Close())
	saw := r.read(kept, own)
	r.isHeld(own)
	r.NoError(kept.Close())
	r.NoError(s.Close())
	r.blocksUntil(resume, r.pool.Trim)
	saw(1)
	r.Zero(r.stats().ReservedBytes)
}

func TestStagingOutlivesItsForeignStream(t *testing.T) {
	r := newCUDALikeRig(t)
	s, destroy := r.foreign(false)
	resume := r.stall(s)
	tx := must(r.pool.Stage(s, core.StageOptions{}))(r)
	ptr := must(tx.Put(slices.Repeat([]byte{1}, kib), 0))(r)
	r.NoError(tx.Flush())
	saw := r.peek(ptr, s)
	r.NoError(tx.End())
	destroy()

	r.blocksUntil(resume, r.pool.Trim)
	saw(1)
	r.Zero(r.stats().PinnedBytes)
}

func TestRecordedUseOutlivesItsForeignStream(t *testing.T) {
	r := newCUDALikeRig(t)
	user, destroy := r.foreign(false)
	owner := r.stream()
	ptr := r.raw(kib, owner)
	r.poke(ptr, 1, owner)
	r.NoError(owner.Synchronize())
	r.NoError(r.pool.RecordUse(ptr, user))
	resume := r.stall(user)
	saw := r.peek(ptr, user)
	destroy()

	r.NoError(r.pool.FreeRaw(ptr, owner))
	r.neverHandsOut(ptr, kib, owner)
	resume()
	saw(1)
}

func TestLastingStreamIsLeftAloneOnceItsHandleIsClosed(t *testing.T) {
	r := newCUDALikeRig(t)
	s, destroy := r.foreign(true)
	other := r.stream()
	ptr := r.raw(6*mib, s)
	r.poke(ptr, 1, s)
	resume := r.stall(s)
	saw := r.peek(ptr, s)
	r.NoError(r.pool.FreeRaw(ptr, s))
	r.NoError(s.Close())
	destroy()

	r.neverHandsOut(ptr, 6*mib, other)
	r.blocksUntil(resume, r.pool.Trim)
	saw(1)
	r.Zero(r.stats().ReservedBytes)
}

func TestClosingAWrapperLeavesTheStream(t *testing.T) {
	r := newCUDALikeRig(t)
	own := r.stream()
	foreign, _ := r.foreign(false)
	for _, s := range []core.Stream{own, foreign} {
		again := must(r.pool.WrapStream(uintptr(r.handle(s)), false))(r)
		ptr := r.raw(kib, again)
		resume := r.stall(s)
		r.NoError(r.pool.FreeRaw(ptr, again))
		r.NoError(again.Close())
		r.Equal(ptr, r.raw(kib, s), "two handles of one stream should share its freed memory")
		resume()
		r.holds(r.filled(kib, 1, s), 1)
	}
}

func TestHandlesZeroAndOneAreTheLegacyStream(t *testing.T) {
	r := newCUDALikeRig(t)
	zero, one, own := must(r.pool.WrapStream(0, false))(r), must(r.pool.WrapStream(1, false))(r), r.stream()
	b := r.filled(kib, 1, zero)
	ptr := r.raw(kib, zero)
	resume := r.stall(zero)
	r.Zero(during(&r.calls.records, func() { r.NoError(r.pool.FreeRaw(ptr, zero)) }))
	r.Equal(ptr, r.raw(kib, one))

	r.fill(b, 2, one)
	r.isFree(own)
	saw := r.read(b, own)
	r.isHeld(own)
	resume()
	saw(2)
}

func TestPerThreadStreamIsRefused(t *testing.T) {
	r := newCUDALikeRig(t)
	for _, lasting := range lastingOrNot {
		r.refused(errOf(r.pool.WrapStream(uintptr(driver.PerThread), lasting)), core.ErrInvalidArgument, "each thread")
	}
}

func TestHostPoolRefusesWhatNeedsCUDA(t *testing.T) {
	r := openRig(t, "host", core.PoolOptions{})
	r.refused(errOf(r.pool.WrapStream(0, false)), core.ErrUnsupported, "CUDA", "host:0")
	r.refused(errOf(r.pool.LoadModule(kernelsPTX)), core.ErrUnsupported, "CUDA")
}

// A finalizer discards the wrapper, and the stream that it kept alive dies right after.
func TestLastingStreamMayBeDestroyedOnceItsHandleIsDiscarded(t *testing.T) {
	for name, wholePool := range map[string]bool{"stream": false, "pool": true} {
		t.Run(name, func(t *testing.T) {
			r := newCUDALikeRig(t)
			other := r.stream()
			s, destroy := r.foreign(true)
			ptr := r.raw(kib, s)
			r.poke(ptr, 1, s)
			resume := r.stall(s)
			saw := r.peek(ptr, s)
			r.NoError(r.pool.FreeRaw(ptr, s))

			second := r.secondPool()
			if wholePool {
				core.Discard(core.Handle(r.pool))
				destroy()
				must(second.Stats())(r)
				r.settle()
				r.False(r.calls.closed.Load(), "the pool has gone ahead of its work")
			} else {
				core.Discard(core.Handle(s))
				destroy()
				r.blocksUntil(resume, r.pool.Trim)
				r.isFree(other)
			}
			resume()
			saw(1)
		})
	}
}

func TestDiscardingOneWrapperLeavesAnothersPromise(t *testing.T) {
	r := newCUDALikeRig(t)
	s, _ := r.foreign(true)
	core.Discard(core.Handle(must(r.pool.WrapStream(uintptr(r.handle(s)), true))(r)))
	ptr := r.raw(kib, s)
	r.Zero(during(&r.calls.records, func() { r.NoError(r.pool.FreeRaw(ptr, s)) }))
}

func TestGuardThatOutlastsACaptureOnAnOldHandleSaysNothingOfTheOldStream(t *testing.T) {
	r := newCUDALikeRig(t)
	own := r.stream()
	old, destroy := r.foreign(false)
	b, other := r.filled(kib, 1, own), r.filled(kib, 1, own)
	handle, resume := r.handle(old), r.stall(old)
	r.fill(b, 2, old)
	destroy()
	fresh := must(r.user.CreateStream())(r)
	r.atEnd(func() error { return r.user.DestroyStream(fresh) })
	if fresh != handle {
		t.Skip("the driver has not reused the handle")
	}

	var g core.Guard
	r.capture(old, func() { g = must(other.Write(old))(r) })
	r.NoError(g.Release())
	_, finish := r.start(other.Synchronize)
	r.settle()
	saw := r.read(b, own)
	r.isHeld(own)
	resume()
	r.NoError(finish())
	saw(2)
}
