package core_test

import (
	"errors"
	"testing"

	"github.com/gpupool/gpupool/core"
)

func TestIdlePoolHoldsLittle(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	r.Zero(r.usage())
	r.Zero(r.calls.allocations.Load())

	b := r.filled(kib, 1, s)
	r.holds(b, 1)
	r.LessOrEqual(r.stats().ReservedBytes, 32*mib)
	r.NoError(errors.Join(b.Close(), r.pool.Trim(), r.pool.ResetPeaks()))
	r.Zero(r.usage())
	r.Zero(r.stats().PeakPinnedBytes)
}

func TestThousandStreamsWithASmallBufferEachHoldLittle(t *testing.T) {
	r := newRig(t)
	for range 1000 {
		r.alloc(kib, r.stream())
	}
	r.LessOrEqual(r.stats().ReservedBytes, 40*mib)
}

func TestStatsFollowTheMemory(t *testing.T) {
	const size = 16 * mib
	r := newRig(t)
	s, reader := r.stream(), r.stream()
	ptr, b := r.raw(size, s), r.alloc(size-5, s)
	r.Equal(usage{live: 2*size - 5, cached: 5, reserved: 2 * size}, r.usage())

	resume := r.stall(reader)
	r.touch(b.Read(reader))
	r.NoError(b.Close())
	r.Equal(usage{live: size, pending: size, reserved: 2 * size}, r.usage())
	resume()
	r.NoError(reader.Synchronize())
	r.Equal(usage{live: size, cached: size, reserved: 2 * size}, r.usage())

	r.NoError(r.pool.Trim())
	r.stall(s)
	r.NoError(r.pool.FreeRaw(ptr, s))
	r.Equal(usage{pending: size, reserved: size}, r.usage())
	peaks := func() []int { return []int{r.stats().PeakLiveBytes, r.stats().PeakReservedBytes} }
	r.Equal([]int{2*size - 5, 2 * size}, peaks())
	r.NoError(r.pool.ResetPeaks())
	r.Equal([]int{0, size}, peaks())
}

func TestPeakOfLiveBytesIsExactAcrossStreams(t *testing.T) {
	r := newRig(t)
	first, second := r.stream(), r.stream()
	r.NoError(r.pool.FreeRaw(r.raw(1000, first), second))
	r.NoError(r.alloc(700, first).Close())
	r.raw(600, second)
	r.NoError(second.Close())
	r.raw(401, first)
	r.Equal(1001, r.stats().LiveBytes)
	r.Equal(1001, r.stats().PeakLiveBytes)
}

func TestTrimWaitsForFreedMemoryAndNoOther(t *testing.T) {
	const size = 16 * mib
	r := newRig(t)
	r.needVirtualMemory()
	slow, quick := r.stream(), r.stream()
	live := r.filled(size, 1, slow)
	resume := r.stall(slow)
	r.fill(live, 2, slow)
	r.NoError(errors.Join(r.filled(size, 3, quick).Close(), r.pool.Trim()))
	r.Equal(size, r.stats().ReservedBytes)

	saw := r.read(live, slow)
	r.NoError(live.Close())
	r.blocksUntil(resume, r.pool.Trim)
	saw(2)
	r.Zero(r.stats().ReservedBytes)
}

func TestLimitCanChange(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b := r.filled(16*mib, 1, s)
	r.NoError(r.pool.FreeRaw(r.raw(32*mib, s), s))
	r.NoError(r.pool.SetLimit(24 * mib))
	r.Equal(16*mib, r.stats().ReservedBytes)
	r.refused(errOf(r.pool.AllocRaw(9*mib, s)), core.ErrOutOfMemory, "limit 24 MiB")

	r.refused(r.pool.SetLimit(8*mib), core.ErrOutOfMemory, "cannot lower the limit to 8.0 MiB", "live 16 MiB")
	for _, limit := range []int{-1, 1} {
		r.refused(r.pool.SetLimit(limit), core.ErrInvalidArgument, "limit must be at least")
	}
	r.Equal(24*mib, must(r.pool.Info())(r).Limit)
	r.NoError(r.pool.SetLimit(0))
	r.raw(32*mib, s)
	r.holds(b, 1)
}

func TestAllOfALimitCanBeUsed(t *testing.T) {
	r := newLimitedRig(t, 32*mib)
	s := r.stream()
	r.refused(errOf(r.pool.AllocRaw(32*mib+1, s)), core.ErrOutOfMemory)
	r.NoError(r.pool.FreeRaw(r.raw(kib, s), s))
	r.holds(r.filled(32*mib, 1, r.stream()), 1)
	r.Equal(32*mib, r.stats().PeakReservedBytes)
}
