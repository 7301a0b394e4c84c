package core_test

import (
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/gpupool/gpupool/core"
)

func (r *rig) arena(bytes int) core.Arena { return must(r.pool.Arena(bytes, core.ArenaOptions{}))(r) }

func (r *rig) inArena(a core.Arena, bytes int) core.Buffer {
	r.t.Helper()
	return must(a.Alloc(bytes, 1, core.AccessReadWrite))(r)
}

// tenants are buffers of an arena, and what each should hold.
type tenants map[core.Buffer][]byte

// layOut puts buffers of noise side by side in an empty arena. A negative size leaves a hole.
func (r *rig) layOut(a core.Arena, s core.Stream, sizes ...int) ([]core.Buffer, tenants) {
	r.t.Helper()
	var buffers, holes []core.Buffer
	contents := tenants{}
	for i, size := range sizes {
		b := r.inArena(a, max(size, -size))
		if size < 0 {
			holes = append(holes, b)
			continue
		}
		buffers, contents[b] = append(buffers, b), noise(size, i)
		r.NoError(errors.Join(b.Upload(contents[b], s, 0), b.Synchronize()))
	}
	for _, hole := range holes {
		r.NoError(hole.Close())
	}
	return buffers, contents
}

func (r *rig) areIntact(contents tenants) {
	r.t.Helper()
	for b, want := range contents {
		r.sameBytes(want, r.download(b))
	}
}

func TestArenaBuffersHaveIDsThatAreNeverReused(t *testing.T) {
	r := newRig(t)
	a, seen := r.arena(4*kib), map[int]bool{0: true}
	for range 10 {
		b := r.inArena(a, kib)
		id := must(b.Info())(r).ID
		r.False(seen[id])
		seen[id] = true
		r.Equal(b, must(a.Get(id))(r))
		r.NoError(a.Free(id))
		r.refused(errOf(b.Info()), core.ErrInvalidHandle, "closed")
		r.refused(errOf(a.Get(id)), core.ErrInvalidArgument, fmt.Sprint("no buffer with id ", id))
		r.refused(a.Free(id), core.ErrInvalidArgument, fmt.Sprint("no buffer with id ", id))
	}
	r.Equal(core.ArenaInfo{CapacityBytes: 4 * kib, LargestFreeBytes: 4 * kib}, must(a.Info())(r))
	r.Equal(4*kib, r.stats().LiveBytes)
	r.NoError(a.Close())
	r.Zero(r.stats().LiveBytes)
}

func TestFullArenaFailsWithoutTheLadder(t *testing.T) {
	r := newRig(t)
	s, a := r.stream(), r.arena(4*kib)
	r.layOut(a, s, -kib, kib, -kib, kib)
	must(r.pool.OnPressure(func(int) { t.Error("an arena has called a pressure handler") }))(r)
	r.stall(s)
	r.NoError(r.pool.FreeRaw(r.raw(kib, s), s))
	r.refused(errOf(a.Alloc(2*kib, 1, 0)), core.ErrOutOfMemory, "no room for 2.0 KiB", "largest gap is 1.0 KiB")
	r.Equal(core.ArenaInfo{CapacityBytes: 4 * kib, UsedBytes: 2 * kib, LargestFreeBytes: kib, Buffers: 2}, must(a.Info())(r))
	r.Zero(r.touch(r.inArena(a, 0).Write(s)))
}

func TestAccessFlagsRestrictOnlyKernels(t *testing.T) {
	r := newRig(t)
	s, a := r.stream(), r.arena(4*kib)
	in, out := must(a.Alloc(kib, 1, core.AccessRead))(r), must(a.Alloc(kib, 1, core.AccessWrite))(r)
	r.refused(errOf(in.Write(s)), core.ErrConflict, "read-only")
	r.refused(errOf(out.Read(s)), core.ErrConflict, "write-only")
	r.refused(errOf(a.Alloc(1, 1, 3)), core.ErrInvalidArgument, "access")
	r.touch(in.Read(s))
	r.touch(out.Write(s))
	r.fill(in, 1, s)
	r.NoError(out.CopyFrom(in, s))
	r.holds(out, 1)
	r.refused(errOf(r.split(in, span(0, 1))[0].Write(s)), core.ErrConflict, "read-only")
}

func TestArenaRoomBringsItsLastOwnersWork(t *testing.T) {
	r := newRig(t)
	slow, s, a := r.stream(), r.stream(), r.arena(3*kib)
	old, wall, idle := r.inArena(a, kib), r.inArena(a, kib), r.inArena(a, kib)
	r.fill(old, 1, s)
	resume := r.stall(slow)
	saw := r.read(old, slow)
	r.NoError(idle.Close())
	r.fill(r.inArena(a, kib), 2, s)
	r.fill(wall, 2, s)
	r.isFree(s)

	r.NoError(old.Close())
	r.NoError(r.inArena(a, kib).Close()) // an owner that did nothing passes the work on
	r.fill(r.inArena(a, kib/2), 3, s)
	r.isHeld(s)
	resume()
	saw(1)
}

func TestClosedArenaIsFreedAfterItsGuardsAndWork(t *testing.T) {
	r := newRig(t)
	slow, other, a := r.stream(), r.stream(), r.arena(6*mib)
	b := r.inArena(a, kib)
	r.fill(b, 1, slow)
	g := must(b.Read(slow))(r)
	ptr := must(g.Ptr())(r)
	r.NoError(a.Close())
	r.refused(errOf(b.Info()), core.ErrInvalidHandle, "closed")
	r.Equal(6*mib, r.stats().LiveBytes)

	resume := r.stall(slow)
	saw := r.peek(ptr, slow)
	r.NoError(g.Release())
	r.Zero(r.stats().LiveBytes)
	r.neverHandsOut(ptr, 6*mib, other)
	resume()
	saw(1)
}

func TestDefragKeepsContentsHoweverSlidesOverlap(t *testing.T) {
	for name, sizes := range map[string][]int{
		"apart":              {-8 * kib, kib, -4 * kib, 2 * kib},
		"by half":            {-64 * kib, 128 * kib},
		"by a quarter":       {-64 * kib, 256 * kib},
		"by a crumb":         {-256, 3 * mib},
		"past the scratch":   {-256, 20*mib + 256},
		"neighbours at once": {kib, -512, kib, 100 * kib, 3 * kib, -256, 70 * kib, -kib},
	} {
		for memory, where := range []string{"device", "pinned"} {
			t.Run(name+"/"+where, func(t *testing.T) {
				r := newRig(t)
				s, capacity, free := r.stream(), 0, 0
				for _, size := range sizes {
					capacity, free = capacity+max(size, -size), free+max(-size, 0)
				}
				a := must(r.pool.Arena(capacity, core.ArenaOptions{Memory: core.Memory(memory)}))(r)
				_, contents := r.layOut(a, s, sizes...)
				r.NoError(a.Defrag(s))
				r.fill(r.inArena(a, free), 0, s)
				r.areIntact(contents)
			})
		}
	}
}

func TestDefragNeedsNoSpareDeviceMemory(t *testing.T) {
	r := newLimitedRig(t, 16*mib)
	s, a := r.stream(), r.arena(16*mib)
	_, contents := r.layOut(a, s, -256, 16*mib-256)
	r.Less(during(&r.calls.copies, func() { r.NoError(a.Defrag(s)) }), 1000)
	r.fill(r.inArena(a, 256), 0, s)
	r.areIntact(contents)
}

func TestDefragFollowsAndLeadsTheWorkOnWhatItMoves(t *testing.T) {
	r := newRig(t)
	slow, mover, a := r.stream(), r.stream(), r.arena(3*kib)
	buffers, _ := r.layOut(a, slow, kib, -kib, kib)
	staying, moving := buffers[0], buffers[1]
	r.fill(moving, 1, slow)
	resume := r.stall(slow)
	sawBefore := r.read(moving, slow)
	r.NoError(a.Defrag(mover))
	r.isHeld(mover)

	reader, newcomer := r.stream(), r.stream()
	r.touch(staying.Write(reader))
	r.isFree(reader)
	sawAfter := r.read(moving, reader)
	r.isHeld(reader)
	r.fill(r.inArena(a, kib), 2, newcomer)
	r.isHeld(newcomer)
	resume()
	sawBefore(1)
	sawAfter(1)
}

func TestDefragFollowsTheWorkOnTheHolesAndNoOther(t *testing.T) {
	for name, onHole := range map[string]bool{"hole": true, "buffer that stays": false} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			slow, mover, a := r.stream(), r.stream(), r.arena(3*kib)
			buffers, _ := r.layOut(a, slow, kib, kib, kib)
			r.stall(slow)
			r.read(buffers[map[bool]int{true: 1, false: 0}[onHole]], slow)
			r.NoError(buffers[1].Close())
			r.Equal(1, during(&r.calls.copies, func() { r.NoError(a.Defrag(mover)) }))
			r.isHeldIf(onHole, mover)
		})
	}
}

func TestDefragPacksAroundWhatIsHeld(t *testing.T) {
	r := newRig(t)
	s, a := r.stream(), r.arena(8*kib)
	buffers, contents := r.layOut(a, s, -2*kib, kib, -kib, kib, -kib, 2*kib)
	g := must(buffers[0].Read(s))(r)
	held := must(g.Ptr())(r)
	r.NoError(a.Defrag(s))
	r.Equal(held, r.touch(buffers[0].Read(s)))
	r.Equal(held-2*kib, r.touch(buffers[1].Read(s)))
	r.Equal(3*kib, must(a.Info())(r).LargestFreeBytes)
	r.areIntact(contents)

	r.NoError(errors.Join(g.Release(), a.Defrag(s)))
	r.Equal(4*kib, must(a.Info())(r).LargestFreeBytes)
	r.areIntact(contents)
}

func TestPartsMoveWithTheirAllocation(t *testing.T) {
	r := newRig(t)
	s, a := r.stream(), r.arena(3*kib)
	buffers, contents := r.layOut(a, s, -kib, 2*kib)
	id, parts := must(buffers[0].Info())(r).ID, r.split(buffers[0], halves...)
	before := r.touch(parts[1].Read(s))
	r.NoError(a.Defrag(s))
	r.Equal(before-kib, r.touch(parts[1].Read(s)))
	r.sameBytes(contents[buffers[0]][kib:], r.download(parts[1]))
	r.NoError(a.Free(id))
	r.Zero(must(a.Info())(r).UsedBytes)
}

func TestResizeKeepsContentsAndIDs(t *testing.T) {
	for memory, where := range []string{"device", "pinned"} {
		t.Run(where, func(t *testing.T) {
			r := newRig(t)
			s, a := r.stream(), must(r.pool.Arena(6*mib, core.ArenaOptions{Memory: core.Memory(memory)}))(r)
			buffers, contents := r.layOut(a, s, -mib, mib, -2*mib, 2*mib)
			id := must(buffers[1].Info())(r).ID
			for _, capacity := range []int{5 * mib, 3 * mib, 20 * mib, 20 * mib, 4 * mib} {
				r.NoError(a.Resize(capacity, s))
				stats := r.stats()
				r.Equal(capacity, stats.LiveBytes+stats.PinnedLiveBytes)
				rest := r.inArena(a, capacity-3*mib)
				r.fill(rest, 0, s)
				r.NoError(rest.Close())
				r.Equal(buffers[1], must(a.Get(id))(r))
				r.areIntact(contents)
			}
			r.NoError(errors.Join(a.Close(), r.pool.Trim()))
			r.Zero(r.stats().ReservedBytes + r.stats().PinnedBytes)
		})
	}
}

func TestResizeGivesUpMemoryOnlyAfterItsWork(t *testing.T) {
	for name, capacity := range map[string]int{"grow": 32 * mib, "shrink": 8 * mib} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			slow, mover, other, a := r.stream(), r.stream(), r.stream(), r.arena(16*mib)
			buffers, _ := r.layOut(a, slow, -8*mib, 8*mib)
			r.fill(buffers[0], 1, slow)
			ptr := r.touch(buffers[0].Read(slow))
			resume := r.stall(slow)
			saw := r.read(buffers[0], slow)
			r.NoError(a.Resize(capacity, mover))
			r.isHeld(mover)
			r.neverHandsOut(ptr, 8*mib, other)
			resume()
			saw(1)
			r.holds(buffers[0], 1)
		})
	}
}

func TestResizeThatCannotFitChangesNothing(t *testing.T) {
	r := newLimitedRig(t, 16*mib)
	s, a := r.stream(), r.arena(4*mib)
	buffers, contents := r.layOut(a, s, -mib, mib, -mib, mib)
	before, first := must(a.Info())(r), r.touch(buffers[0].Read(s))
	r.refused(a.Resize(2*mib-256, s), core.ErrOutOfMemory, "cannot shrink")
	r.refused(a.Resize(17*mib, s), core.ErrOutOfMemory, "limit 16 MiB")
	g := must(buffers[1].Read(s))(r)
	r.refused(a.Resize(3*mib, s), core.ErrOutOfMemory, "under a guard")
	r.NoError(g.Release())

	r.Equal(before, must(a.Info())(r))
	r.Equal(first, r.touch(buffers[0].Read(s)))
	r.Equal(4*mib, r.stats().LiveBytes)
	r.areIntact(contents)
}

func TestArenaGrowsAroundAGuardAndUpToTheLimit(t *testing.T) {
	r := newLimitedRig(t, 16*mib)
	r.needVirtualMemory()
	s, a := r.stream(), r.arena(2*mib)
	buffers, contents := r.layOut(a, s, 2*mib)
	g := must(buffers[0].Read(s))(r)
	r.NoError(a.Resize(10*mib, s))
	r.Equal(r.touch(g, nil), r.touch(buffers[0].Read(s)))
	r.fill(r.inArena(a, 8*mib), 0, s)
	r.NoError(a.Resize(16*mib, s))
	r.fill(r.inArena(a, 6*mib), 0, s)
	r.areIntact(contents)
}

// VulkanMemoryAllocator#313
func TestDefragWhileOtherThreadsAllocateGuardAndClose(t *testing.T) {
	r := newRig(t)
	mover, a := r.stream(), r.arena(8*mib)
	var threads errgroup.Group
	for thread := range 3 {
		s := r.stream()
		threads.Go(func() error { return churnArena(a, s, thread) })
	}
	returned, finish := r.start(threads.Wait)
	for i := 0; !returned(); i++ {
		if r.NoError(a.Defrag(mover)); i%8 == 0 {
			if err := a.Resize((8+i%16/8)*mib, mover); err != nil {
				r.refused(err, core.ErrOutOfMemory, "under a guard")
			}
		}
		r.NoError(mover.Synchronize())
	}
	r.NoError(finish())
}

// churnArena keeps a few buffers of noise, and checks each before it closes it.
func churnArena(a core.Arena, s core.Stream, seed int) error {
	var (
		live     [4]core.Buffer
		contents [4][]byte
	)
	for i := range 100 {
		slot := i % len(live)
		if b := live[slot]; b != 0 {
			out := make([]byte, len(contents[slot]))
			if err := errors.Join(b.Download(out, 0), b.Close()); err != nil {
				return err
			}
			if string(out) != string(contents[slot]) {
				return fmt.Errorf("thread %d lost the contents of a buffer in step %d", seed, i)
			}
		}
		contents[slot] = noise(1+i*7919%(40*kib), 100*seed+i)
		b, err := a.Alloc(len(contents[slot]), 1, core.AccessReadWrite)
		if err = errors.Join(err, b.Upload(contents[slot], s, 0)); err != nil {
			return err
		}
		live[slot] = b
	}
	return nil
}
