package heap

import (
	"cmp"
	"errors"
	"slices"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/pages"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// paged backs a heap with virtual memory. Live data never moves, but an idle page does: it is mapped at
// its new address at once, and unmapped at the old one when its fence has passed.
type paged struct {
	heap   *Heap
	memory driver.Memory
	probes *pages.Table
	pieces []*ranges.Range // scratch for build
}

// A vacated address has lost its page to a move, and is unmapped once its fence has passed.
type vacated struct {
	span  *ranges.Range
	fence fence.Fence
}

// NewPaged returns a heap on a device's virtual memory. It holds nothing, and never more than limit.
func NewPaged(memory driver.Memory, info driver.Info, limit uint64) *Heap {
	granule := info.Granularity
	h := &Heap{
		granule: granule, capacity: info.TotalBytes, limit: limit, ceiling: NoLimit,
		largestPage:  [...]uint64{tiny: granule, small: granule, large: 8 * granule, giant: 512 * granule},
		ordinaryPage: 8 * granule, giantFrom: 128 * granule, largestMovable: 512 * granule,
	}
	h.backing = &paged{heap: h, memory: memory, probes: pages.New(memory, granule, new(pages.Total))}
	return h
}

func (b *paged) newTable(total *pages.Total) *pages.Table {
	return pages.New(b.memory, b.heap.granule, total)
}

// wastes is never so, since the rest of the pages can be moved.
func (*paged) wastes(request, *ranges.Range) bool { return false }

func (*paged) releasesAtOnce() bool { return true }

// mayGrant does not take the driver's figure for a no: where the device shares the host's memory, that
// leaves out what the system can reclaim.
func (b *paged) mayGrant(bytes uint64) bool {
	return bytes <= b.freeBytes() || !errors.Is(b.probes.Probe(ranges.AlignUp(bytes, b.heap.granule)), driver.ErrOutOfMemory)
}

// freeBytes is the driver's figure. Without one, only a refusal will tell that the device is full.
func (b *paged) freeBytes() uint64 {
	free, err := b.memory.FreeBytes()
	if err != nil {
		return b.heap.capacity
	}
	return free
}

func (b *paged) grow(q request, round fence.Round) (*ranges.Range, error) {
	h, g := b.heap, q.cache.group
	if !g.mayTake(q.size) {
		return nil, ErrFull
	}
	// What fails to be given back stays out of use, and Trim reports it.
	_ = g.unmapVacated(round)
	defer func() { _ = g.releaseEmptySegments() }()
	w := g.bestWindow(&q)
	if w.first != nil && b.canFill(&q, w) {
		return b.build(q, w)
	}
	// That window may have taken up a large idle page of which it needs little. A bare one takes up none.
	if !b.canFill(&q, window{lacking: ranges.AlignUp(q.size, h.granule)}) {
		return nil, ErrFull
	}
	bare := g.homeOf(q.class).unmapped.FindAligned(ranges.AlignUp(q.size, h.granule), q.align)
	if bare == nil {
		_ = g.releaseEmptySegments()
		var err error
		if bare, err = g.addSegment(q); err != nil {
			return nil, err
		}
	}
	w, _ = g.windowAt(bare, &q)
	return b.build(q, w)
}

// canFill reports whether new and idle pages are enough for a window's gaps. To find out by trying would
// scatter the idle ones, and take all of a device that is too full anyway.
func (b *paged) canFill(q *request, w window) bool {
	g, lacking := q.cache.group, w.lacking
	if lacking <= g.room() && lacking <= b.freeBytes() {
		return true
	}
	deduct := func(from *Group, s *shelves) {
		for r := range s.atLeast(b.heap.granule) {
			for p := range from.pages.Within(r.Offset, r.End()) {
				if lacking == 0 {
					return
				} else if w.first == nil || p.End() <= w.addr || p.Addr >= w.addr+q.size {
					lacking -= min(lacking, p.Bytes)
				}
			}
		}
	}
	deduct(g, &q.cache.freed)
	for _, other := range b.heap.groups {
		deduct(other, &other.clean)
	}
	return lacking == 0 || lacking <= g.room() && b.mayGrant(lacking)
}

// build maps the window's gaps and takes it. After an error, what it mapped is idle.
func (b *paged) build(q request, w window) (*ranges.Range, error) {
	h, g, end := b.heap, q.cache.group, w.addr+q.size
	s := b.newSupply(q)
	// All of the window is taken first, so that none of its pages is moved to fill it.
	b.pieces = b.pieces[:0]
	for r := w.first; r != nil && r.Offset < end; r = r.Next() {
		from, to := max(r.Offset, w.addr), min(r.End(), end)
		if g.mayMap(&q, r.Bins()) {
			from, to = ranges.AlignDown(from, h.granule), r.End()
		} else {
			s.class = max(s.class, r.Class)
		}
		r = h.space.Carve(r, from, to-from)
		b.pieces = append(b.pieces, r)
	}
	for _, piece := range b.pieces {
		if g.pages.At(piece.Offset) != nil {
			continue
		}
		if err := s.fill(piece, ranges.AlignUp(end, h.granule)); err != nil {
			b.abandon(q.cache)
			return nil, err
		}
	}

	r := b.pieces[0]
	for range b.pieces[1:] {
		h.space.JoinNext(r)
	}
	r.Class = s.class
	if head := r; head.Offset < w.addr {
		r = h.space.Split(head, w.addr-head.Offset)
		g.shelve(head, q.cache)
	}
	if r.Size > q.size {
		g.shelve(h.space.Split(r, q.size), q.cache)
	}
	g.count(&q)
	return r, nil
}

func (b *paged) abandon(c *Cache) {
	for _, piece := range b.pieces {
		if c.group.pages.At(piece.Offset) == nil {
			c.group.vacate(piece)
		} else {
			c.group.shelve(piece, c)
		}
	}
}

func (b *paged) release(g *Group, round fence.Round) error {
	for r := range g.clean.atLeast(b.heap.granule) {
		for p := range g.pages.Backward(r.Offset, r.End()) {
			if err := (idlePage{p, r, g}).release(); err != nil {
				return err
			}
		}
	}
	return cmp.Or(g.unmapVacated(round), g.pages.ReleaseStrays(), b.probes.ReleaseStrays(), g.releaseEmptySegments())
}

func (b *paged) close(g *Group) error { return cmp.Or(g.pages.Close(nil), b.probes.Close(nil)) }

// release gives the driver a page that is clean. What lies below it keeps the record of its range.
func (idle idlePage) release() error {
	g := idle.group
	if err := g.pages.Unmap(idle.Page); err != nil {
		return err
	}
	g.vacate(g.heap.space.Carve(idle.in, idle.Addr, idle.Bytes))
	return nil
}

// unmap frees a taken range of one page. It stays taken after an error.
func (g *Group) unmap(r *ranges.Range) error {
	err := g.pages.Unmap(g.pages.At(r.Offset))
	if err == nil {
		g.vacate(r)
	}
	return err
}

func (g *Group) unmapVacated(round fence.Round) (first error) {
	g.vacated = slices.DeleteFunc(g.vacated, func(v vacated) bool {
		if !round.Passed(v.fence) {
			return false
		}
		err := g.unmap(v.span)
		first = cmp.Or(first, err)
		return err == nil
	})
	return first
}
