package core

import (
	"cmp"
	"errors"
	"slices"

	"github.com/gpupool/gpupool/core/internal/heap"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Defrag slides the arena's buffers together, in the stream's order, and does not wait. It leaves
// those that a guard or a graph holds where they are, and packs the others around them.
func (a Arena) Defrag(stream Stream) error {
	return a.rearranging(stream, func(state *arena, l *lane) error {
		return state.rearrange(l, state.segments, true)
	})
}

// Resize changes the arena's capacity, in the stream's order, and keeps contents and ids. If what
// is live or held cannot fit, it fails and changes nothing.
//
// Growing moves the buffers to a new block. If some cannot move, or the pool cannot hold both
// blocks, the new room is a block apart, and no buffer spans the two.
func (a Arena) Resize(bytes int, stream Stream) error {
	size, err := byteSize(bytes, 1)
	if err != nil {
		return err
	}
	size = ranges.AlignUp(size, ranges.Unit)
	return a.rearranging(stream, func(state *arena, l *lane) error { return state.resize(l, size) })
}

func (a Arena) rearranging(stream Stream, do func(*arena, *lane) error) error {
	state, err := arenas.get(a)
	if err != nil {
		return err
	}
	l, err := state.pool.handle.enterStream(stream)
	if err != nil {
		return err
	}
	defer l.leave()
	if err := l.refuseCapture("moving an arena's buffers"); err != nil {
		return err
	}
	l.pool.gates[MemoryDevice].Pass(nil) // for the memory that it takes under the lock
	if _, err = a.lock(); err != nil {
		return err
	}
	defer state.mu.Unlock()
	return classify(do(state, l))
}

var errNoRoom = errors.New("no room")

func (a *arena) resize(l *lane, size uint64) error {
	for {
		capacity := a.capacity()
		if size == capacity {
			return nil
		}
		err := errNoRoom
		if size < capacity {
			err = a.rearrange(l, truncated(a.segments, size), false)
		}
		if errors.Is(err, errNoRoom) && size >= capacity-a.free.Bytes() {
			err = a.relocate(l, size)
		}
		if !errors.Is(err, errNoRoom) {
			return err
		}
		if size < capacity {
			return fail(ErrOutOfMemory, "cannot shrink the arena to %s: its buffers take %s, and those under a guard or in a graph cannot move",
				sized(size), sized(capacity-a.free.Bytes()))
		}

		a.mu.Unlock() // the ladder may wait, and its handlers may call the arena
		extra, err := a.newSegment(size - capacity)
		a.mu.Lock()
		if err != nil {
			return err
		}
		if !a.closed && a.capacity() == capacity {
			return a.rearrange(l, append(slices.Clone(a.segments), extra), false)
		}
		if a.pool.freeLive(extra, nil); a.closed {
			return fail(ErrInvalidHandle, "the arena is closed")
		}
	}
}

// truncated is the first size bytes of the segments.
func truncated(segments []holding, size uint64) (kept []holding) {
	for _, s := range segments {
		if s.bytes = min(s.bytes, size); s.bytes > 0 {
			kept, size = append(kept, s), size-s.bytes
		}
	}
	return kept
}

// relocate moves the arena to one new block, if the pool has that to spare.
func (a *arena) relocate(l *lane, size uint64) error {
	whole, err := a.pool.streamless.allocSpare(size, a.memory)
	if errors.Is(err, heap.ErrFull) {
		return errNoRoom
	} else if err != nil {
		return err
	}
	a.pool.streamless.countLive(whole, a.label)
	if err = a.rearrange(l, []holding{whole}, true); errors.Is(err, errNoRoom) {
		a.pool.freeLive(whole, nil)
	}
	return err
}

// A tenant is a member as a rearrangement finds it.
type tenant struct {
	*member
	locked *allocation // nil if it cannot move
	to     uint64
}

// rearrange makes target the arena's segments, moving buffers if compact or if some lie outside
// it. With errNoRoom nothing has changed. After any other error every buffer is whole where it
// is, and the arena has both its old segments and the new.
func (a *arena) rearrange(l *lane, target []holding, compact bool) error {
	tenants := a.lockTenants()
	defer func() {
		for _, t := range tenants {
			if t.locked != nil {
				t.locked.mu.Unlock()
			}
		}
	}()
	outside := func(t tenant) bool { return segmentOf(target, t.span) < 0 }
	if (compact || slices.ContainsFunc(tenants, outside)) && !plan(tenants, target) {
		return errNoRoom
	}
	err := a.move(l, slices.DeleteFunc(slices.Clone(tenants), func(t tenant) bool { return t.to == t.span.Offset }))
	if err == nil {
		a.surrender(target)
		a.segments = target
	} else {
		for _, s := range target {
			if !slices.ContainsFunc(a.segments, func(old holding) bool { return old.Block == s.Block }) {
				a.segments = append(a.segments, s)
			}
		}
	}
	a.reindex()
	return err
}

// placed lists the members that take room, in the order of the segments and then of addresses.
func (a *arena) placed() []*member {
	all := slices.Clone(a.kept)
	for _, m := range a.members {
		if m.span != nil {
			all = append(all, m)
		}
	}
	slices.SortFunc(all, func(x, y *member) int {
		return cmp.Or(cmp.Compare(segmentOf(a.segments, x.span), segmentOf(a.segments, y.span)),
			cmp.Compare(x.span.Offset, y.span.Offset))
	})
	return all
}

func segmentOf(segments []holding, r *ranges.Range) int {
	return slices.IndexFunc(segments, func(s holding) bool {
		return s.Addr() <= r.Offset && r.End() <= s.Addr()+s.bytes
	})
}

// lockTenants keeps the lock of each allocation that can move, so that no guard begins on it.
func (a *arena) lockTenants() []tenant {
	members := a.placed()
	tenants := make([]tenant, len(members))
	for i, m := range members {
		var locked *allocation
		if m.after == nil { // a kept member's record may be another's by now
			locked = m.allocation.lock()
		}
		if locked != nil && (locked.guards > 0 || locked.used.Captured()) {
			locked.mu.Unlock()
			locked = nil
		}
		tenants[i] = tenant{m, locked, m.span.Offset}
	}
	return tenants
}

// plan sends each tenant that can move to the first gap with room. Taken in order, none lands on
// one that has yet to move, and none moves up. It reports whether all fit.
func plan(tenants []tenant, target []holding) bool {
	type gap struct{ from, to uint64 }
	var gaps []gap
	fixed := slices.DeleteFunc(slices.Clone(tenants), func(t tenant) bool { return t.locked != nil })
	for i, s := range target {
		from := s.Addr()
		for ; len(fixed) > 0 && segmentOf(target, fixed[0].span) == i; fixed = fixed[1:] {
			gaps, from = append(gaps, gap{from, fixed[0].span.Offset}), fixed[0].span.End()
		}
		gaps = append(gaps, gap{from, s.Addr() + s.bytes})
	}
	for i := range tenants {
		if t := &tenants[i]; t.locked != nil {
			first := slices.IndexFunc(gaps, func(g gap) bool { return g.to-g.from >= t.span.Size })
			if first < 0 {
				return false
			}
			t.to = gaps[first].from
			gaps[first].from += t.span.Size
		}
	}
	return len(fixed) == 0
}

// move queues the copies, after all earlier work on the tenants and on the room that they go to.
func (a *arena) move(l *lane, movers []tenant) error {
	if len(movers) == 0 {
		return nil
	}
	earlier := a.stale.all()
	for _, t := range movers {
		earlier = earlier.Union(t.locked.used)
	}
	if _, err := l.line.AwaitAll(earlier); err != nil {
		return err
	}
	s := slider{lane: l}
	defer s.close()
	var (
		done int
		err  error
	)
	for done < len(movers) && err == nil {
		// Neighbours that go the same distance go in one copy.
		first, next, size := movers[done], done, uint64(0)
		for ; next < len(movers) && movers[next].span.Offset == first.span.Offset+size && movers[next].to == first.to+size &&
			segmentOf(a.segments, movers[next].span) == segmentOf(a.segments, first.span); next++ {
			size += movers[next].span.Size
		}
		var damaged bool
		if damaged, err = s.slide(first.to, first.span.Offset, size); err == nil {
			done = next
		} else if damaged {
			for _, t := range movers[done:next] {
				t.locked.lost = fail(ErrDevice, "the buffer's contents were lost while its arena moved it: %v", err)
			}
		}
	}

	moved, recordErr := l.line.Record()
	for i, t := range movers {
		if t.locked.placed, t.locked.used = t.locked.placed.With(moved), t.locked.used.With(moved); i < done {
			t.locked.addr, t.span.Offset = t.to, t.to
		}
	}
	a.stale.replaceAll(moved)
	return cmp.Or(err, recordErr)
}

// surrender gives the pool what the target leaves of the arena's segments.
func (a *arena) surrender(target []holding) {
	after := a.stale.all()
	for _, old := range a.segments {
		i := slices.IndexFunc(target, func(s holding) bool { return s.Block == old.Block })
		if i < 0 {
			a.pool.freeLive(old, after)
		} else if target[i].bytes < old.bytes {
			a.pool.streamless.shrinkLive(old, target[i].bytes, a.label, after)
		}
	}
}

// reindex rebuilds the free ranges from the segments and the members' places.
func (a *arena) reindex() {
	members := a.placed()
	a.space, a.free = ranges.Space{}, ranges.Bins{}
	for i, s := range a.segments {
		if s.bytes == 0 {
			continue
		}
		rest := a.space.Free(&a.free, a.space.Add(s.Addr(), s.bytes))
		for ; len(members) > 0 && segmentOf(a.segments, members[0].span) == i; members = members[1:] {
			m := members[0]
			m.span = a.space.Carve(rest, m.span.Offset, m.span.Size)
			rest = m.span.Next()
		}
	}
}
