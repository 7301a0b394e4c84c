package core_test

import (
	"errors"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver/sim"
)

// room is what a pool that is short of memory can have, give or take a few pages.
const room = 64 * mib

var rungs = map[string]func(*rig){
	"takes what other streams cache":        takesWhatOtherStreamsCache,
	"follows another stream's free":         followsAnotherStreamsFree,
	"waits for a pending free":              waitsForAPendingFree,
	"is not kept waiting by a stuck stream": isNotKeptWaitingByAStuckStream,
	"takes what is freed while it waits":    takesWhatIsFreedWhileItWaits,
	"calls handlers until it fits":          callsHandlersUntilItFits,
	"collects garbage":                      collectsGarbage,
	"does without its growth step":          doesWithoutItsGrowthStep,
	"fails and says what holds the memory":  failsAndSaysWhatHoldsTheMemory,
}

func TestLadderAtTheLimit(t *testing.T) {
	for name, test := range rungs {
		t.Run(name, func(t *testing.T) { test(newLimitedRig(t, room)) })
	}
}

func TestLadderOnAFullDevice(t *testing.T) {
	// Filling a GPU takes a while, so one pool does most of that for all the tests.
	if testDriver == "cuda" {
		r := newRig(t)
		r.crowd(r.pool, 16*room)
	}
	for name, test := range rungs {
		t.Run(name, func(t *testing.T) {
			r := newCUDALikeRig(t)
			r.crowd(r.secondPool(), room+4*mib) // a GPU's streams and page tables take some
			test(r)
		})
	}
}

// crowd has a pool take all of the device but about so many bytes. It returns the largest block.
func (r *rig) crowd(p core.Pool, left int) core.Ptr {
	r.t.Helper()
	// A GPU's page tables take memory too, so the last pages go one by one.
	info := must(p.Info())(r)
	block := must(p.AllocRaw((info.FreeBytes-left)*99/100/info.PageBytes*info.PageBytes, 0))(r)
	for must(p.Info())(r).FreeBytes >= left+info.PageBytes {
		must(p.AllocRaw(info.PageBytes, 0))(r)
	}
	return block
}

// rapidsai/rmm#501
func TestTrimGivesAnotherLibraryTheMemory(t *testing.T) {
	r := newCUDALikeRig(t)
	other := r.secondPool()
	r.NoError(r.pool.FreeRaw(r.crowd(r.pool, room), 0))
	r.refused(errOf(other.AllocRaw(2*room, 0)), core.ErrOutOfMemory, "limit none")
	r.Zero(must(other.Stats())(r).ReservedBytes)
	r.NoError(r.pool.Trim())
	must(other.AllocRaw(2*room, 0))(r)
}

func TestRequestWaitsForThePagesOfADiscardedPool(t *testing.T) {
	r := newCUDALikeRig(t)
	old := r.secondPool()
	s := must(old.NewStream())(r)
	r.crowd(old, room)
	resume := r.stall(s)
	core.Discard(core.Handle(old))
	r.blocksUntil(resume, func() error { return errOf(r.pool.AllocRaw(2*room, 0)) })
}

func TestPinnedRequestIsNotKeptWaitingByALaterFreeOnTheSameStream(t *testing.T) {
	const overHalf = 300 * mib
	r := openRig(t, "sim", core.PoolOptions{})
	s, small, large := r.stream(), r.allocPinned(kib), r.allocPinned(overHalf)
	resume := r.stall(s)
	r.touch(large.Read(s))
	r.stall(s)
	r.touch(small.Read(s))
	r.NoError(errors.Join(large.Close(), small.Close()))
	r.blocksUntil(resume, func() error { return errOf(r.pool.Alloc(overHalf, 1, 0, pinned)) })
}

// most is over half of the room, so that two such blocks never fit.
const most = 40 * mib

func takesWhatOtherStreamsCache(r *rig) {
	for range 4 {
		s, ptrs := r.stream(), make([]core.Ptr, 10)
		r.NoError(r.pool.AllocRawBatch(slices.Repeat([]int{mib}, len(ptrs)), s, ptrs))
		r.NoError(r.pool.FreeRawBatch(ptrs[1:], s))
		r.send(mib, 1, s)(1)
	}
	r.marked(most, 1, r.stream())
}

func followsAnotherStreamsFree(r *rig) {
	slow, s := r.stream(), r.stream()
	old := r.marked(most, 1, slow)
	resume := r.stall(slow)
	saw := r.peek(old, slow)
	r.NoError(r.pool.FreeRaw(old, slow))

	b := r.alloc(most, s)
	r.isHeld(s)
	third := r.stream()
	r.fill(b, 2, third)
	r.isHeld(third)
	resume()
	saw(1)
	r.NoError(b.Synchronize())
}

func waitsForAPendingFree(r *rig) {
	owner, slow := r.stream(), r.stream()
	must(r.pool.OnPressure(func(int) { r.t.Error("a handler was called while a free was pending") }))(r)
	old := r.filled(most, 1, owner)
	resume := r.stall(slow)
	saw := r.read(old, slow)
	r.NoError(old.Close())
	r.blocksUntil(resume, func() error {
		b, err := r.pool.Alloc(most, 1, owner, core.BufferOptions{})
		return errors.Join(err, b.Fill([]byte{2}, owner), b.Synchronize())
	})
	saw(1)
}

func isNotKeptWaitingByAStuckStream(r *rig) {
	owner, stuck, quick := r.stream(), r.stream(), r.stream()
	small, large := r.filled(kib, 1, owner), r.alloc(most, owner)
	resume := r.stall(stuck)
	saw := r.read(small, stuck)
	r.fill(large, 2, quick)
	r.NoError(errors.Join(small.Close(), large.Close()))
	r.filled(most, 3, owner)
	resume()
	saw(1)
}

func takesWhatIsFreedWhileItWaits(r *rig) {
	const size = 24 * mib // two fit, and three do not
	owner, stuck, other := r.stream(), r.stream(), r.stream()
	waiting := r.filled(size, 1, owner)
	resume := r.stall(stuck)
	saw := r.read(waiting, stuck)
	r.NoError(waiting.Close())

	for _, free := range []func(core.Buffer){
		func(b core.Buffer) { r.NoError(b.Close()) },
		func(b core.Buffer) { core.Discard(core.Handle(b)) },
		func(b core.Buffer) { r.NoError(errors.Join(b.Fill([]byte{2}, other), b.Close())) },
	} {
		b := r.alloc(size, other)
		r.blocksUntil(func() { free(b) }, func() error {
			ptr, err := r.pool.AllocRaw(size, 0)
			return errors.Join(err, r.pool.FreeRaw(ptr, owner))
		})
	}
	resume()
	saw(1)
}

func callsHandlersUntilItFits(r *rig) {
	s := r.stream()
	cached := r.filled(most, 1, s)
	var called []string
	subscribe := func(name string, do func()) core.Subscription {
		return must(r.pool.OnPressure(func(bytes int) {
			r.Equal(most+1, bytes)
			called = append(called, name)
			do()
		}))(r)
	}
	r.NoError(subscribe("removed", func() {}).Close())
	subscribe("greedy", func() { r.refused(errOf(r.pool.AllocRaw(most, s)), core.ErrOutOfMemory) })
	subscribe("helpful", func() { r.NoError(cached.Close()) })
	subscribe("spared", func() {})

	r.raw(kib, s)
	r.Empty(called)
	r.raw(most+1, s)
	r.Equal([]string{"greedy", "helpful"}, called)
}

func collectsGarbage(r *rig) {
	type tensor struct{ buffer *core.Buffer }
	s := r.stream()
	newTensor := func(bytes int) *tensor {
		b := r.alloc(bytes, s)
		owner := &tensor{&b}
		core.CloseWith(owner, b)
		return owner
	}
	kept := newTensor(kib)
	for range 3 {
		newTensor(most)
	}
	r.Equal(kib, must(kept.buffer.Info())(r).Bytes)
	runtime.KeepAlive(kept)
}

// rapidsai/rmm#496
func doesWithoutItsGrowthStep(r *rig) {
	r.needVirtualMemory()
	s, page := r.stream(), must(r.pool.Info())(r).PageBytes
	fill := func(size int) {
		for {
			if _, err := r.pool.AllocRaw(size, s); err != nil {
				r.refused(err, core.ErrOutOfMemory)
				return
			}
		}
	}
	fill(3 * mib / 2)
	fill(100 * kib)
	stats := r.stats()
	r.Greater(stats.LiveBytes, room-2*page)
	r.Less(stats.ReservedBytes-stats.LiveBytes, stats.ReservedBytes/50)
}

func failsAndSaysWhatHoldsTheMemory(r *rig) {
	s := r.stream()
	weights := must(r.pool.Alloc(30*mib, 1, s, core.BufferOptions{Label: "weights"}))(r)
	r.fill(weights, 1, s)
	r.raw(10*mib, s)
	limit := "limit 64 MiB"
	if must(r.pool.Info())(r).Limit == 0 {
		limit = "limit none"
	}
	for _, err := range []error{
		errOf(r.pool.AllocRaw(most, s)), errOf(r.pool.Alloc(most, 1, 0, core.BufferOptions{})),
		errOf(r.pool.Arena(most, core.ArenaOptions{})),
	} {
		r.refused(err, core.ErrOutOfMemory, "asked for 40 MiB", "live 40 MiB", "pending ", "reserved ", limit, " free",
			`30 MiB in 1 buffer "weights"`, "10 MiB in 1 raw block")
	}
	r.Equal(40*mib, r.stats().LiveBytes)
	r.holds(weights, 1)
	r.raw(mib, s)
}

func TestNoRequestFailsWhileThreadsTogetherStayUnderTheLimit(t *testing.T) {
	const limit, smallThreads, largeRequests = 128 * mib, 8, 500
	r := newLimitedRig(t, limit)
	var (
		threads errgroup.Group
		done    atomic.Bool
	)
	churn := func(size func() int, goOn func(i int) bool) {
		own, other := r.stream(), r.stream()
		threads.Go(func() (err error) {
			defer done.Store(true)
			for i := 0; goOn(i) && err == nil; i++ {
				var b core.Buffer
				if b, err = r.pool.Alloc(size(), 1, own, core.BufferOptions{}); err == nil {
					err = errors.Join(b.FillRange([]byte{1}, []core.Stream{own, other}[i%2], 0, 1), b.Close())
				}
			}
			return err
		})
	}
	for seed := range uint64(smallThreads) {
		dice := rand.New(rand.NewPCG(seed, 0))
		churn(func() int { return 1 + dice.IntN(limit/4/smallThreads) }, func(int) bool { return !done.Load() })
	}
	churn(func() int { return limit / 2 }, func(i int) bool { return i < largeRequests })
	r.NoError(threads.Wait())
}

func TestHopelessRequestFailsThoughAnArenaKeepsFreeing(t *testing.T) {
	r := openRig(t, "host", core.PoolOptions{Limit: room})
	s, busy := r.stream(), r.stream()
	arena := must(r.pool.Arena(64*kib, core.ArenaOptions{}))(r)
	must(arena.Alloc(kib, 1, core.AccessReadWrite))(r)
	scattered := make([]core.Ptr, 20)
	r.NoError(r.pool.AllocRawBatch(slices.Repeat([]int{3 * mib / 2}, len(scattered)), s, scattered))
	for pair := range slices.Chunk(scattered, 2) {
		r.NoError(r.pool.FreeRaw(pair[0], s))
	}

	var done atomic.Bool
	defer done.Store(true)
	inFlight := make(chan struct{}, 2)
	_, finish := r.start(func() (err error) {
		for !done.Load() && err == nil {
			inFlight <- struct{}{}
			err = errors.Join(arena.Resize(128*kib, busy), arena.Resize(64*kib, busy), busy.Enqueue(func() {
				time.Sleep(5 * time.Millisecond) // a kernel's time, so that some free is always pending
				<-inFlight
			}))
		}
		return err
	})
	r.eventually(func() bool { return len(inFlight) == cap(inFlight) }, "the arena is not busy")
	_, request := r.start(func() error { return errOf(r.pool.AllocRaw(46*mib, s)) })
	r.refused(request(), core.ErrOutOfMemory)
	done.Store(true)
	r.NoError(finish())
}

func TestFailureNamesTheCaptureThatKeepsFreedMemory(t *testing.T) {
	r := openRig(t, cudaLike(), core.PoolOptions{Limit: room})
	s := r.stream()
	r.NoError(r.pool.FreeRaw(r.raw(most, s), s))
	r.capture(s, func() {
		r.refused(errOf(r.pool.AllocRaw(most, s)), core.ErrOutOfMemory, "graph capture", "synchronize")
	}).destroy()

	r.NoError(s.Synchronize())
	r.capture(s, func() { r.raw(most, s) })
}

func TestFailureTellsHowMuchOfALimitPagesCanFill(t *testing.T) {
	r := newRig(t)
	r.NoError(r.pool.SetLimit(15 * mib))
	r.raw(14*mib, 0)
	r.refused(errOf(r.pool.AllocRaw(1, 0)), core.ErrOutOfMemory, "limit 15 MiB (14 MiB in pages of 2.0 MiB)")
}

// pytorch/pytorch#35901
func TestLargeBlockFitsBetweenScatteredSurvivors(t *testing.T) {
	const limit = 256 * mib
	r := newLimitedRig(t, limit)
	r.needVirtualMemory()
	s, sizes := r.stream(), []int{kib, 3 * mib, 40 * kib, 9 * mib, 700 * kib}
	var survivors, rest []core.Ptr
	for i, live := 0, 0; live < limit*9/10; i++ {
		size := sizes[i%len(sizes)]
		if live += size; i%(3*len(sizes)) == 0 {
			survivors = append(survivors, r.marked(size, byte(len(survivors)+1), s))
		} else {
			rest = append(rest, r.raw(size, s))
		}
	}
	r.NoError(r.pool.FreeRawBatch(rest, s))
	r.filled(limit*8/10, 0xff, s)
	for i, ptr := range survivors {
		r.peek(ptr, s)(byte(i + 1))
	}
}

// pytorch/pytorch#147168
func TestHostRunsAheadUnderALimitThatHoldsFourBuffers(t *testing.T) {
	const size = 2 * mib
	r := newLimitedRig(t, 4*size)
	producer, consumer := r.stream(), r.stream()
	results := r.allocPinned(100 * sampleBytes)
	release := r.stall(consumer)
	resume := func() {
		r.eventually(func() bool { return r.stats().ReservedBytes == 4*size }, "the host has not run ahead")
		release()
	}
	r.blocksUntil(resume, func() error {
		for i := range 100 {
			b, err := r.pool.Alloc(size, 1, producer, core.BufferOptions{})
			err = errors.Join(err, b.Fill([]byte{byte(i)}, producer),
				results.CopyRange(b, consumer, i*sampleBytes, size-sampleBytes, sampleBytes), b.Close())
			if err != nil {
				return err
			}
		}
		return nil
	})
	for i, got := range slices.Collect(slices.Chunk(r.download(results), sampleBytes)) {
		r.sameBytes(slices.Repeat([]byte{byte(i)}, sampleBytes), got)
	}
	r.Equal(4*size, r.stats().PeakReservedBytes)
}

// rapidsai/rmm#496
func TestRequestThatFitsTheDeviceSucceedsThoughAPageDoesNot(t *testing.T) {
	r := newCUDALikeRig(t)
	r.needVirtualMemory()
	const page = 16 * mib
	s := r.stream()
	r.marked(kib, 1, s) // loads the driver's own kernels while there is room
	if testDriver == "cuda" {
		r.crowd(r.secondPool(), 16*room)
	}
	r.crowd(r.secondPool(), page+page/2)
	before := r.stats().ReservedBytes

	size := page + page/4
	last := r.marked(size, 2, s)
	r.peek(last, s)(2)
	r.Less(r.stats().ReservedBytes-before, 2*page)
	r.NoError(errors.Join(r.pool.FreeRaw(last, s), r.pool.Trim()))
	r.Equal(before, r.stats().ReservedBytes)
}

func TestLimitSetLaterIsAsGoodAsOneSetAtOpening(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	r.NoError(r.pool.FreeRaw(r.raw(200*mib, s), s))
	r.NoError(r.pool.SetLimit(8 * mib))
	r.NoError(r.pool.FreeRaw(r.raw(8*mib, s), s))
	for range 8 {
		r.raw(mib, s)
	}
}

func TestDriversFigureForFreeMemoryVetoesNothing(t *testing.T) {
	for _, whole := range []bool{false, true} {
		r := openSimRig(t, sim.Config{UnreportedBytes: 1 << 40, NoVirtualMemory: whole}, core.PoolOptions{})
		s, other := r.stream(), r.stream()
		total := must(r.pool.Info())(r).TotalBytes
		resume := r.stall(s)
		r.NoError(r.pool.FreeRaw(r.raw(total/2, s), s))
		r.blocksUntil(resume, func() error {
			ptr, err := r.pool.AllocRaw(total, 0)
			return errors.Join(err, r.pool.FreeRaw(ptr, other))
		})
	}
}

func TestRefusedAddressesAreNamed(t *testing.T) {
	r := openSimRig(t, sim.Config{AddressBytes: 64 * mib}, core.PoolOptions{})
	r.needVirtualMemory()
	s := r.stream()
	r.NoError(r.pool.FreeRaw(r.raw(20*mib, s), s))
	r.raw(60*mib, s)
	r.refused(errOf(r.pool.AllocRaw(20*mib, s)), core.ErrOutOfMemory, "ulimit -v")
}

func TestBatchThatCanNeverFitCallsNoHandler(t *testing.T) {
	r := newLimitedRig(t, 16*mib)
	must(r.pool.OnPressure(func(int) { r.Fail("a handler was called") }))(r)
	r.refused(r.pool.AllocRawBatch([]int{10 * mib, 10 * mib}, 0, make([]core.Ptr, 2)), core.ErrOutOfMemory, "20 MiB in 2 blocks")
	r.refused(errOf(r.pool.Alloc(1<<45, 1, 0, pinned)), core.ErrOutOfMemory, "out of pinned memory")
}
