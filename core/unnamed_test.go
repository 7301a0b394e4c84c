package core_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/gpupool/gpupool/core"
)

func TestHostThatRunsAheadReusesBuffersWithNoStream(t *testing.T) {
	for _, size := range []int{200 * kib, 3 * mib, 24 * mib} {
		for _, count := range []int{1, 3} {
			t.Run(fmt.Sprintf("%d KiB on %d streams", size/kib, count), func(t *testing.T) {
				r := newRig(t)
				streams := make([]core.Stream, count)
				for i := range streams {
					streams[i] = r.stream()
					r.stall(streams[i])
				}
				for step := range 200 {
					b := r.alloc(size+step*kib, 0)
					r.touch(b.Write(streams[step%count]))
					r.NoError(b.Close())
				}
				r.LessOrEqual(r.stats().PeakReservedBytes, (count+1)*2*(size+8*mib))
				r.Zero(r.calls.waits.Load(), "one stream waits for another")
			})
		}
	}
}

func TestFirstGuardFromElsewhereDoesNotWaitForTheLikelyStream(t *testing.T) {
	r := newRig(t)
	for _, size := range []int{kib, 24 * mib} {
		likely, other, before := r.stream(), r.stream(), r.stats().LiveBytes
		first := r.alloc(size, 0)
		r.fill(first, 1, likely)
		resume := r.stall(likely)
		saw := r.read(first, likely)
		r.NoError(first.Close())

		onOther := r.alloc(size, 0)
		r.fill(onOther, 2, other)
		r.isFree(other)
		r.holds(onOther, 2)

		r.touch(r.alloc(1, 0).Write(likely))
		onHost := r.alloc(size, 0)
		r.NoError(onHost.Synchronize())
		r.fill(onHost, 3, other)
		r.holds(onHost, 3)
		resume()
		saw(1)
		r.Equal(before+2*size+1, r.stats().LiveBytes)
	}
}

func TestBufferWithNoStreamFollowsTheLastOwnerIfThereIsNoRoomToTrade(t *testing.T) {
	const size = 16 * mib
	r := newLimitedRig(t, size)
	likely, other := r.stream(), r.stream()
	first := r.alloc(size, 0)
	r.fill(first, 1, likely)
	resume := r.stall(likely)
	saw := r.read(first, likely)
	r.NoError(first.Close())

	second := r.alloc(size, 0)
	r.fill(second, 2, other)
	r.isHeld(other)
	resume()
	saw(1)
	r.holds(second, 2)
}

func TestBufferWithNoStreamChangesStreamsInPlaceOnceItsMemoryIsIdle(t *testing.T) {
	const size = 100 * mib
	r := newRig(t)
	for _, s := range []core.Stream{r.stream(), r.stream()} {
		b := r.alloc(size, 0)
		r.touch(b.Write(s))
		r.NoError(b.Close())
		r.drain()
	}
	r.Equal(size, r.stats().PeakReservedBytes)
}

func TestBufferWithNoStreamCanBeFirstUsedInACaptureAtTheLimit(t *testing.T) {
	const size = 16 * mib
	r := openRig(t, cudaLike(), core.PoolOptions{Limit: size})
	s := r.stream()
	first := r.alloc(size, 0)
	r.touch(first.Write(s))
	r.NoError(errors.Join(first.Close(), r.pool.FreeRaw(r.raw(size, s), s)))
	second := r.alloc(size, 0)
	r.capture(s, func() { r.touch(second.Write(s)) }).destroy()
}

func TestEachPartOfATradedBufferFollowsTheLastOwnerOfItsNewMemory(t *testing.T) {
	const size = 24 * mib
	r := newRig(t)
	likely, user, other := r.stream(), r.stream(), r.stream()
	first := r.alloc(size, 0)
	r.touch(first.Write(likely))
	old := r.filled(size, 1, user)
	r.stall(likely)
	r.stall(user)
	r.touch(first.Write(likely))
	saw := r.read(old, user)
	r.NoError(errors.Join(first.Close(), old.Close()))

	parts := make([]core.Buffer, 2)
	r.NoError(r.alloc(size, 0).Partition([]core.Range{{Count: size / 2}, {Offset: size / 2, Count: size / 2}}, parts))
	r.touch(parts[1].Write(user))
	r.fill(parts[0], 2, other)
	r.isHeld(other)
	r.resumeAll()
	saw(1)
}
