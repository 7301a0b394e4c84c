package core_test

import (
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/gpupool/gpupool/core"
)

func TestBufferDescribesItself(t *testing.T) {
	r := newRig(t)
	type point struct{ X, Y, Z float32 }
	points := must(core.Alloc[point](r.pool, 5, 0))(r)
	r.Equal(core.BufferInfo{Count: 5, ElementBytes: 12, Bytes: 60, Pool: r.pool}, must(points.Info())(r))
	r.Equal(core.MemoryPinned, must(r.allocPinned(1).Info())(r).Memory)

	r.NoError(points.Fill(point{1, 2, 3}, r.stream()))
	r.Equal(slices.Repeat([]point{{1, 2, 3}}, 5), must(points.Download())(r))
}

func TestElementsAreMadeOfNumbers(t *testing.T) {
	r := newRig(t)
	for _, err := range []error{
		errOf(core.Alloc[*int](r.pool, 1, 0)), errOf(core.Alloc[string](r.pool, 1, 0)),
		errOf(core.Alloc[struct{}](r.pool, 1, 0)), errOf(core.Alloc[[2]struct{ Next []int }](r.pool, 1, 0)),
	} {
		r.refused(err, core.ErrInvalidArgument, "cannot be an element")
	}
	r.Zero(r.usage())
	b := must(r.pool.Alloc(1, 4, 0, core.BufferOptions{}))(r)
	r.refused(errOf(core.As[float64](b, nil)), core.ErrInvalidArgument, "4 bytes", "float64")
	r.Equal(b, must(core.As[float32](b, nil))(r).Buffer)
}

func TestEmptyBufferHasTheNullAddress(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	for _, b := range []core.Buffer{r.alloc(0, s), r.allocPinned(0)} {
		r.Zero(r.touch(b.Write(s)))
		r.NoError(errors.Join(b.Fill([]byte{1}, s), b.Upload(nil, s, 0), b.CopyFrom(r.alloc(0, s), s),
			b.Download(nil, 0), b.Synchronize(), b.Close()))
	}
	r.Zero(r.usage())
}

// meta-pytorch/torchrec#4231
func TestStalledReadOfAClosedBufferSeesTheOriginal(t *testing.T) {
	onEachPath(t, func(r *rig, size int) {
		owner, reader := r.stream(), r.stream()
		b := r.filled(size, 1, owner)
		ptr := r.touch(b.Read(owner))
		resume := r.stall(reader)
		saw := r.read(b, reader)
		r.NoError(b.Close())

		r.holds(r.filled(size, 2, owner), 2)
		r.neverHandsOut(ptr, size, owner)
		resume()
		saw(1)
	})
}

func TestReusedMemoryBringsItsFenceAndNoLaterOne(t *testing.T) {
	onEachPath(t, func(r *rig, size int) {
		owner, other := r.stream(), r.stream()
		old := r.alloc(size, owner)
		ptr := r.touch(old.Write(owner))
		r.NoError(old.Close())
		b := r.alloc(size, owner)
		resume := r.stall(owner)
		r.Equal(ptr, r.touch(b.Write(other)))
		r.isFree(other)

		resume()
		r.NoError(errors.Join(b.Close(), r.pool.Trim()))

		old = r.filled(size, 1, owner)
		ptr = r.touch(old.Read(owner))
		resume = r.stall(owner)
		saw := r.read(old, owner)
		r.NoError(old.Close())
		b = r.alloc(size, owner)
		r.Equal(ptr, r.touch(b.Read(other)))
		r.isHeld(other)
		r.fill(b, 2, other)
		resume()
		saw(1)
	})
}

func TestClosedBufferIsFreedAfterItsGuards(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b := r.filled(kib, 1, s)
	first, second := must(b.Read(s))(r), must(b.Read(s))(r)
	r.NoError(b.Close())
	r.refused(errOf(b.Read(s)), core.ErrInvalidHandle, "closed")
	r.NoError(first.Release())
	r.NoError(r.pool.Trim())

	ptr := must(second.Ptr())(r)
	r.neverHandsOut(ptr, kib, s)
	r.peek(ptr, s)(1)
	r.Equal(kib, r.stats().LiveBytes)
	r.NoError(second.Release())
	r.Zero(r.stats().LiveBytes)
}

func TestHostWaitsForAPinnedWriteAlone(t *testing.T) {
	r := newRig(t)
	writer, reader := r.stream(), r.stream()
	count, copied := must(core.AllocWith[uint32](r.pool, 1, 0, pinned))(r), r.alloc(4, reader)
	resume := r.stall(writer)
	r.NoError(count.Fill(42, writer))
	var g core.Guard
	r.blocksUntil(resume, func() (err error) {
		g, err = count.ReadBlocking()
		return err
	})
	r.Equal([]uint32{42}, must(core.HostSlice[uint32](g))(r))
	r.NoError(g.Release())

	r.NoError(count.Fill(43, writer))
	resume = r.stall(reader)
	r.NoError(copied.CopyFrom(count.Buffer, reader))
	r.Equal([]uint32{43}, must(count.Download())(r))
	r.blocksUntil(resume, func() (err error) {
		g, err = count.WriteBlocking()
		return err
	})
	must(core.HostSlice[uint32](g))(r)[0] = 44
	r.NoError(g.Release())
	r.Equal([]byte{43, 0, 0, 0}, r.download(copied))
	r.NoError(copied.CopyFrom(count.Buffer, reader))
	r.Equal([]byte{44, 0, 0, 0}, r.download(copied))
}

func TestOnlyABlockingGuardOnPinnedMemoryHasAHostAddress(t *testing.T) {
	r := newRig(t)
	s, b := r.stream(), r.allocPinned(kib)
	data := noise(kib, 1)
	r.NoError(b.Upload(data, s, 0))
	for _, g := range []core.Guard{must(b.Read(s))(r), must(r.alloc(kib, s).ReadBlocking())(r)} {
		r.refused(errOf(g.HostPtr()), core.ErrInvalidArgument, "blocking guard on a pinned buffer")
		r.NoError(g.Release())
	}
	g := must(b.ReadBlocking())(r)
	r.Equal(data, must(core.HostSlice[byte](g))(r))
	r.NoError(g.Release())
	r.refused(errOf(g.HostPtr()), core.ErrInvalidHandle, "released")
}

func TestPinnedMemoryIsReusedOnlyAfterItsWork(t *testing.T) {
	r := newRig(t)
	s, b := r.stream(), r.allocPinned(mib)
	ptr := r.touch(b.Read(s))
	resume := r.stall(s)
	r.fill(b, 1, s)
	r.NoError(b.Close())
	r.False(overlap(ptr, mib, r.touch(r.allocPinned(mib).WriteBlocking()), mib))

	resume()
	r.NoError(s.Synchronize())
	r.Equal(ptr, r.touch(r.allocPinned(mib).WriteBlocking()))
}

func TestPinnedSizesAreNotRoundedToPowersOfTwo(t *testing.T) {
	const size = 8*mib + 300*kib
	r := newRig(t)
	b := r.allocPinned(size)
	r.Equal(size, r.stats().PinnedLiveBytes)
	r.InDelta(size, r.stats().PinnedBytes, size/50)
	r.Zero(r.stats().ReservedBytes)
	r.NoError(errors.Join(b.Close(), r.pool.Trim()))
	r.Zero(r.stats().PinnedBytes)
}

// othersMemory is a block of another pool.
func (r *rig) othersMemory(bytes int) core.Ptr { return must(r.secondPool().AllocRaw(bytes, 0))(r) }

func TestWrapFollowsTheStreamThatItNames(t *testing.T) {
	r := newRig(t)
	producer, reader, ptr := r.stream(), r.stream(), r.othersMemory(2*kib)
	resume := r.stall(producer)
	r.poke(ptr, 1, producer)
	written := must(r.pool.Wrap(ptr, kib, 1, producer, core.BufferOptions{}, nil))(r)
	idle := must(r.pool.Wrap(ptr+kib, kib, 1, 0, core.BufferOptions{}, nil))(r)

	r.Equal(ptr+kib, r.touch(idle.Write(reader)))
	r.isFree(reader)
	saw := r.read(written, reader)
	r.isHeld(reader)
	resume()
	saw(1)
	r.NoError(errors.Join(written.Close(), idle.Close()))
	r.Zero(r.usage())
}

func TestWrapKeepsItsOwnerUntilTheWorkIsOver(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	var releases atomic.Int64
	b := must(r.pool.Wrap(r.othersMemory(kib), kib, 1, 0, core.BufferOptions{}, func(error) { releases.Add(1) }))(r)
	g := must(b.Write(s))(r)
	r.NoError(b.Close())
	r.settle()
	r.Zero(releases.Load())

	resume := r.stall(s)
	r.NoError(g.Release())
	r.settle()
	r.Zero(releases.Load())
	resume()
	r.eventually(func() bool { return releases.Load() == 1 }, "the owner was not released")
}

func TestCloseKeepsWrappedMemoryForWorkThatHasNoEvent(t *testing.T) {
	for name, use := range map[string]func(r *rig, b core.Buffer, s core.Stream, work func()){
		"an export": func(r *rig, b core.Buffer, s core.Stream, work func()) {
			g := must(b.ReadBlocking())(r)
			export := must(g.Export(uintptr(r.handle(s))))(r)
			work()
			r.NoError(errors.Join(g.Release(), export.Close()))
		},
		"a discarded guard": func(r *rig, b core.Buffer, s core.Stream, work func()) {
			g := must(b.Read(must(r.pool.WrapStream(uintptr(r.handle(s)), false))(r)))(r)
			work()
			core.Discard(core.Handle(g))
			r.stats()
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newCUDALikeRig(t)
			theirs, ptr := must(r.secondPool().NewStream())(r), r.othersMemory(kib)
			var released atomic.Bool
			b := must(r.pool.Wrap(ptr, kib, 1, 0, core.BufferOptions{}, func(error) { released.Store(true) }))(r)
			resume := r.stall(theirs)
			use(r, b, theirs, func() { r.peek(ptr, theirs) })
			r.blocksUntil(func() {
				r.False(released.Load(), "the owner got its memory back under a read")
				resume()
			}, r.pool.Close)
			r.eventually(released.Load, "the owner was not released")
		})
	}
}

func TestDiscardGivesWrappedMemoryBackWithNoFurtherCall(t *testing.T) {
	r := newRig(t)
	var releases atomic.Int64
	wrap := func() core.Buffer {
		return must(r.pool.Wrap(r.othersMemory(kib), kib, 1, 0, core.BufferOptions{}, func(error) { releases.Add(1) }))(r)
	}
	core.Discard(core.Handle(wrap()))
	r.eventually(func() bool { return releases.Load() == 1 }, "a discarded buffer kept its owner")

	for _, part := range r.split(wrap(), core.Range{Count: 1}, core.Range{Offset: 1, Count: 1}) {
		core.Discard(core.Handle(part))
	}
	r.eventually(func() bool { return releases.Load() == 2 }, "discarded parts kept their owner")
}

func TestOrderHoldsBetweenDevices(t *testing.T) {
	for _, driverName := range []string{"host", "sim"} {
		t.Run(driverName, func(t *testing.T) {
			r := openRig(t, driverName, core.PoolOptions{})
			far := r.openPool(r.openDevice(1), core.PoolOptions{})
			here, there := r.stream(), must(far.NewStream())(r)
			ours, theirs := r.filled(kib, 1, here), must(far.Alloc(kib, 1, there, core.BufferOptions{}))(r)

			resume := r.stall(here)
			r.fill(theirs, 2, there)
			r.NoError(there.Synchronize())
			r.fill(ours, 3, here)
			r.NoError(theirs.CopyFrom(ours, there))
			r.NoError(ours.Close())
			r.blocksUntil(resume, there.Synchronize)
			r.holds(theirs, 3)

			resume = r.stall(here)
			saw := r.read(theirs, here)
			r.blocksUntil(resume, far.Close)
			saw(3)
		})
	}
}

func TestPoolsOfDifferentDriversDoNotMix(t *testing.T) {
	r, onHost := newCUDALikeRig(t), openRig(t, "host", core.PoolOptions{})
	s, hostStream := r.stream(), onHost.stream()
	r.refused(errOf(onHost.alloc(kib, 0).Read(s)), core.ErrInvalidArgument, "buffer of host:0")
	r.refused(s.Wait(must(hostStream.Fence())(r)), core.ErrInvalidArgument, "fence of host:0")
	g := must(r.alloc(kib, s).Read(s))(r)
	r.refused(g.ReleaseAt(must(hostStream.Fence())(r)), core.ErrInvalidArgument, "fence of host:0")
	r.NotZero(r.touch(g, nil))
}
