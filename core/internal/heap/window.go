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
	consider := func(bins *ranges.Bins) {
		for r := range bins.All() {
			w, ok := g.windowAt(r, q)
			if ok && (w.lacking < best.lacking || w.lacking == best.lacking && w.addr < best.addr) {
				best = w
			}
		}
	}
	for k := q.lowest; k <= q.highest; k++ {
		for _, s := range [...]*shelves{&q.cache.freed, &g.clean} {
			if s[k] != nil {
				consider(s[k])
			}
		}
	}
	for i := range g.homes {
		if g.mayMap(q, &g.homes[i].unmapped) {
			consider(&g.homes[i].unmapped)
		}
	}
	return best
}

// mayMap reports whether the bins hold unmapped addresses that the request may use.
func (g *Group) mayMap(q *request, bins *ranges.Bins) bool {
	return bins == &g.homeOf(q.lowest).unmapped || bins == &g.homeOf(q.highest).unmapped
}

func (g *Group) windowAt(first *ranges.Range, q *request) (window, bool) {
	h := g.heap
	w := window{first: first, addr: ranges.AlignUp(first.Offset, q.align)}
	if w.addr >= first.End() {
		return w, false
	}
	end := w.addr + q.size
	for r := first; r != nil; r = r.Next() {
		switch {
		case g.mayMap(q, r.Bins()):
			w.lacking += min(r.End(), ranges.AlignUp(end, h.granule)) - max(r.Offset, ranges.AlignDown(w.addr, h.granule))
		case !q.uses(r.Class):
			return w, false
		case q.cache.freed.holds(r):
		case !g.clean.holds(r), q.sated && r.Size >= h.ordinaryPage:
			return w, false
		}
		if r.End() >= end {
			return w, true
		}
	}
	return w, false
}

// fitAcross is fit in a group with no unmapped addresses, where a lenient request may also join what its
// stream has freed to the clean range beside that.
func (g *Group) fitAcross(q request) *ranges.Range {
	if r := g.fit(&q); r != nil || !q.lenient {
		return r
	}
	w := g.bestWindow(&q)
	if w.first == nil {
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
	g.count(q.cache, q.size)
	return r
}
