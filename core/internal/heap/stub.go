package heap

import (
	"cmp"
	"slices"

	"github.com/gpupool/gpupool/core/internal/ranges"
)

// A device, or a ceiling, that leaves less than a page may still have enough for the request. The
// heap then ends the window with a stub: a short page. The rest of that page's addresses stay taken,
// so a stub never counts as an idle page, and never moves.

// endWithStub maps what piece lacks from addr to end, if that is less than a page, and cuts piece
// down to match. It reports whether it did.
func (h *Heap) endWithStub(piece *ranges.Range, addr, end uint64) bool {
	bytes := ranges.AlignUp(end-addr, h.granularity)
	if bytes >= h.pageBytes || h.pages.Bytes()+bytes > h.most() || h.pages.Create(addr, bytes) != nil {
		return false
	}
	h.stubs = append(h.stubs, h.space.Split(piece, addr+bytes-piece.Offset))
	return true
}

// releaseStubs gives the driver those that are clean.
func (h *Heap) releaseStubs() (first error) {
	h.stubs = slices.DeleteFunc(h.stubs, func(rest *ranges.Range) bool {
		addr, r := ranges.AlignDown(rest.Offset, h.pageBytes), rest.Prev()
		if r.Bins() != &h.clean || r.Offset > addr {
			return false
		}
		if err := h.pages.Unmap(addr); err != nil {
			first = cmp.Or(first, err)
			return false
		}
		r = h.space.Carve(r, addr, rest.Offset-addr)
		h.space.JoinNext(r)
		r.Stamp = 0
		h.space.Free(&h.unmapped, r)
		return true
	})
	return first
}
