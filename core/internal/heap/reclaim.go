package heap

import (
	"cmp"
	"math"
	"slices"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// releaseLimbo frees the blocks whose fences have passed, and reports whether there were any.
func (h *Heap) releaseLimbo(round fence.Round) bool {
	return h.limbo.release(round, h.freeAt)
}

// sweepHoarders takes back empty slabs, and the free parts of those that only survivors keep.
func (h *Heap) sweepHoarders() {
	for c := range h.hoarders.Drain {
		c.shed(minShed, false)
	}
}

// promote makes clean the freed ranges whose fences have passed. It asks the driver about every cache but one.
func (h *Heap) promote(round fence.Round, unasked *Cache) {
	h.owners = slices.DeleteFunc(h.owners, func(c *Cache) bool {
		if c != unasked {
			round.Passed(c.lastStampOf(c.freed.each))
		}
		if (fence.Fence{Line: c.line, Seq: c.oldest}).Passed() {
			c.promote()
		}
		c.owning = c.freed.bytes() > 0
		return !c.owning
	})
}

func (c *Cache) promote() {
	c.oldest = math.MaxUint64
	for r := range c.freed.atLeast(0) {
		if c.fenceOf(r).Passed() {
			r.Take()
			c.group.shelve(r, nil)
		} else {
			c.oldest = min(c.oldest, r.Stamp)
		}
	}
}

// pruneClosed forgets closed caches now and then, so that streams that come and go on a heap that
// never grows leave nothing behind.
func (h *Heap) pruneClosed() {
	h.mu.Lock()
	due := max(len(h.owners), h.unpassed.Len()) > 4*len(h.caches.All())+16
	if due {
		h.promote(fence.NewRound(), nil)
	}
	h.mu.Unlock()
	if due {
		h.tally()
	}
}

// Gather brings back from limbo and from the caches, without waiting, every free byte that could serve a
// request of the given size.
func (h *Heap) Gather(size uint64) {
	h.releaseLimbo(fence.NewRound())
	for _, c := range h.allCaches() {
		c.shed(min(size, minShed), true)
	}
}

// Adopt makes c's stream wait for the work of one other stream, and takes over the ranges that
// this one freed. It reports whether there was such a stream.
func (c *Cache) Adopt() bool {
	// A framework's program may use a new block on any stream, so one stream's wait is not enough.
	// And a capture may have begun under an open transaction.
	if c.line == nil || c.line.OfContext() || c.slabs == ForAll || c.line.OutsideCapture() != nil {
		return false
	}
	h := c.heap
	h.mu.Lock()
	defer h.mu.Unlock()
	others := slices.DeleteFunc(slices.Clone(h.owners), func(other *Cache) bool {
		return other == c || other.group != c.group || other.freed.bytes() == 0
	})
	slices.SortFunc(others, func(a, b *Cache) int { return cmp.Compare(b.freed.bytes(), a.freed.bytes()) })
	for _, other := range others {
		if c.line.Await(other.lastFreed()) != nil {
			continue
		}
		adopted, _ := c.line.Position() // a fence that could not be recorded covers later work too
		for r := range other.freed.atLeast(0) {
			r.Take()
			r.Stamp = adopted.Seq
			c.group.shelve(r, c)
		}
		return true
	}
	return false
}

// Pending returns the fences that keep freed memory from being clean, except where a graph holds
// that memory. Gather first, or the caches' are missing.
func (h *Heap) Pending() fence.Set { return h.pendingOf(nil) }

// Pending is the group's part of Heap.Pending.
func (g *Group) Pending() fence.Set { return g.heap.pendingOf(g) }

func (h *Heap) pendingOf(only *Group) fence.Set {
	counts := func(g *Group) bool { return only == nil || g == only }
	pending := h.limbo.fences(func(w *waiting) bool { return !w.after.Captured() && counts(w.block.cache.group) })
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, c := range h.owners {
		if counts(c.group) {
			pending = pending.With(c.lastFreed())
		}
	}
	for _, g := range h.groups {
		for _, v := range g.vacated {
			if counts(g) {
				pending = pending.With(v.fence)
			}
		}
	}
	return pending
}

// Held returns the fences that Pending leaves out: of the freed memory that graphs hold, and of
// what is left in the caches.
func (h *Heap) Held() fence.Set {
	held := h.limbo.fences(func(w *waiting) bool { return w.after.Captured() })
	for _, c := range h.allCaches() {
		c.mu.Lock()
		for r := range c.free.All() {
			held = held.With(c.fenceOf(r))
		}
		c.mu.Unlock()
	}
	return held
}

// Trim is Release at the program's wish, from which the heap learns of the workload.
func (h *Heap) Trim() error {
	before := h.Reserved()
	err := h.Release()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.budget.trimmed(h.taken, before-min(before, h.held.Bytes))
	for _, g := range h.groups {
		g.belowPeak, g.middlingFreed, g.overgrown = [classes]uint64{}, 0, [classes]uint64{}
	}
	return err
}

// Release gives the driver every page that is clean, without waiting for more to be. To take back a whole
// allocation, the driver waits for all work on the device.
func (h *Heap) Release() (first error) {
	h.Gather(ranges.MaxSize)
	h.mu.Lock()
	defer h.mu.Unlock()
	round := fence.NewRound()
	h.promote(round, nil)
	for _, g := range h.groups {
		first = cmp.Or(first, h.backing.release(g, round))
	}
	return first
}

// ReleaseAtOnce is Release, unless the driver would wait.
func (h *Heap) ReleaseAtOnce() error {
	if h.Reserved() == 0 || !h.backing.releasesAtOnce() {
		return nil
	}
	return h.Release()
}
