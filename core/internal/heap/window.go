package heap

import (
	"math"

	"github.com/gpupool/gpupool/core/internal/ranges"
)

// A window is a run of adjacent free ranges that can hold a request once its gaps are mapped.
type window struct {
	first   *ranges.Range
	addr    uint64
	lacking uint64 // the size of the gaps
}

// bestWindow returns the one that lacks the least, and of those the lowest. Its first is nil if there is none.
func (g *Group) bestWindow(q *request) window {
	best := window{lacking: math.MaxUint64}
	g.eachSeam(q, func(seam *ranges.Range) {
		for r := seam; r != nil && g.usable(q, r) && seam.Offset-r.Offset < q.size+r.Size; r = r.Prev() {
			w, ok := g.windowAt(r, q)
			if ok && (w.lacking < best.lacking || w.lacking == best.lacking && g.pages.Rank(w.addr) < g.pages.Rank(best.addr)) {
				best = w
			}
		}
	})
	return best
}

// eachSeam visits the ranges that a window must include, unless it lies in clean ranges alone: fit finds those
// of one class. Of a great many freed ranges it visits only some. A last resort visits every free range.
func (g *Group) eachSeam(q *request, visit func(*ranges.Range)) {
	const mostFreed = 256
	visitSome := func(bins *ranges.Bins, most int) {
		for r := range bins.All() {
			if most--; most < 0 && !q.lastResort {
				return
			}
			visit(r)
		}
	}
	for i := range g.homes {
		visitSome(&g.homes[i].unmapped, math.MaxInt)
	}
	for k := q.lowest; k <= q.highest; k++ {
		if bins := q.cache.freed[k]; bins != nil {
			visitSome(bins, mostFreed)
		}
		if bins := g.clean[k]; bins != nil && (k == giant || q.lastResort) {
			visitSome(bins, math.MaxInt)
		}
	}
}

// usable reports whether a range can be part of the request's window.
func (g *Group) usable(q *request, r *ranges.Range) bool {
	if g.mayMap(q, r.Bins()) {
		return true
	}
	return q.uses(r.Class) && (q.cache.freed.holds(r) || g.clean.holds(r) && (!q.sated || r.Size < g.heap.ordinaryPage))
}

// mayMap reports whether the bins hold unmapped addresses that the request may use.
func (g *Group) mayMap(q *request, bins *ranges.Bins) bool {
	return bins == &g.homeOf(q.class).unmapped || q.lastResort && (bins == &g.homes[0].unmapped || bins == &g.homes[1].unmapped)
}

func (g *Group) windowAt(first *ranges.Range, q *request) (window, bool) {
	h := g.heap
	w := window{first: first, addr: ranges.AlignUp(first.Offset, q.align)}
	if w.addr >= first.End() {
		return w, false
	}
	end := w.addr + q.size
	for r := first; r != nil && g.usable(q, r); r = r.Next() {
		if g.mayMap(q, r.Bins()) {
			w.lacking += min(r.End(), ranges.AlignUp(end, h.granule)) - max(r.Offset, ranges.AlignDown(w.addr, h.granule))
		}
		if r.End() >= end {
			return w, true
		}
	}
	return w, false
}

// fitAcross is fit in a group with no unmapped addresses, where a request that makes do may also join what its
// stream has freed to the clean range beside that.
func (g *Group) fitAcross(q request) *ranges.Range {
	if r := g.fit(&q); r != nil || !q.makeDo && !q.lastResort {
		return r
	}
	w := g.bestWindow(&q)
	if w.first == nil || q.class == large && g.heap.backing.wastes(q, w.first) {
		return nil
	}
	space, end := &g.heap.space, w.addr+q.size
	r := space.Carve(w.first, w.addr, min(w.first.End(), end)-w.addr)
	for r.End() < end {
		next := r.Next()
		r.Class = max(r.Class, next.Class)
		space.Carve(next, next.Offset, min(next.End(), end)-next.Offset)
		space.JoinNext(r)
	}
	g.count(&q)
	return r
}
