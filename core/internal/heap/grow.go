package heap

import (
	"cmp"
	"errors"
	"math"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// headroomShare lets the heap grow this far past the most that was ever taken before it moves
// pages rather than create them: a seventieth.
const headroomShare = 70

// obtain takes wanted bytes for c, or just size if that saves mapping a page.
func (h *Heap) obtain(c *Cache, size, wanted, align uint64, round fence.Round) (*ranges.Range, error) {
	h.mu.Lock()
	r := h.fit(c, wanted, align)
	h.mu.Unlock()
	if r != nil {
		return r, nil
	}
	h.sweepHoarders()
	pending := h.limbo.totalBytes()

	h.mu.Lock()
	defer h.mu.Unlock()
	h.promote(round, c)
	for try := wanted; ; try = max(ranges.AlignDown(try/2, align), size) {
		if r := h.fit(c, try, align); r != nil {
			return r, nil
		}
		if try == size {
			break
		}
	}
	h.peakPending = max(h.peakPending, pending+h.pendingBytes())
	_, _ = h.unmapVacated(round), h.releaseStubs() // what fails stays out of use, and Trim reports it
	sated := h.sated(c, size)
	r, err := h.grow(c, wanted, align, sated)
	if errors.Is(err, ErrFull) && (wanted > size || sated) {
		return h.grow(c, size, align, false)
	}
	return r, err
}

// A window is a run of adjacent free ranges that can hold a request once its gaps are mapped.
type window struct {
	first *ranges.Range
	addr  uint64
	pages uint64 // to map
}

// grow builds a range out of the window that lacks the fewest pages. A sated cache is given
// its own pages before clean ones.
func (h *Heap) grow(c *Cache, size, align uint64, sated bool) (*ranges.Range, error) {
	if ranges.Padded(size, align) > h.addressBytes || h.taken+size > min(h.most(), h.totalBytes) {
		return nil, ErrFull
	}
	if h.first == nil {
		base, err := h.pages.Reserve(h.addressBytes)
		if err != nil {
			return nil, err
		}
		h.first = h.space.Free(&h.unmapped, h.space.Add(base, h.addressBytes))
	}
	best := window{pages: math.MaxUint64}
	for _, bins := range [...]*ranges.Bins{&c.freed, &h.clean, &h.unmapped} {
		for r := range bins.All() {
			w, ok := h.windowAt(c, r, size, align, sated)
			if ok && (w.pages < best.pages || w.pages == best.pages && w.addr < best.addr) {
				best = w
			}
		}
	}
	if best.first == nil || h.hopeless(size, best.pages) {
		return nil, ErrFull
	}
	r, err := h.build(c, best, size, sated)
	if errors.Is(err, driver.ErrOutOfMemory) {
		err = ErrFull
	}
	return r, err
}

// hopeless keeps a large request from taking all of a device that is too full for it anyway.
func (h *Heap) hopeless(size, pages uint64) bool {
	const worthAsking = 16 // pages, beside which the question costs nothing
	if pages < worthAsking || h.taken+size <= h.pages.Bytes() {
		return false
	}
	free, err := h.memory.FreeBytes()
	return err == nil && h.taken+size > h.pages.Bytes()+free
}

func (h *Heap) windowAt(c *Cache, first *ranges.Range, size, align uint64, sated bool) (window, bool) {
	w := window{first: first, addr: ranges.AlignUp(first.Offset, align)}
	if w.addr >= first.End() {
		return w, false
	}
	for r := first; r != nil; r = r.Next() {
		if r.Bins() == &h.unmapped {
			from, to := h.overlap(r, w.addr, size)
			w.pages += (to - from) / h.pageBytes
		} else if (r.Bins() != &h.clean || sated && r.Size >= h.pageBytes) && r.Bins() != &c.freed {
			break
		}
		if r.End() >= w.addr+size {
			return w, true
		}
	}
	return w, false
}

// overlap is the part of r that a request covers: in whole pages, if r is unmapped.
func (h *Heap) overlap(r *ranges.Range, addr, size uint64) (from, to uint64) {
	from, to = addr, addr+size
	if r.Bins() == &h.unmapped {
		from, to = ranges.AlignDown(from, h.pageBytes), ranges.AlignUp(to, h.pageBytes)
	}
	return max(from, r.Offset), min(to, r.End())
}

// build maps the window's gaps and takes it. After an error, what it mapped is idle.
func (h *Heap) build(c *Cache, w window, size uint64, sated bool) (*ranges.Range, error) {
	// All of the window is taken first, so that none of its pages is moved to fill it.
	h.pieces = h.pieces[:0]
	for r := w.first; r != nil && r.Offset < w.addr+size; r = r.Next() {
		from, to := h.overlap(r, w.addr, size)
		r = h.space.Carve(r, from, to-from)
		h.pieces = append(h.pieces, r)
	}
	allowance := max(h.peakTaken, h.taken+size)
	allowance += allowance / headroomShare

	for _, piece := range h.pieces {
		if h.isMapped(piece) {
			continue
		}
		for addr := piece.Offset; addr < piece.End(); addr += h.pageBytes {
			stamp, err := h.supply(c, addr, allowance, sated)
			short := errors.Is(err, driver.ErrOutOfMemory) || errors.Is(err, ErrFull) && h.ceiling < ranges.AlignDown(h.limit, h.pageBytes)
			if short && h.endWithStub(piece, addr, w.addr+size) {
				break
			}
			if err != nil {
				if addr > piece.Offset {
					rest := h.space.Split(piece, addr-piece.Offset)
					rest.Stamp = 0
					h.space.Free(&h.unmapped, rest)
				}
				h.abandon(c)
				return nil, err
			}
			piece.Stamp = max(piece.Stamp, stamp)
		}
	}

	r := h.pieces[0]
	for range h.pieces[1:] {
		h.space.JoinNext(r)
	}
	if head := r; head.Offset < w.addr {
		r = h.space.Split(head, w.addr-head.Offset)
		h.shelve(head, c)
	}
	if r.Size > size {
		h.shelve(h.space.Split(r, size), c)
	}
	h.count(c, size)
	return r, nil
}

func (h *Heap) isMapped(r *ranges.Range) bool {
	return h.pages.Mapped(ranges.AlignDown(r.Offset, h.pageBytes))
}

func (h *Heap) abandon(c *Cache) {
	for _, piece := range h.pieces {
		if h.isMapped(piece) {
			h.shelve(piece, c)
		} else {
			h.space.Free(&h.unmapped, piece)
		}
	}
}

// supply puts a page at addr, and returns the stamp that it carries on c's stream.
func (h *Heap) supply(c *Cache, addr, allowance uint64, sated bool) (uint64, error) {
	grown := h.pages.Bytes() + h.pageBytes
	idle := h.idlePage(&h.clean)
	if idle == nil || sated {
		idle = cmp.Or(h.idlePage(&c.freed), idle)
	}
	if grown <= h.most() && (grown <= allowance || idle == nil) {
		err := h.pages.Create(addr, h.pageBytes)
		if idle == nil || !errors.Is(err, driver.ErrOutOfMemory) {
			return 0, err
		}
	}
	if idle == nil {
		return 0, ErrFull
	}
	from := ranges.AlignDown(idle.End(), h.pageBytes) - h.pageBytes
	if err := h.pages.Alias(addr, from); err != nil {
		return 0, err
	}
	last := c.fenceOf(idle)
	if old := h.space.Carve(idle, from, h.pageBytes); !last.Passed() || h.unmap(old) != nil {
		h.vacated = append(h.vacated, vacated{old, last})
	}
	return last.Seq, nil
}

// idlePage returns the highest range of bins that covers a whole page, or nil. Windows prefer low
// addresses, so pages drift down and together.
func (h *Heap) idlePage(bins *ranges.Bins) (highest *ranges.Range) {
	for r := range bins.AtLeast(h.pageBytes) {
		if ranges.AlignUp(r.Offset, h.pageBytes)+h.pageBytes <= r.End() && (highest == nil || r.Offset > highest.Offset) {
			highest = r
		}
	}
	return highest
}

// unmap frees a taken range of one page. It stays taken after an error.
func (h *Heap) unmap(r *ranges.Range) error {
	if err := h.pages.Unmap(r.Offset); err != nil {
		return err
	}
	r.Stamp = 0
	h.space.Free(&h.unmapped, r)
	return nil
}
