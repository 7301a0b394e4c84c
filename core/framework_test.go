package core_test

import (
	"cmp"
	"errors"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver/sim"
)

// A tenant is a framework on a rig's pool. Its streams are the rig's, named by their raw handles.
type tenant struct {
	*rig
	core.Framework
}

func (r *rig) framework() tenant { return tenant{r, must(r.pool.NewFramework("PyTorch"))(r)} }

func (f tenant) take(bytes int, s core.Stream) core.Ptr {
	f.t.Helper()
	return must(f.Alloc(bytes, uintptr(f.handle(s)), false))(f.rig)
}

func (f tenant) drop(ptr core.Ptr) { f.NoError(f.FreeLater(ptr)) }

func TestFrameworkStreamThatRunsAheadReusesItsOwnMemory(t *testing.T) {
	r := newCUDALikeRig(t)
	f, s := r.framework(), r.stream()
	r.stall(s)
	for i := range 200 {
		ptr := f.take([]int{700, 20 * mib}[i%2], s)
		r.poke(ptr, 1, s)
		f.drop(ptr)
	}
	r.LessOrEqual(r.stats().ReservedBytes, 32*mib)
}

func TestFrameworkBlockWaitsForWorkThatNobodyToldOf(t *testing.T) {
	r := newCUDALikeRig(t)
	f, owner, reader, other := r.framework(), r.stream(), r.stream(), r.stream()
	ptr := f.take(16*mib, owner)
	r.poke(ptr, 7, owner)
	r.drain()
	resume := r.stall(reader)
	saw := r.peek(ptr, reader)
	f.drop(ptr)

	r.neverHandsOut(ptr, 16*mib, owner) // the pool's own blocks are another library's
	for range 5 {
		fresh := f.take(16*mib, other)
		r.False(overlap(ptr, 16*mib, fresh, 16*mib))
		r.poke(fresh, 0xee, other)
	}
	resume()
	saw(7)
}

func TestFrameworkStreamsShareMemoryOnAnIdleDevice(t *testing.T) {
	r := newCUDALikeRig(t)
	r.needContextEvents()
	f := r.framework()
	for range 20 {
		s := r.stream()
		ptr := f.take(32*mib, s)
		r.poke(ptr, 1, s)
		r.NoError(s.Synchronize())
		f.drop(ptr)
	}
	r.Equal(32*mib, r.stats().ReservedBytes)
}

func TestFrameworkStreamLeavesOthersTheCleanMemoryThatItCanDoWithout(t *testing.T) {
	r := newCUDALikeRig(t)
	r.needVirtualMemory()
	f, compute, gather := r.framework(), r.stream(), r.stream()
	resume := r.stall(compute)
	f.drop(f.take(96*mib, gather))
	low, _, high := f.take(32*mib, compute), f.take(16*mib, compute), f.take(32*mib, compute)
	resume()
	r.drain()
	f.take(1, gather) // which finds the first block clean
	reserved := r.stats().ReservedBytes

	r.stall(compute)
	f.drop(low)
	f.drop(high)
	f.take(48*mib, compute) // fits neither hole
	f.take(80*mib, gather)
	r.Equal(reserved, r.stats().ReservedBytes)
}

func TestRecordedUseEndsWhereTheBlockWasFreed(t *testing.T) {
	r := newCUDALikeRig(t)
	f, owner := r.framework(), r.stream()
	reader, _ := r.foreign(true)
	r.atEnd(f.Close) // before its lasting stream is destroyed
	ptr := f.take(16*mib, owner)
	r.NoError(f.RecordUse(ptr, f.Framework, uintptr(r.handle(reader)), true))
	f.drop(ptr)
	f.take(0, owner)
	r.NoError(r.device.SynchronizeStream(r.handle(reader)))

	r.stall(reader)
	r.Equal(ptr, f.take(16*mib, owner), "the reader's later work has nothing to do with the block")
}

func TestCaptureTakesWhatItsWarmUpFreed(t *testing.T) {
	r := openRig(t, cudaLike(), core.PoolOptions{Limit: 64 * mib})
	r.needContextEvents()
	f, s := r.framework(), r.stream()
	work := func() {
		for range 3 {
			ptr := f.take(48*mib, s)
			r.poke(ptr, 1, s)
			f.drop(ptr)
		}
	}
	work()
	r.NoError(f.BeginCapture())
	g := r.capture(s, work)
	r.NoError(f.EndCapture())
	g.launch(s)
	g.destroy()
	r.trimsToNothing()
}

// PyTorch allocates a graph's memory elsewhere, and only names the stream.
func TestWarmUpResultThatIsDroppedInACaptureStaysUntilTheMemoryIsWanted(t *testing.T) {
	for name, want := range map[string]func(f tenant, own, other core.Stream){
		"by a trim":                      func(f tenant, _, _ core.Stream) { f.trimsToNothing() },
		"by a request that does not fit": func(f tenant, _, other core.Stream) { f.take(32*mib, other) },
		"by its stream": func(f tenant, own, _ core.Stream) {
			f.needVirtualMemory()
			f.take(20*mib, own)
			f.Equal(56*mib, f.stats().ReservedBytes)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := openRig(t, cudaLike(), core.PoolOptions{Limit: 64 * mib})
			f, s, other := r.framework(), r.stream(), r.stream()
			ptr := f.take(40*mib, s)
			r.capture(s, func() {
				f.take(0, s)
				r.poke(ptr, 1, s)
				f.drop(ptr)
			})
			r.drain()
			fresh := f.take(16*mib, other)
			r.Equal(56*mib, r.stats().ReservedBytes)
			f.drop(fresh)
			want(f, s, other)
		})
	}
}

func TestParkedBlocksLeaveOneAtATimeOrWithTheirGraph(t *testing.T) {
	r := newCUDALikeRig(t)
	r.needContextEvents()
	f, s, other := r.framework(), r.stream(), r.stream()
	first, second := f.take(32*mib, s), f.take(32*mib, s)
	g := r.capture(s, func() {
		f.take(0, s)
		f.drop(first)
		f.drop(second)
	})
	f.take(32*mib, s)
	r.drain()
	f.take(32*mib, other)
	r.Equal(96*mib, r.stats().ReservedBytes, "the graph has lost both blocks")

	g.destroy()
	r.eventually(func() bool {
		r.stats()
		r.drain()
		return r.available() >= must(r.pool.Info())(r).FreeBytes+30*mib
	}, "the other block is still parked")
}

func TestGraphThatAllocatesKeepsWhatWasDroppedInItBefore(t *testing.T) {
	r := newCUDALikeRig(t)
	f, s := r.framework(), r.stream()
	ptr := f.take(32*mib, s)
	r.capture(s, func() {
		f.take(0, s)
		f.drop(ptr)
		f.take(1, s)
	})
	r.NoError(r.pool.Trim())
	r.False(overlap(ptr, 32*mib, f.take(32*mib, s), 32*mib))
}

func TestFrameworksLimitNeedNotBeWholePages(t *testing.T) {
	r := newRig(t)
	f := r.framework()
	r.NoError(f.SetLimit(30 * mib))
	for _, bytes := range []int{20 * mib, 1, 4 * mib} {
		must(f.Alloc(bytes, 0, false))(r)
	}
	r.refused(errOf(f.Alloc(8*mib, 0, false)), core.ErrOutOfMemory)
	r.LessOrEqual(r.stats().PeakReservedBytes, 30*mib)
}

func TestFrameworksLimitOnlyBarsGrowth(t *testing.T) {
	r := newRig(t)
	f, other := r.framework(), r.framework()
	ptr := must(f.Alloc(64*mib, 0, false))(r)
	r.stall(r.stream())
	r.NoError(errors.Join(f.SetLimit(32*mib), other.SetLimit(0)))
	r.Equal(32*mib, must(r.pool.Info())(r).Limit)
	r.refused(errOf(other.Alloc(1, 0, false)), core.ErrOutOfMemory, "limit 32 MiB")
	f.drop(ptr)
	f.drop(must(f.Alloc(48*mib, 0, false))(r))

	r.resumeAll()
	r.trimsToNothing()
	r.refused(errOf(f.Alloc(48*mib, 0, false)), core.ErrOutOfMemory)
	r.NoError(f.Close())
	must(other.Alloc(48*mib, 0, false))(r)
}

func TestFreeOnAStreamWhoseCaptureIsInvalidated(t *testing.T) {
	r := newCUDALikeRig(t)
	s, _ := r.foreign(false)
	ptr, raw := r.raw(mib, s), r.handle(s)
	r.NoError(r.user.BeginCapture(raw))
	if user, simulated := r.user.(sim.User); simulated {
		r.NoError(user.Invalidate(raw))
	} else {
		r.Error(errOf(r.device.StreamID(raw)))
	}
	freeErr := r.pool.FreeRaw(ptr, s)
	r.Error(errOf(r.user.EndCapture(raw)))
	r.NoError(freeErr)
	r.trimsToNothing()
}

func TestStreamlessBlocksWaitRatherThanPileUp(t *testing.T) {
	r := newCUDALikeRig(t)
	f, s := r.framework(), r.stream()
	resume := r.stall(s)
	r.blocksUntil(resume, func() (err error) {
		for i := 0; i < 40 && err == nil; i++ {
			ptr, allocErr := f.AllocStreamless(4 * mib)
			err = cmp.Or(allocErr, f.Free(ptr))
		}
		return err
	})
	r.LessOrEqual(r.stats().PeakReservedBytes, 64*mib)
}

func TestStreamlessBlockDoesNotWaitForWorkThatCameAfterTheFrees(t *testing.T) {
	r := newCUDALikeRig(t)
	f, s := r.framework(), r.stream()
	var ptrs []core.Ptr
	for range 30 {
		ptrs = append(ptrs, must(f.AllocStreamless(1))(r))
	}
	for _, ptr := range ptrs {
		f.drop(ptr)
	}
	r.stall(s) // whose watchdog fails the test
	must(f.AllocStreamless(64 * mib))(r)
}

func TestCaptureWaitsForItsWarmUpThoughOthersFreeMeanwhile(t *testing.T) {
	r := openRig(t, "sim", core.PoolOptions{Limit: 64 * mib})
	r.needContextEvents()
	f, s, other := r.framework(), r.stream(), r.stream()
	small, _ := f.take(2*mib, other), f.take(2*mib, other)
	resume := r.stall(other)
	f.drop(f.take(48*mib, s))
	r.NoError(f.BeginCapture())
	r.capture(s, func() {
		f.drop(small)
		raw, asked := uintptr(r.handle(s)), r.machine.Calls("Passed")
		returned, finish := r.start(func() error { return errOf(f.Alloc(48*mib, raw, false)) })
		r.eventually(func() bool { return returned() || r.machine.Calls("Passed") > asked+300 }, "the request does nothing")
		resume()
		r.NoError(finish())
	})
	r.NoError(f.EndCapture())
}

// The first capture is where the framework meets the stream, so it cannot tell the stream's id.
func TestOneGraphsBlockThatIsFreedInAnotherStaysWithThatOne(t *testing.T) {
	r := newCUDALikeRig(t)
	f, other := r.framework(), r.stream()
	s, _ := r.foreign(false)
	var ptr core.Ptr
	first := r.capture(s, func() {
		ptr = f.take(16*mib, s)
		r.poke(ptr, 1, s)
	})
	f.take(0, s)
	r.capture(s, func() {
		f.take(1, s)
		r.poke(ptr, 2, s)
		f.drop(ptr)
	})
	first.destroy()
	r.settle()
	r.NoError(r.pool.Trim())
	r.False(overlap(ptr, 16*mib, f.take(16*mib, other), 16*mib))
}

func TestFrameworkBlocksFillTheirHolesAmongOtherAlignments(t *testing.T) {
	r := newRig(t)
	f, s := r.framework(), r.stream()
	for _, bytes := range []int{1, 513, mib, 3*mib + 1} {
		r.raw(2*mib+256, s)
		hole := must(f.Alloc(bytes, 0, false))(r)
		r.Zero(hole % 512)
		must(f.Alloc(bytes, 0, false))(r)
		f.drop(hole)
		r.Equal(hole, must(f.Alloc(bytes, 0, false))(r))
	}
}

func TestFrameworkMisuse(t *testing.T) {
	r := newRig(t)
	f, other := r.framework(), r.framework()
	ptr := must(f.Alloc(1, 0, false))(r)
	r.refused(errOf(r.pool.NewFramework("")), core.ErrInvalidArgument, "name")
	r.refused(errOf(f.Alloc(-1, 0, false)), core.ErrInvalidArgument, "negative")
	r.refused(other.Free(ptr), core.ErrInvalidArgument, "live block of PyTorch")
	r.refused(r.pool.FreeRaw(ptr, 0), core.ErrInvalidArgument)
	r.refused(f.RecordUse(ptr+512, f.Framework, 0, false), core.ErrInvalidArgument, "live block")
	r.refused(f.EndCapture(), core.ErrInvalidArgument, "no capture")
	r.Contains(must(r.pool.Report())(r), "512 B in 1 PyTorch block")

	r.NoError(f.BeginCapture())
	r.NoError(f.Close())
	r.refused(f.Free(ptr), core.ErrInvalidHandle, "closed")
	r.trimsToNothing()
}

func TestFrameworkForgetsStreamsThatHaveComeAndGone(t *testing.T) {
	r := openRig(t, "sim", core.PoolOptions{})
	f := r.framework()
	// None is destroyed, so that each has a handle of its own.
	heapAfter := func(streams int) int {
		for range streams {
			f.drop(must(f.Alloc(1, uintptr(must(r.user.CreateStream())(r)), false))(r))
		}
		r.trimsToNothing()
		return goHeapBytes()
	}
	before := heapAfter(1024)
	r.Less(heapAfter(2048)-before, 2*mib)
}

func TestSteadyFrameworkBlocksAllocateNothing(t *testing.T) {
	r := newRig(t)
	f, user := r.framework(), r.framework()
	turn := 0
	r.allocatesNothing(func() error {
		turn++
		ptr, err := f.Alloc(512<<(turn%14), 0, false)
		if turn%5 == 0 {
			err = cmp.Or(err, f.RecordUse(ptr, user.Framework, 0, false))
		}
		return cmp.Or(err, f.FreeLater(ptr))
	})
}

func TestFrameworkOnManyThreadsRacesWithClose(t *testing.T) {
	r := newLimitedRig(t, 64*mib)
	f, user := r.framework(), r.framework()
	free := [...]func(core.Ptr) error{f.FreeLater, f.Free}
	var working, started sync.WaitGroup
	for thread := range 8 {
		started.Add(1)
		working.Go(func() {
			warm := sync.OnceFunc(started.Done)
			defer warm()
			for turn := thread; ; turn++ {
				ptr, err := f.Alloc(512<<(turn%14), 0, false)
				if err == nil && turn%7 == 0 {
					err = f.RecordUse(ptr, user.Framework, 0, false)
				}
				if err = cmp.Or(err, free[turn%3%2](ptr)); err != nil {
					assert.ErrorIs(t, err, core.ErrInvalidHandle)
					return
				}
				if turn > 2000 {
					warm()
				}
			}
		})
	}
	started.Wait()
	r.NoError(f.Close())
	working.Wait()
	r.trimsToNothing()
}

func TestClosingTheDefaultPoolFreesItsLiveMemory(t *testing.T) {
	r := newRig(t)
	name := testDriver + ":0"
	if testDriver == "sim" {
		t.Skip("the simulator has no default pool")
	}
	old := must(core.DefaultPool(testDriver))(r)
	f := must(old.NewFramework("Numba"))(r)
	ptr := must(f.AllocStreamless(256 * mib))(r)
	if r.user != nil { // a reset would destroy the graph without a word to the pool
		s, _ := r.foreign(false)
		r.capture(s, func() { r.poke(must(f.Alloc(mib, uintptr(r.handle(s)), false))(r), 1, s) })
	}
	free := must(r.device.FreeBytes())(r)

	r.NoError(core.CloseDefaultPool(name))
	r.GreaterOrEqual(must(r.device.FreeBytes())(r), free+250*mib)
	r.refused(f.Free(ptr), core.ErrInvalidHandle)
	r.NoError(core.CloseDefaultPool(name))
	r.NotEqual(old, must(core.DefaultPool(testDriver))(r))
	r.refused(core.CloseDefaultPool("auto"), core.ErrInvalidArgument, "cuda:N")
}

func TestClosingTheDefaultPoolWaitsForItsGraphsLaunches(t *testing.T) {
	const name = "cuda:63"
	r := openRig(t, "sim", core.PoolOptions{})
	core.MakeDefault(name, r.pool)
	s, far := r.stream(), must(r.secondPool().NewStream())(r)
	open := must(r.allocPinned(kib).WriteBlocking())(r) // so that closing cannot be done in one go
	g := r.capture(s, func() {
		ptr := r.raw(32*mib, s)
		r.poke(ptr, 1, s)
		r.NoError(r.pool.FreeRaw(ptr, s))
	})
	resume := r.stall(far)
	g.launch(far)
	r.blocksUntil(resume, func() error { return core.CloseDefaultPool(name) })
	r.NoError(open.Release())
}
