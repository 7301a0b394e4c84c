package heap

import (
	"cmp"
	"slices"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// releaseLimbo frees the blocks whose fences have passed, and reports whether there were any.
func (h *Heap) releaseLimbo(round fence.Round) bool {
	return h.limbo.release(round, h.freeAt)
}

// sweepHoarders takes back every empty slab.
func (h *Heap) sweepHoarders() {
	for {
		h.mu.Lock()
		last := len(h.hoarders) - 1
		if last < 0 {
			h.mu.Unlock()
			return
		}
		c := h.hoarders[last]
		h.hoarders = slices.Delete(h.hoarders, last, last+1)
		h.mu.Unlock()
		c.hoarding.Store(false)
		c.shed((*ranges.Range).Whole)
	}
}

// promote makes clean the freed ranges whose fences have passed. It asks the driver nothing about
// self, which can use its own ranges as they are.
func (h *Heap) promote(round fence.Round, self *Cache) {
	h.owners = slices.DeleteFunc(h.owners, func(c *Cache) bool {
		if c != self {
			round.Passed(c.lastFreed())
		}
		for r := range c.freed.All() {
			if c.fenceOf(r).Passed() {
				h.shelve(r, nil)
			}
		}
		c.owning = c.freed.Bytes() > 0
		return !c.owning
	})
}

// pruneClosed forgets closed caches now and then, so that streams that come and go on a heap that
// never grows leave nothing behind.
func (h *Heap) pruneClosed() {
	h.mu.Lock()
	due := len(h.owners)+len(h.hoarders) > 4*len(h.caches.All())+16
	h.mu.Unlock()
	if due {
		h.sweepHoarders()
		h.mu.Lock()
		defer h.mu.Unlock()
		h.promote(fence.NewRound(), nil)
	}
}

func (h *Heap) unmapVacated(round fence.Round) (first error) {
	h.vacated = slices.DeleteFunc(h.vacated, func(v vacated) bool {
		if !round.Passed(v.fence) {
			return false
		}
		err := h.unmap(v.span)
		first = cmp.Or(first, err)
		return err == nil
	})
	return first
}

// Gather brings every free byte that it can back from limbo and from the caches, without waiting.
func (h *Heap) Gather() {
	h.releaseLimbo(fence.NewRound())
	for _, c := range h.allCaches() {
		c.shed(worthShedding)
	}
}

// Adopt makes c's stream wait for the work of one other stream, and takes over the ranges that
// this one freed. It reports whether there was such a stream.
func (c *Cache) Adopt() bool {
	// A framework's program may use a new block on any stream, so one stream's wait is not enough.
	// And a capture may have begun under an open transaction.
	if c.line == nil || c.line.OfContext() || c.inGraph || c.line.OutsideCapture() != nil {
		return false
	}
	h := c.heap
	h.mu.Lock()
	defer h.mu.Unlock()
	others := slices.DeleteFunc(slices.Clone(h.owners), func(other *Cache) bool {
		return other == c || other.freed.Bytes() == 0
	})
	slices.SortFunc(others, func(a, b *Cache) int { return cmp.Compare(b.freed.Bytes(), a.freed.Bytes()) })
	for _, other := range others {
		if c.line.Await(other.lastFreed()) != nil {
			continue
		}
		adopted, _ := c.line.Position() // good even so
		for r := range other.freed.All() {
			r.Take()
			r.Stamp = adopted.Seq
			h.shelve(r, c)
		}
		return true
	}
	return false
}

// Pending returns the fences that keep freed memory from being clean, except where a graph holds
// that memory. Gather first, or the caches' are missing.
func (h *Heap) Pending() fence.Set {
	pending := h.limbo.fences(false)
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, c := range h.owners {
		pending = pending.With(c.lastFreed())
	}
	for _, v := range h.vacated {
		pending = pending.With(v.fence)
	}
	return pending
}

// Held returns the fences that Pending leaves out: of the freed memory that graphs hold, and of
// what is left in the caches.
func (h *Heap) Held() fence.Set {
	held := h.limbo.fences(true)
	for _, c := range h.allCaches() {
		c.mu.Lock()
		for r := range c.free.All() {
			held = held.With(c.fenceOf(r))
		}
		c.mu.Unlock()
	}
	return held
}

// Trim gives the driver every page that is clean, without waiting for more to be.
func (h *Heap) Trim() error {
	h.Gather()
	h.mu.Lock()
	defer h.mu.Unlock()
	round := fence.NewRound()
	h.promote(round, nil)
	for idle := h.idlePage(&h.clean); idle != nil; idle = h.idlePage(&h.clean) {
		page := h.space.Carve(idle, ranges.AlignUp(idle.Offset, h.pageBytes), h.pageBytes)
		if err := h.unmap(page); err != nil {
			h.shelve(page, nil)
			return err
		}
	}
	h.peakTaken = h.taken
	return cmp.Or(h.releaseStubs(), h.unmapVacated(round), h.pages.ReleaseStrays())
}
