package heap

import (
	"errors"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// obtain takes a range for a request that missed: of wanted bytes, or of as few as it asks for if that
// saves the heap from growing.
func (h *Heap) obtain(q request, wanted uint64, round fence.Round) (*ranges.Range, error) {
	g, ample := q.cache.group, q
	ample.size = wanted
	h.mu.Lock()
	r := g.fitOrConvert(ample, false)
	h.mu.Unlock()
	if r != nil {
		return r, nil
	}
	h.sweepHoarders()
	inLimbo := h.limbo.totalBytes()

	h.mu.Lock()
	defer h.mu.Unlock()
	// A cache can use its own freed ranges as they are, but only clean pages can go back to the driver.
	unasked := q.cache
	if !g.mayGrowBy(q.size) {
		unasked = nil
	}
	h.promote(round, unasked)
	for try := ample; try.size > q.size; try.size = ranges.AlignDown(try.size/2, q.align) {
		if r := g.fit(&try); r != nil {
			return r, nil
		}
	}
	if r := g.fitOrConvert(q, true); r != nil {
		return r, nil
	}
	h.peakPending = max(h.peakPending, inLimbo+h.freedBytes())
	ample.sated = h.sated(&q)
	allowed := max(h.held.Bytes, h.budget.allowance(h.taken+wanted))
	r, err := h.backing.grow(ample, round)
	g.overgrown[q.class] += max(h.held.Bytes, allowed) - allowed
	if errors.Is(err, ErrFull) && ample != q {
		r, err = h.backing.grow(q, round)
	}
	if !errors.Is(err, ErrFull) {
		return r, err
	}
	last := q.anywhere()
	if r = g.fit(&last); r != nil {
		return r, nil
	}
	return h.backing.grow(last, round)
}

// mayGrowBy reports whether new pages for a block of that size are within the allowance and the limits.
func (g *Group) mayGrowBy(size uint64) bool {
	h := g.heap
	return size <= g.room() && h.held.Bytes+size <= h.budget.allowance(h.taken+size)
}

// fitOrConvert is fit, if need be after converting idle pages of other classes, from the smallest ranges
// first. asked says that the cache's freed ranges have been found to be pending.
func (g *Group) fitOrConvert(q request, asked bool) *ranges.Range {
	h := g.heap
	if r := g.fit(&q); r != nil || q.class < large && (h.fewAddresses || g.mayGrowBy(q.size)) {
		return r
	}
	// Smaller blocks get a large page if they are likely to die soon, or if it cannot be traded for small ones.
	own, clean := h.largestPage[q.class], h.largestPage[q.class]
	if g.replacesFreed(&q) {
		own, clean = max(own, h.ordinaryPage), max(clean, h.ordinaryPage)
	} else if asked && q.class == small {
		own = max(own, h.ordinaryPage)
	}
	if asked && g.doubling(&q) {
		own = max(own, h.largestMovable)
	}
	if r := g.convertUntilFit(&q.cache.freed, own, q); r != nil || h.sated(&q) {
		return r
	}
	return g.convertUntilFit(&g.clean, clean, q)
}

// doubling reports whether the host is so far ahead that the request's class is rebuilding the heap beside
// pending pages which are too large for it.
func (g *Group) doubling(q *request) bool {
	const farShare = 32
	allowance := g.heap.budget.allowance(g.heap.taken + q.size)
	return min(g.overgrown[q.class], max(g.heap.held.Bytes, allowance)-allowance) > allowance/farShare
}

func (g *Group) convertUntilFit(s *shelves, largestPage uint64, q request) *ranges.Range {
	for k, bins := range s {
		if bins == nil || q.uses(class(k)) {
			continue
		}
		for r := range bins.AtLeast(g.heap.granule) {
			if g.convert(s, r, largestPage, q) {
				if r := g.fit(&q); r != nil {
					return r
				}
			}
		}
	}
	return nil
}

// convert gives the request's class the lowest run of idle pages in r that are small enough, and reports whether
// there was one. Smaller blocks get no more of it than the request needs.
func (g *Group) convert(s *shelves, r *ranges.Range, largestPage uint64, q request) bool {
	var from, bytes uint64
	for p := range g.pages.Within(r.Offset, r.End()) {
		if p.Bytes > largestPage {
			if bytes > 0 {
				break
			}
			continue
		}
		if bytes == 0 {
			from = p.Addr
		}
		if bytes += p.Bytes; q.class < large && bytes >= q.size {
			break
		}
	}
	if bytes == 0 {
		return false
	}
	run := g.heap.space.Carve(r, from, bytes)
	run.Class = q.class
	g.file(s, run)
	return true
}
