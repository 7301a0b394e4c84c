package heap

import (
	"errors"
	"fmt"

	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Check reports a broken invariant. Nothing else may be using the heap.
func (h *Heap) Check() error {
	var errs []error
	for _, c := range h.allCaches() {
		errs = append(errs, c.free.Check())
	}
	for _, g := range h.groups {
		errs = append(errs, g.check())
	}
	if h.held.Bytes > h.limit {
		errs = append(errs, fmt.Errorf("%d bytes are reserved under a limit of %d", h.held.Bytes, h.limit))
	}
	return errors.Join(errs...)
}

func (g *Group) check() error {
	var errs []error
	complain := func(r *ranges.Range, what string) {
		errs = append(errs, fmt.Errorf("range %#x+%#x %s", r.Offset, r.Size, what))
	}
	var free uint64
	checkShelves := func(s *shelves) {
		free += s.bytes()
		for bins := range s.each {
			errs = append(errs, bins.Check())
		}
		for r := range s.atLeast(0) {
			switch first := g.pages.At(r.Offset); {
			case !s.holds(r):
				complain(r, "is filed under another class")
			case first == nil || g.pages.At(r.End()-1) == nil:
				complain(r, "is free to use and has no page")
			case s.holds(r.Prev()) && first.Addr < r.Offset:
				complain(r, "shares a page with a free range of another class")
			case s == &g.clean && r.Stamp != 0:
				complain(r, "is clean and has a stamp")
			}
		}
	}
	checkShelves(&g.clean)
	for _, c := range g.heap.owners {
		if c.group == g {
			checkShelves(&c.freed)
		}
	}
	for i := range g.homes {
		errs = append(errs, g.homes[i].unmapped.Check())
		for r := range g.homes[i].unmapped.All() {
			if r.Stamp != 0 || g.pages.At(r.Offset) != nil || g.pages.At(r.End()-1) != nil {
				complain(r, "is unmapped and has a stamp or a page")
			}
		}
	}
	if reserved := g.pages.Bytes(); g.taken+free > reserved || g.taken > g.limit || reserved/2 > g.limit {
		errs = append(errs, fmt.Errorf("%d bytes are taken and %d free, of %d reserved under a limit of %d", g.taken, free, reserved, g.limit))
	}
	return errors.Join(errs...)
}
