package heap

import (
	"github.com/gpupool/gpupool/core/internal/pages"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Group is memory with segments of its own. It shares no page with another group, and gets another's
// idle memory only through the driver. The heap's lock guards it.
type Group struct {
	heap  *Heap
	limit uint64
	pages *pages.Table
	clean shelves
	taken uint64
	// smallFreed is how far the small blocks are below their peak since the last trim.
	smallFreed uint64

	// Only the paged backing uses these.
	homes   [2]home
	vacated []vacated
}

// NewGroup returns a group that holds nothing, and never more than limit.
func (h *Heap) NewGroup(limit uint64) *Group {
	h.mu.Lock()
	defer h.mu.Unlock()
	g := &Group{heap: h, limit: ranges.AlignDown(limit, h.granule), pages: h.backing.newTable(&h.held)}
	h.groups = append(h.groups, g)
	return g
}

// Taken is the size of the group's slabs and of its other blocks, those in limbo too.
func (g *Group) Taken() uint64 {
	g.heap.mu.Lock()
	defer g.heap.mu.Unlock()
	return g.taken
}

// room is how far the limits let the group grow.
func (g *Group) room() uint64 {
	h := g.heap
	return min(g.limit-g.pages.Bytes(), max(h.most(), h.held.Bytes)-h.held.Bytes)
}

// fit takes the mapped range that suits the request best, of those that its stream may use at once.
func (g *Group) fit(q *request) *ranges.Range {
	c := q.cache
	own := c.freed.fit(q)
	best := tighter(own, g.clean.fit(q))
	if best != own && g.heap.sated(q) {
		best = own
	}
	if best == nil && g.passing(q) {
		best = g.sliverFor(*q)
	}
	if best == nil || q.class == large && !q.lenient && g.heap.backing.wastes(g, best, q.size) {
		return nil
	}
	return g.take(q, best)
}

// take carves the request from a free range that fits it.
func (g *Group) take(q *request, r *ranges.Range) *ranges.Range {
	g.count(q.cache, q.size)
	return g.heap.space.Carve(r, ranges.AlignUp(r.Offset, q.align), q.size)
}

// passing reports whether the request is for a small block that only replaces others, and so is likely to die
// as they did. Those that outlive a loop pile up, and each raises the peak.
func (g *Group) passing(q *request) bool { return q.class == small && q.size <= g.smallFreed }

// sliverFor returns a short hole between large blocks, or nil. Those could make no use of it.
func (g *Group) sliverFor(q request) *ranges.Range {
	q.lowest, q.highest = large, large
	r := tighter(q.cache.freed.fit(&q), g.clean.fit(&q))
	if r == nil || r.Size > 2*g.heap.ordinaryPage || r.Next() != nil && g.mayMap(&q, r.Next().Bins()) {
		return nil
	}
	return r
}

// count notes that c has taken size bytes more.
func (g *Group) count(c *Cache, size uint64) {
	h := g.heap
	g.taken += size
	if classOf(size) == small {
		g.smallFreed -= min(g.smallFreed, size)
	}
	h.taken += size
	h.budget.allocated(size, h.taken)
	h.raiseQuota(c, size)
}

// giveBack frees a taken range that owner's stream uses until stamp.
func (g *Group) giveBack(r *ranges.Range, owner *Cache, stamp uint64) {
	g.taken -= r.Size
	g.heap.taken -= r.Size
	r.Stamp = stamp
	g.shelve(r, owner)
}

// shelve files a mapped range that is taken as owner's, or as clean.
func (g *Group) shelve(r *ranges.Range, owner *Cache) {
	if owner == nil || owner.fenceOf(r).Passed() || owner.fenceOf(r).Captured() {
		r.Stamp = 0
		g.file(&g.clean, r)
		return
	}
	g.file(&owner.freed, r)
	owner.notePending()
	if !owner.owning {
		owner.owning = true
		g.heap.owners = append(g.heap.owners, owner)
	}
}

// file also joins ranges of two classes that meet inside a page, which could otherwise never be seen to be idle.
func (g *Group) file(s *shelves, r *ranges.Range) {
	space := &g.heap.space
	for {
		r = space.Free(s.of(r.Class), r)
		if prev := r.Prev(); s.holds(prev) && g.pages.At(r.Offset).Addr < r.Offset {
			r = prev
		} else if !s.holds(r.Next()) || g.pages.At(r.End()).Addr == r.End() {
			return
		}
		r.Take()
		r.Class = max(r.Class, r.Next().Class)
		space.JoinNext(r)
	}
}

// An idlePage is one that a free range covers whole.
type idlePage struct {
	*pages.Page
	in    *ranges.Range
	group *Group
}

// highestIdle returns the highest idle page of at most so many bytes. Blocks prefer low addresses, so
// pages that are taken from the top drift down and together.
func (g *Group) highestIdle(s *shelves, most uint64) (highest idlePage) {
	for r := range s.atLeast(g.heap.granule) {
		if highest.Page != nil && r.Offset < highest.Addr {
			continue
		}
		for p := range g.pages.Backward(r.Offset, r.End()) {
			if p.Bytes <= most {
				highest = idlePage{p, r, g}
				break
			}
		}
	}
	return highest
}
