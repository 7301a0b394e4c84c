package heap

import (
	"cmp"
	"errors"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// A supply finds the pages for one request. Its class rises to the one that admits them all.
type supply struct {
	request
	heap  *Heap
	group *Group

	pageBytes uint64 // of new pages
	grantable uint64 // the largest page that the driver may not refuse
	// allowance is what the heap may hold before idle pages are preferred to new ones.
	allowance uint64
}

func (b *paged) newSupply(q request) supply {
	h := b.heap
	room := min(h.most(), h.held.Bytes+b.freeBytes())
	return supply{
		request: q, heap: h, group: q.cache.group, pageBytes: h.pageBytesFor(q, max(room, h.taken+q.size)), grantable: NoLimit,
		allowance: min(h.budget.allowance(h.taken+q.size), room),
	}
}

// fill maps an unmapped piece up to end, or to its own end, and cuts it down to what is mapped. The last
// page may reach further. The piece is left whole if nothing could be mapped.
func (s *supply) fill(piece *ranges.Range, end uint64) (err error) {
	addr := piece.Offset
	for end = min(end, piece.End()); addr < end && err == nil; {
		if err = s.place(piece, addr, end-addr); err == nil {
			page := s.group.pages.At(addr)
			for addr = page.End(); page.Bytes > s.heap.largestPage[s.class]; {
				s.class++
			}
		}
	}
	if piece.Offset < addr && addr < piece.End() {
		s.group.vacate(s.heap.space.Split(piece, addr-piece.Offset))
	}
	piece.Class = s.class
	return err
}

// place puts one page at addr, where so many bytes are needed. It is a new one within the allowance, or else an
// idle one. Failing that it is a new one after all, for which idle pages make way if they can.
func (s *supply) place(piece *ranges.Range, addr, needed uint64) error {
	space := piece.End() - addr
	for {
		bytes := s.newPageBytes(needed, space)
		if bytes == 0 || !s.allows(bytes) {
			idle := s.movable(min(space, s.heap.largestPage[s.highest], max(needed, s.heap.giantFrom)))
			if idle.Page != nil && !s.outgrown(idle, needed) {
				return s.move(piece, addr, idle)
			}
			if idle = cmp.Or(idle, s.immovable()); idle.Page != nil {
				if err := s.trade(idle); err != nil {
					return err
				}
				continue
			}
		}
		if bytes == 0 {
			return ErrFull
		}
		if err := s.group.pages.Create(addr, bytes); !errors.Is(err, driver.ErrOutOfMemory) {
			return err
		}
		s.grantable = ranges.AlignDown(bytes/2, s.heap.granule)
		s.allowance = min(s.allowance, s.heap.held.Bytes)
	}
}

func (s *supply) allows(bytes uint64) bool { return s.heap.held.Bytes+bytes <= s.allowance }

// newPageBytes is zero if there is no room for any. The last page of a block is cut to size, unless a whole
// one is within the allowance.
func (s *supply) newPageBytes(needed, space uint64) uint64 {
	whole := min(s.pageBytes, space, s.grantable, s.group.room())
	if whole <= s.heap.ordinaryPage && s.allows(whole) {
		return whole
	}
	return min(whole, needed)
}

// movable returns an idle page of at most so many bytes. A sated cache is given its own before clean ones.
func (s *supply) movable(most uint64) idlePage {
	first, second := &s.group.clean, &s.cache.freed
	if s.sated {
		first, second = second, first
	}
	if idle := s.group.highestIdle(first, most); idle.Page != nil {
		return idle
	}
	return s.group.highestIdle(second, most)
}

// move gives the piece an idle page, and its fence.
func (s *supply) move(piece *ranges.Range, addr uint64, idle idlePage) error {
	g := s.group
	if err := g.pages.Alias(addr, idle.Page); err != nil {
		return err
	}
	s.heap.budget.moved(idle.Bytes)
	last := s.cache.fenceOf(idle.in)
	if old := s.heap.space.Carve(idle.in, idle.Addr, idle.Bytes); !last.Passed() || g.unmap(old) != nil {
		g.vacated = append(g.vacated, vacated{old, last})
	}
	piece.Stamp = max(piece.Stamp, last.Seq)
	return nil
}

// outgrown reports whether a page is so small beside the new ones that to trade it now is cheaper than
// to move it again and again.
func (s *supply) outgrown(idle idlePage, needed uint64) bool {
	const ratio = 4
	return ratio*idle.Bytes <= min(s.pageBytes, s.grantable, needed) && s.group.clean.holds(idle.in)
}

// immovable returns a clean page, of any size and group, for a supply that has found none to move.
func (s *supply) immovable() (idle idlePage) {
	for _, g := range s.heap.groups {
		if idle = g.highestIdle(&g.clean, NoLimit); idle.Page != nil {
			break
		}
	}
	return idle
}

// trade gives the driver a clean page, to make way for new ones.
func (s *supply) trade(idle idlePage) error {
	s.heap.budget.moved(idle.Bytes)
	s.grantable = max(s.grantable, idle.Bytes)
	return idle.release()
}
