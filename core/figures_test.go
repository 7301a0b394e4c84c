package core_test

import (
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/gpupool/gpupool/core"
)

func (r *rig) available() int { return must(r.pool.Available())(r) }

func TestAvailableIsTheLargestRequestToWithinTwoPages(t *testing.T) {
	const limit = 64 * mib
	r := newLimitedRig(t, limit)
	streams, page := []core.Stream{r.stream(), r.stream()}, must(r.pool.Info())(r).PageBytes
	r.Equal(limit, r.available())
	random := rand.New(rand.NewPCG(1, 1))
	var ptrs []core.Ptr
	for range 100 {
		s, available := streams[random.IntN(2)], r.available()
		r.NoError(r.pool.FreeRaw(r.raw(available, s), s))
		r.refused(errOf(r.pool.AllocRaw(available+2*page, s)), core.ErrOutOfMemory)
		r.NoError(s.Synchronize())

		if bytes := 1 << (10 + random.IntN(14)); bytes < available && len(ptrs) < 12 {
			ptrs = append(ptrs, r.raw(bytes+random.IntN(min(bytes, available-bytes)), s))
		} else {
			i := random.IntN(len(ptrs))
			r.NoError(errors.Join(r.pool.FreeRaw(ptrs[i], s), streams[0].Synchronize(), streams[1].Synchronize()))
			ptrs[i], ptrs = ptrs[len(ptrs)-1], ptrs[:len(ptrs)-1]
		}
	}
}

func TestAvailableWithNoLimitIsWhatTheDeviceHasFree(t *testing.T) {
	r := openRig(t, "sim", core.PoolOptions{})
	total := must(r.pool.Info())(r).TotalBytes
	r.Equal(total, r.available())
	must(r.secondPool().AllocRaw(64*mib, 0))(r)
	r.raw(32*mib, 0)
	r.Equal(total-96*mib, r.available())
}

func TestStreamStatsFollowWhatTheStreamAllocated(t *testing.T) {
	const size = 16 * mib
	r := newRig(t)
	s, reader := r.stream(), r.stream()
	ptr, b := r.raw(size, s), r.alloc(size-5, s)
	r.Equal(core.StreamStats{LiveBytes: 2 * size, PeakLiveBytes: 2 * size}, must(s.Stats())(r))

	resume := r.stall(reader)
	r.touch(b.Read(reader))
	r.NoError(b.Close())
	r.Equal(core.StreamStats{LiveBytes: size, PeakLiveBytes: 2 * size, PendingBytes: size}, must(s.Stats())(r))
	r.Zero(must(reader.Stats())(r))
	resume()

	r.NoError(errors.Join(r.pool.Trim(), r.pool.ResetPeaks()))
	resume = r.stall(s)
	r.NoError(r.pool.FreeRaw(ptr, s))
	r.Equal(core.StreamStats{PeakLiveBytes: size, PendingBytes: size}, must(s.Stats())(r))
	resume()
	r.NoError(s.Synchronize())
	r.Equal(core.StreamStats{PeakLiveBytes: size, CachedBytes: size}, must(s.Stats())(r))
	r.NoError(s.Close())
	r.refused(errOf(s.Stats()), core.ErrInvalidHandle, "stream is closed")
}

func TestStreamStatsCountStaging(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	r.send(kib, 1, s)(1)
	stats := must(s.Stats())(r)
	r.GreaterOrEqual(stats.PinnedBytes, kib)
	r.Equal(stats.PinnedBytes, stats.LiveBytes, "each pinned byte has a twin")
	r.NoError(errors.Join(r.pool.Trim(), r.pool.ResetPeaks()))
	r.Zero(must(s.Stats())(r))
}

func TestWaitsAreCountedAsMadeOrSaved(t *testing.T) {
	r := newRig(t)
	writer, reader := r.stream(), r.stream()
	waitsOf := func(s core.Stream) [2]int {
		stats := must(s.Stats())(r)
		return [2]int{stats.WaitsMade, stats.WaitsSaved}
	}
	b := r.alloc(kib, writer)
	resume := r.stall(writer)
	r.fill(b, 1, writer)
	r.fill(b, 2, writer)
	for range 3 {
		r.touch(b.Read(reader))
	}
	r.Equal([2]int{0, 1}, waitsOf(writer))
	r.Equal([2]int{1, 2}, waitsOf(reader))
	r.EqualValues(1, r.calls.waits.Load())

	resume()
	r.NoError(writer.Synchronize())
	r.touch(b.Read(reader))
	r.Equal([2]int{1, 2}, waitsOf(reader), "finished work counts as neither")
	r.NoError(reader.Close())
	r.Equal([2]int{1, 3}, [2]int{r.stats().WaitsMade, r.stats().WaitsSaved})
}

func TestPeaksOfPendingCachedAndPinnedBytesLastUntilReset(t *testing.T) {
	const size = 16 * mib
	r := newRig(t)
	s := r.stream()
	peaks := func() [3]int {
		stats := r.stats()
		return [3]int{stats.PeakPendingBytes, stats.PeakCachedBytes, stats.PeakPinnedBytes}
	}
	b, first, second := r.allocPinned(4*mib), r.raw(size, s), r.raw(size, s)
	r.Equal(4*mib, r.stats().PinnedLiveBytes)
	resume := r.stall(s)
	r.NoError(r.pool.FreeRaw(first, s))
	r.Equal([3]int{size, 0, 4 * mib}, peaks())
	resume()
	r.NoError(errors.Join(r.pool.FreeRaw(second, s), s.Synchronize(), b.Close(), r.pool.Trim()))
	r.Equal([3]int{size, 2 * size, 4 * mib}, peaks())
	r.Zero(r.stats().PinnedLiveBytes)
	r.NoError(r.pool.ResetPeaks())
	r.Zero(r.stats())
}

func TestAvailableLeavesOutPendingMemoryAndChangesNothing(t *testing.T) {
	const limit = 64 * mib
	r := newLimitedRig(t, limit)
	s := r.stream()
	r.send(kib, 1, s)(1)
	resume := r.stall(s)
	r.NoError(r.pool.FreeRaw(r.raw(40*mib, s), s))
	before, stream := r.usage(), must(s.Stats())(r)
	r.InDelta(limit-40*mib, r.available(), 2*mib)
	r.Equal(before, r.usage())
	r.Equal(stream, must(s.Stats())(r))

	resume()
	r.eventually(func() bool { return r.available() >= limit-2*mib }, "the stream's work is over")
}

func TestIdlePoolHasNothingPending(t *testing.T) {
	r := newRig(t)
	r.needContextEvents()
	s, other := r.stream(), r.stream()
	for _, size := range []int{kib, 20 * mib} {
		for _, freeOn := range []core.Stream{s, other, 0} {
			r.NoError(r.pool.FreeRaw(r.raw(size, s), freeOn))
			r.eventually(func() bool { return r.stats().PendingBytes == 0 }, "the pool says that memory is pending")
			r.Zero(must(s.Stats())(r).PendingBytes)
		}
	}
}
