package core_test

import (
	"cmp"
	"testing"
	"time"

	"github.com/gpupool/gpupool/core"
)

// pinner is a framework that may be told of lasting streams, since it closes before those made so far.
func (r *rig) pinner() tenant {
	f := r.framework()
	r.atEnd(f.Close)
	return f
}

func (f tenant) pin(bytes int) core.Ptr {
	f.t.Helper()
	return must(f.AllocPinned(bytes))(f.rig)
}

func (f tenant) use(ptr core.Ptr, s core.Stream, lasting bool) {
	f.t.Helper()
	f.NoError(f.RecordUse(ptr, f.Framework, uintptr(f.handle(s)), lasting))
}

// neverPins takes more pinned memory than is cached, and keeps it.
func (f tenant) neverPins(ptr core.Ptr, bytes int) {
	f.t.Helper()
	for range 4 {
		f.False(overlap(ptr, bytes, f.pin(bytes), bytes), "the block is handed out again")
	}
}

func onLastingAndOtherStreams(t *testing.T, test func(f tenant, s core.Stream, lasting bool)) {
	for name, lasting := range lastingOrNot {
		t.Run(name, func(t *testing.T) {
			r := newCUDALikeRig(t)
			s, _ := r.foreign(lasting)
			test(r.pinner(), s, lasting)
		})
	}
}

func TestPinnedBlockWaitsForWhatItsStreamsHadAtTheFree(t *testing.T) {
	onLastingAndOtherStreams(t, func(f tenant, s core.Stream, lasting bool) {
		for _, bytes := range []int{1, 8 * mib} {
			ptr := f.pin(bytes)
			f.use(ptr, s, lasting)
			f.use(ptr, f.stream(), false)
			resume := f.stall(s) // after the use was recorded
			f.drop(ptr)
			f.neverPins(ptr, bytes)
			resume()
		}
	})
}

func TestPinnedBlockWaitsForNoOtherStream(t *testing.T) {
	r := newCUDALikeRig(t)
	s, _ := r.foreign(true)
	f := r.pinner()
	r.stall(r.stream())
	unused := f.pin(32 * mib)
	f.drop(unused)
	used := f.pin(32 * mib)
	r.Equal(unused, used)

	f.use(used, s, true)
	r.NoError(f.Free(used))
	r.NoError(s.Synchronize())
	r.stall(s)
	r.Equal(used, f.pin(32*mib), "the stream's later work has nothing to do with the block")
}

// The stream is never idle, and is two steps behind the host.
func TestPinnedMemoryFollowsTheCopiesInFlight(t *testing.T) {
	onLastingAndOtherStreams(t, func(f tenant, s core.Stream, lasting bool) {
		if !lasting {
			f.needContextEvents()
		}
		var steps []func()
		held := func(after int) int {
			for range after {
				ptr := f.pin(mib)
				f.use(ptr, s, lasting)
				f.drop(ptr)
				before, resume := f.mark(s), f.stall(s)
				steps = append(steps, func() {
					f.NoError(f.device.SynchronizeEvent(before))
					resume()
				})
				if len(steps) > 2 {
					steps[0]()
					steps = steps[1:]
				}
			}
			return f.stats().PeakPinnedBytes
		}
		f.Equal(held(20), held(200))
	})
}

func TestPinnedBlocksComeBackWithoutContextEvents(t *testing.T) {
	r := newOldDriverRig(t)
	f, s := r.framework(), r.stream()
	step := func() {
		ptr := f.pin(8 * mib)
		f.use(ptr, s, false)
		f.drop(ptr)
	}
	resume := r.stall(s)
	for range 8 {
		step() // which does not wait for the stream
	}
	resume()
	for range 40 {
		step()
		r.settle()
		time.Sleep(time.Millisecond) // for the thread that waits
	}
	r.Less(r.stats().PeakPinnedBytes, 200*mib)
}

func TestSmallPinnedBlocksShareAnEvent(t *testing.T) {
	r := newCUDALikeRig(t)
	s, _ := r.foreign(true)
	f := r.pinner()
	records := during(&r.calls.records, func() {
		for range 1000 {
			ptr := f.pin(kib)
			f.use(ptr, s, true)
			f.drop(ptr)
		}
	})
	r.Positive(records)
	r.Less(records, 20)
}

func TestGraphKeepsThePinnedBlocksThatItUses(t *testing.T) {
	onLastingAndOtherStreams(t, func(f tenant, s core.Stream, lasting bool) {
		ptr := f.pin(8 * mib)
		g := f.capture(s, func() {
			f.poke(ptr, 1, s)
			f.use(ptr, s, lasting)
			f.drop(ptr)
			f.drop(f.pin(16 * mib)) // growing does not break the capture
		})
		f.NoError(f.TrimPinned())
		f.GreaterOrEqual(f.stats().PinnedBytes, 8*mib)
		g.launch(s)
		f.drain()
		g.destroy()
		f.eventually(func() bool { return f.TrimPinned() == nil && f.stats().PinnedBytes == 0 }, "the graph has kept the block")
	})
}

func TestPinnedBlocksAreAlignedAmongOthers(t *testing.T) {
	r := newRig(t)
	f := r.framework()
	var spans [][2]int
	for _, bytes := range []int{1, 513, 64 * kib, 64*kib + 1, 100 * kib, 512} {
		r.allocPinned(256)
		ptr := f.pin(bytes)
		r.Zero(ptr % 512)
		r.True(bytes < 64*kib || ptr%4096 == 0)
		for _, other := range spans {
			r.False(overlap(ptr, bytes, core.Ptr(other[0]), other[1]))
		}
		spans = append(spans, [2]int{int(ptr), bytes})
	}
	for _, span := range spans {
		r.NoError(f.Free(core.Ptr(span[0])))
	}
	r.Equal(len(spans)*256, r.stats().PinnedLiveBytes)
}

func TestTrimPinnedWaitsForCopiesAndLeavesDeviceMemory(t *testing.T) {
	onLastingAndOtherStreams(t, func(f tenant, s core.Stream, lasting bool) {
		f.drop(f.take(32*mib, s))
		ptr := f.pin(8 * mib)
		f.use(ptr, s, lasting)
		resume := f.stall(s)
		f.drop(ptr)
		f.blocksUntil(resume, f.TrimPinned)
		f.Zero(f.stats().PinnedBytes)
		f.GreaterOrEqual(f.stats().ReservedBytes, 32*mib)
	})
}

func TestPinnedBlockMisuse(t *testing.T) {
	r := openRig(t, "sim", core.PoolOptions{})
	f, other := r.framework(), r.framework()
	r.Zero(f.pin(0))
	r.refused(errOf(f.AllocPinned(-1)), core.ErrInvalidArgument, "negative")
	r.refused(errOf(f.AllocPinned(1024*mib)), core.ErrOutOfMemory, "pin")
	ptr := f.pin(kib)
	r.refused(other.Free(ptr), core.ErrInvalidArgument, "live block")
	r.refused(f.RecordUse(ptr+512, f.Framework, 0, false), core.ErrInvalidArgument, "live block")
	r.Equal(kib, r.stats().PinnedLiveBytes)

	r.NoError(f.Close())
	r.Zero(r.stats().PinnedLiveBytes)
	r.refused(errOf(f.AllocPinned(1)), core.ErrInvalidHandle, "closed")
	r.refused(f.TrimPinned(), core.ErrInvalidHandle, "closed")
}

func TestSteadyPinnedBlocksAllocateNothing(t *testing.T) {
	r := newRig(t)
	f, turn := r.framework(), 0
	r.allocatesNothing(func() error {
		turn++
		ptr, err := f.AllocPinned(512 << (turn % 10))
		if turn%2 == 0 {
			err = cmp.Or(err, f.RecordUse(ptr, f.Framework, 0, false))
		}
		return cmp.Or(err, f.FreeLater(ptr))
	})
}
