package core_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/gpupool/gpupool/core"
)

// onEachPath runs a test with a block from a stream's cache, and with one from the shared heap.
func onEachPath(t *testing.T, test func(r *rig, size int)) {
	t.Run("small", func(t *testing.T) { test(newRig(t), 4*kib) })
	t.Run("large", func(t *testing.T) { test(newRig(t), 16*mib) })
}

// marked returns a block that begins with the value, and has no work under way.
func (r *rig) marked(bytes int, value byte, s core.Stream) core.Ptr {
	r.t.Helper()
	ptr := r.raw(bytes, s)
	r.poke(ptr, value, s)
	r.NoError(s.Synchronize())
	return ptr
}

func TestBlocksAreAlignedAndApart(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	sizes := map[core.Ptr]int{}
	for _, align := range []int{0, 1, 256, 4 * kib, 2 * mib, 64 * mib} {
		for _, size := range []int{1, 257, 300 * kib, 5 * mib} {
			ptr := must(r.pool.AllocRawAligned(size, align, s))(r)
			r.Zero(int(ptr)%max(align, 256), "%d bytes aligned to %d", size, align)
			for other, otherSize := range sizes {
				r.False(overlap(ptr, size, other, otherSize))
			}
			sizes[ptr] = size
			r.NoError(r.device.Fill(uint64(ptr)+uint64(size-1), 1, 1, 1, r.handle(s)))
		}
	}
	r.NoError(s.Synchronize())
}

func TestEmptyBlockIsTheNullAddress(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	r.Zero(r.raw(0, s))
	r.NoError(errors.Join(r.pool.FreeRaw(0, s), r.pool.FreeRaw(0, 0), r.pool.RecordUse(0, s)))
	r.Zero(r.usage())
}

func TestStreamHasItsOwnFreedBlockAgainAtOnce(t *testing.T) {
	onEachPath(t, func(r *rig, size int) {
		s := r.stream()
		ptr := r.raw(size, s)
		r.stall(s)
		r.poke(ptr, 1, s)
		r.NoError(r.pool.FreeRaw(ptr, s))
		r.Equal(ptr, r.raw(size, s))
	})
}

func TestFreedBlockChangesStreamsOnlyAfterItsWork(t *testing.T) {
	onEachPath(t, func(r *rig, size int) {
		slow, other := r.stream(), r.stream()
		ptr := r.marked(size, 1, slow)
		resume := r.stall(slow)
		saw := r.peek(ptr, slow)
		r.NoError(r.pool.FreeRaw(ptr, slow))
		r.neverHandsOut(ptr, size, other)
		resume()
		saw(1)
	})
}

func TestIdleBlockChangesStreamsWithoutAMove(t *testing.T) {
	r := newRig(t)
	first, second := r.stream(), r.stream()
	ptr := r.marked(16*mib, 1, first)
	r.NoError(r.pool.FreeRaw(ptr, first))
	r.NoError(first.Synchronize())
	r.Equal(ptr, r.raw(16*mib, second))
	r.Equal(16*mib, r.stats().ReservedBytes)
	r.Zero(r.stats().PageMoves)
}

func TestFreeOnAnotherStreamCoversBoth(t *testing.T) {
	for name, stallOwner := range map[string]bool{"allocating stream": true, "freeing stream": false} {
		t.Run(name, func(t *testing.T) {
			onEachPath(t, func(r *rig, size int) {
				owner, freer := r.stream(), r.stream()
				slow, quick := freer, owner
				if stallOwner {
					slow, quick = owner, freer
				}
				ptr := r.marked(size, 1, owner)
				resume := r.stall(slow)
				saw := r.peek(ptr, slow)
				r.NoError(r.pool.FreeRaw(ptr, freer))
				r.neverHandsOut(ptr, size, quick)
				resume()
				saw(1)
			})
		})
	}
}

func TestRecordedUseKeepsABlockFromItsOwnStream(t *testing.T) {
	onEachPath(t, func(r *rig, size int) {
		owner, user := r.stream(), r.stream()
		ptr, unshared := r.marked(size, 1, owner), r.raw(size, owner)
		r.NoError(r.pool.RecordUse(ptr, user))
		resume := r.stall(user)
		saw := r.peek(ptr, user)
		r.NoError(errors.Join(r.pool.FreeRaw(unshared, owner), r.pool.FreeRaw(ptr, owner)))

		r.Equal(unshared, r.raw(size, owner))
		r.neverHandsOut(ptr, size, owner)
		r.NoError(r.pool.FreeRaw(unshared, owner))
		r.blocksUntil(resume, r.pool.Trim)
		saw(1)
		r.Zero(r.stats().ReservedBytes)
	})
}

func TestFreeThatNamesNoStreamCoversThemAll(t *testing.T) {
	onEachPath(t, func(r *rig, size int) {
		owner, stranger := r.stream(), must(r.secondPool().NewStream())(r)
		ptr := r.marked(size, 1, owner)
		resume := r.stall(stranger)
		saw := r.peek(ptr, stranger)
		r.NoError(stranger.Close())
		r.NoError(r.pool.FreeRaw(ptr, 0))

		r.neverHandsOut(ptr, size, owner)
		r.blocksUntil(resume, r.pool.Trim)
		saw(1)
		r.Zero(r.stats().ReservedBytes)
	})
}

func TestBlockWithNoStreamIsFreeOfAllWork(t *testing.T) {
	onEachPath(t, func(r *rig, size int) {
		s := r.stream()
		ptr := r.raw(size, s)
		r.stall(s)
		r.poke(ptr, 1, s)
		r.NoError(r.pool.FreeRaw(ptr, s))
		r.False(overlap(ptr, size, r.raw(size, 0), size))
	})
}

func TestBatchIsFreedInStreamOrder(t *testing.T) {
	r := newRig(t)
	slow, other := r.stream(), r.stream()
	sizes, ptrs := []int{kib, 0, 16 * mib}, make([]core.Ptr, 3)
	r.NoError(r.pool.AllocRawBatch(sizes, slow, ptrs))
	r.Zero(ptrs[1])
	r.Equal(kib+16*mib, r.stats().LiveBytes)
	r.stall(slow)
	r.NoError(r.pool.FreeRawBatch(ptrs, slow))
	r.Zero(r.stats().LiveBytes)

	r.neverHandsOut(ptrs[0], sizes[0], other)
	r.neverHandsOut(ptrs[2], sizes[2], other)
	r.Zero(during(&r.calls.allocations, func() { r.NoError(r.pool.AllocRawBatch(sizes, slow, ptrs)) }))
}

func TestBatchesTakeAllOrNone(t *testing.T) {
	r := newLimitedRig(t, 32*mib)
	s, ptrs := r.stream(), make([]core.Ptr, 3)
	r.refused(r.pool.AllocRawBatch([]int{kib, 20 * mib, 20 * mib}, s, ptrs), core.ErrOutOfMemory)
	r.refused(r.pool.AllocRawBatch([]int{kib, kib, -1}, s, ptrs), core.ErrInvalidArgument, "negative")
	r.refused(r.pool.AllocRawBatch([]int{kib}, s, ptrs), core.ErrInvalidArgument, "1 sizes and room for 3")
	r.Equal(make([]core.Ptr, 3), ptrs)
	r.Zero(r.stats().LiveBytes)

	r.NoError(r.pool.AllocRawBatch([]int{kib, kib, 20 * mib}, s, ptrs))
	for _, bad := range []core.Ptr{ptrs[0], ptrs[2] + 256} {
		r.refused(r.pool.FreeRawBatch(append(slices.Clone(ptrs), bad), s), core.ErrInvalidArgument, "live block")
		r.Equal(2*kib+20*mib, r.stats().LiveBytes)
	}
	r.NoError(r.pool.FreeRawBatch(ptrs, s))
}

func TestOnlyLiveBlocksCanBeFreed(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	live, freed, ofBuffer := r.raw(kib, s), r.raw(kib, s), r.touch(r.alloc(kib, s).Read(s))
	ofOtherPool := must(r.secondPool().AllocRaw(kib, 0))(r)
	r.NoError(r.pool.FreeRaw(freed, s))
	for _, ptr := range []core.Ptr{freed, live + 1, live + 256, ofBuffer, ofOtherPool, 1} {
		r.refused(r.pool.FreeRaw(ptr, s), core.ErrInvalidArgument, "not the start of a live block")
		r.refused(r.pool.RecordUse(ptr, s), core.ErrInvalidArgument, "not the start of a live block")
	}
	r.Equal(2*kib, r.stats().LiveBytes)
}

func TestMovedPagesKeepTheirFences(t *testing.T) {
	const size = 16 * mib
	r := newRig(t)
	r.needVirtualMemory()
	s, reader := r.stream(), r.stream()
	var holes, walls []core.Ptr
	for range 3 {
		holes, walls = append(holes, r.marked(size, 1, s)), append(walls, r.marked(size, 2, s))
	}
	resume := r.stall(s)
	var reads []func(byte)
	for _, hole := range holes {
		reads = append(reads, r.peek(hole, s))
	}
	r.NoError(r.pool.FreeRawBatch(holes, s))

	large := r.alloc(3*size, s)
	r.NotZero(r.stats().PageMoves)
	r.Less(r.stats().ReservedBytes, 7*size)
	r.fill(large, 3, reader)
	r.isHeld(reader)
	resume()
	for i, saw := range reads {
		saw(1)
		r.peek(walls[i], s)(2)
	}
	r.holds(large, 3)
}
