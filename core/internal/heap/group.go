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
	// belowPeak is how far each class is below the most that it has taken since the last trim.
	belowPeak     [classes]uint64
	middlingFreed uint64 // the same, for middling blocks
	// overgrown is how far each class has grown the heap past its allowance since then.
	overgrown [classes]uint64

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

// mayTake reports whether the limits allow for so many bytes more in blocks.
func (g *Group) mayTake(size uint64) bool {
	return g.taken+size <= g.limit && g.heap.taken+size <= g.heap.most()
}

// room is how far the limits let the group grow.
func (g *Group) room() uint64 { return g.roomUnder(g.limit) }

func (g *Group) roomUnder(limit uint64) uint64 {
	h := g.heap
	return min(limit-min(limit, g.pages.Bytes()), h.most()-min(h.most(), h.held.Bytes))
}

// fit takes the mapped range that suits the request best, of those that its stream may use at once.
func (g *Group) fit(q *request) *ranges.Range {
	if g.taken+q.size > g.limit { // its regions may be over the limit
		return nil
	}
	c := q.cache
	own := c.freed.fit(q)
	best := tighter(own, g.clean.fit(q))
	if best != own && g.heap.sated(q) {
		best = own
	}
	if best == nil && q.highest < large && !g.heap.fewAddresses {
		best = g.sliverFor(*q)
	}
	if best == nil || q.class == large && g.heap.backing.wastes(*q, best) {
		return nil
	}
	return g.take(q, best)
}

// take carves the request from a free range that fits it.
func (g *Group) take(q *request, r *ranges.Range) *ranges.Range {
	g.count(q)
	return g.heap.space.Carve(r, ranges.AlignUp(r.Offset, q.align), q.size)
}

// replacesFreed reports whether a request of a smaller class only replaces blocks that have died, and so is likely to
// die as they did: those that outlive a loop pile up, and each raises the peak. It is so only close to that
// peak, which bounds what a wrong guess can cost.
func (g *Group) replacesFreed(q *request) bool {
	const nearShare = 24
	below := g.belowPeak[q.class]
	return q.class < large && q.size <= below && below <= g.heap.budget.peakTaken/nearShare
}

// sliverFor returns a short hole between the blocks of a larger class, which could make little use of it, or nil.
// It must be on the smallest pages, unless the block is likely to die soon.
func (g *Group) sliverFor(q request) *ranges.Range {
	q.lowest, q.highest = q.class+1, large
	r := tighter(q.cache.freed.fit(&q), g.clean.fit(&q))
	if r == nil || r.Size > 2*g.heap.ordinaryPage || r.Next() != nil && g.mayMap(&q, r.Next().Bins()) {
		return nil
	}
	if g.replacesFreed(&q) || g.pages.At(r.Offset).Bytes+g.pages.At(r.Offset+q.size-1).Bytes <= 2*g.heap.granule {
		return r
	}
	return nil
}

// belowPeakOf returns the count for a range of some size that holds blocks of a class.
func (g *Group) belowPeakOf(k class, size uint64) *uint64 {
	if k != tiny && middling(size) {
		return &g.middlingFreed
	}
	return &g.belowPeak[k]
}

// count notes that a request has been met.
func (g *Group) count(q *request) {
	h, size := g.heap, q.size
	g.taken += size
	below := g.belowPeakOf(q.class, size)
	*below -= min(*below, size)
	h.taken += size
	h.budget.allocated(size, h.taken)
	h.raiseQuota(q.cache, size)
}

// giveBack frees a taken range that held blocks of a class, and that owner's stream uses until stamp.
func (g *Group) giveBack(r *ranges.Range, k class, owner *Cache, stamp uint64) {
	*g.belowPeakOf(k, r.Size) += r.Size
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
	stamp := r.Stamp
	g.file(&owner.freed, r)
	owner.notePending()
	owner.oldest = min(owner.oldest, stamp)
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

// highestIdle returns an idle page of at most so many bytes: the highest, unless there are very many. Blocks
// prefer low addresses, so pages that are taken from the top drift down and together.
func (g *Group) highestIdle(s *shelves, most uint64) (highest idlePage) {
	const mostCompared = 256
	compared := 0
	for r := range s.atLeast(g.heap.granule) {
		if highest.Page != nil {
			if compared++; compared > mostCompared {
				break
			} else if g.pages.Rank(r.Offset) < g.pages.Rank(highest.Addr) {
				continue
			}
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
