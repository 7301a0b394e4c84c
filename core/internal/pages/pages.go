// Package pages keeps segments of addresses, and the physical pages behind them. It decides nothing,
// and is not safe for concurrent use.
//
// A page is any multiple of the driver's granularity, and lies at any such multiple. Memory that
// was allocated whole is a segment with one page, which cannot move.
package pages

import (
	"cmp"
	"errors"
	"iter"
	"slices"

	"github.com/gpupool/gpupool/core/driver"
)

// Page is a piece of physical memory at one address.
type Page struct {
	Addr, Bytes uint64
	frame       *frame // nil if it was allocated whole
}

// End is the first address past the page.
func (p *Page) End() uint64 { return p.Addr + p.Bytes }

// A frame is the physical memory itself. During a move it is behind several pages.
type frame struct {
	handle driver.Page
	bytes  uint64
	pages  int
}

type segment struct {
	addr, bytes uint64
	rank        uint64  // of its first address
	slots       []*Page // one for each granule, up to the last that is mapped
	whole       *Page
}

// Total sums the tables that share it.
type Total struct {
	Bytes, PeakBytes uint64
	Moves            uint64
}

// Table knows which page is where. Every call either succeeds or changes no page.
type Table struct {
	memory  driver.Memory
	granule uint64
	total   *Total

	segments []*segment // by address
	strays   []*frame   // that the driver refused to take back
	bytes    uint64
	ranked   uint64 // the addresses of all segments so far
}

// New returns a Table with no segment.
func New(memory driver.Memory, granule uint64, total *Total) *Table {
	return &Table{memory: memory, granule: granule, total: total}
}

// Bytes is the physical memory held.
func (t *Table) Bytes() uint64 { return t.bytes }

// At returns the page that covers an address, or nil.
func (t *Table) At(addr uint64) *Page {
	i, found := t.search(addr)
	if !found {
		return nil
	}
	s := t.segments[i]
	if slot := (addr - s.addr) / t.granule; slot < uint64(len(s.slots)) {
		return s.slots[slot]
	}
	return s.whole
}

// SegmentAt returns the start of the segment that has an address, or else the address.
func (t *Table) SegmentAt(addr uint64) uint64 {
	if i, found := t.search(addr); found {
		return t.segments[i].addr
	}
	return addr
}

// Rank orders the addresses of the segments as if each lay above the one before. The system may put them
// anywhere, and a choice that followed the addresses themselves would differ from run to run.
func (t *Table) Rank(addr uint64) uint64 {
	i, _ := t.search(addr)
	return t.segments[i].rank + addr - t.segments[i].addr
}

// Within yields the pages that lie wholly between two addresses, lowest first, up to the first gap.
func (t *Table) Within(from, to uint64) iter.Seq[*Page] {
	return func(yield func(*Page) bool) {
		for addr := from; addr < to; {
			p := t.At(addr)
			if p == nil {
				return
			}
			if addr = p.End(); p.Addr >= from && addr <= to && !yield(p) {
				return
			}
		}
	}
}

// Backward is Within, highest first.
func (t *Table) Backward(from, to uint64) iter.Seq[*Page] {
	return func(yield func(*Page) bool) {
		for addr := to; addr > from; {
			p := t.At(addr - 1)
			if p == nil {
				return
			}
			if addr = p.Addr; addr >= from && p.End() <= to && !yield(p) {
				return
			}
		}
	}
}

func (t *Table) search(addr uint64) (index int, found bool) {
	return slices.BinarySearchFunc(t.segments, addr, func(s *segment, addr uint64) int {
		if addr-s.addr < s.bytes {
			return 0
		}
		return cmp.Compare(s.addr, addr)
	})
}

func (t *Table) add(s *segment) {
	s.rank, t.ranked = t.ranked, t.ranked+s.bytes
	i, _ := t.search(s.addr)
	t.segments = slices.Insert(t.segments, i, s)
}

// Reserve adds a segment with no page.
func (t *Table) Reserve(bytes uint64) (addr uint64, err error) {
	if addr, err = t.memory.Reserve(bytes, t.granule); err == nil {
		t.add(&segment{addr: addr, bytes: bytes})
	}
	return addr, err
}

// Unreserve gives back a segment that has no page.
func (t *Table) Unreserve(addr uint64) error {
	i, _ := t.search(addr)
	err := t.memory.Unreserve(addr, t.segments[i].bytes)
	if err == nil {
		t.segments = slices.Delete(t.segments, i, i+1)
	}
	return err
}

// Create maps a new page at addr.
func (t *Table) Create(addr, bytes uint64) error {
	f, err := t.newFrame(bytes)
	if err != nil {
		return err
	}
	if err := t.mapFrame(addr, f); err != nil {
		return errors.Join(err, t.release(f))
	}
	t.total.PeakBytes = max(t.total.PeakBytes, t.total.Bytes)
	return nil
}

// Probe finds out whether the driver would create so many bytes more.
func (t *Table) Probe(bytes uint64) error {
	f, err := t.newFrame(bytes)
	if err == nil {
		_ = t.release(f) // ReleaseStrays tries again, and reports
	}
	return err
}

// Alias maps a page's memory at addr too. A move ends with Unmap(from).
func (t *Table) Alias(addr uint64, from *Page) error {
	err := t.mapFrame(addr, from.frame)
	if err == nil {
		t.total.Moves++
	}
	return err
}

// Unmap frees a page's address, and with its last address the memory.
func (t *Table) Unmap(p *Page) error {
	if err := t.memory.Unmap(p.Addr, p.Bytes); err != nil {
		return err
	}
	t.fill(p, nil)
	if p.frame.pages--; p.frame.pages == 0 {
		_ = t.release(p.frame) // ReleaseStrays tries again, and reports
	}
	return nil
}

// ReleaseStrays gives back the memory that the driver refused to take before.
func (t *Table) ReleaseStrays() (first error) {
	strays := t.strays
	t.strays = nil
	for _, f := range strays {
		first = cmp.Or(first, t.release(f))
	}
	return first
}

// Close gives back all that it can, with freeWhole for what was allocated whole. It may be called
// again after an error.
func (t *Table) Close(freeWhole func(addr uint64) error) (first error) {
	for _, s := range slices.Backward(t.segments) {
		first = cmp.Or(first, t.closeSegment(s, freeWhole))
	}
	return cmp.Or(first, t.ReleaseStrays())
}

func (t *Table) closeSegment(s *segment, freeWhole func(addr uint64) error) (first error) {
	if s.whole != nil {
		if first = freeWhole(s.addr); first == nil {
			t.RemoveWhole(s.addr)
			t.Refund(s.bytes)
		}
		return first
	}
	for slot := 0; slot < len(s.slots); slot++ {
		if p := s.slots[slot]; p != nil {
			first = cmp.Or(first, t.Unmap(p))
			slot += int(p.Bytes/t.granule) - 1
		}
	}
	if first != nil {
		return first
	}
	return t.Unreserve(s.addr)
}

func (t *Table) newFrame(bytes uint64) (*frame, error) {
	handle, err := t.memory.CreatePage(bytes)
	if err != nil {
		return nil, err
	}
	t.Charge(bytes)
	return &frame{handle: handle, bytes: bytes}, nil
}

func (t *Table) mapFrame(addr uint64, f *frame) error {
	if err := t.memory.Map(addr, f.bytes, f.handle); err != nil {
		return err
	}
	f.pages++
	p := &Page{addr, f.bytes, f}
	t.fill(p, p)
	return nil
}

// fill sets the slots of a page's addresses.
func (t *Table) fill(at, with *Page) {
	i, _ := t.search(at.Addr)
	s := t.segments[i]
	from, to := int((at.Addr-s.addr)/t.granule), int((at.End()-s.addr)/t.granule)
	if to > len(s.slots) {
		s.slots = slices.Grow(s.slots, to-len(s.slots))[:to]
	}
	for slot := from; slot < to; slot++ {
		s.slots[slot] = with
	}
}

func (t *Table) release(f *frame) error {
	err := t.memory.ReleasePage(f.handle)
	if err == nil {
		t.Refund(f.bytes)
	} else {
		t.strays = append(t.strays, f)
	}
	return err
}

// The driver is slow to allocate and free whole memory, so the owner of a table does that itself,
// without its lock. The bytes are charged before, and refunded after, so no limit is passed meanwhile.

// Charge counts memory as held.
func (t *Table) Charge(bytes uint64) {
	t.bytes += bytes
	t.total.Bytes += bytes
}

// Refund undoes Charge.
func (t *Table) Refund(bytes uint64) {
	t.bytes -= bytes
	t.total.Bytes -= bytes
}

// AddWhole adds a segment that was allocated whole, and has been charged.
func (t *Table) AddWhole(addr, bytes uint64) {
	t.add(&segment{addr: addr, bytes: bytes, whole: &Page{Addr: addr, Bytes: bytes}})
	t.total.PeakBytes = max(t.total.PeakBytes, t.total.Bytes)
}

// RemoveWhole undoes AddWhole.
func (t *Table) RemoveWhole(addr uint64) {
	i, _ := t.search(addr)
	t.segments = slices.Delete(t.segments, i, i+1)
}
