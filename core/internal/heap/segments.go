package heap

import (
	"cmp"
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// A home is the segments in which new pages are mapped for some classes. Large blocks have a home to
// themselves, so that a small block that outlives them does not split the hole that they leave.
type home struct {
	segments []*ranges.Range // the lowest range of each
	unmapped ranges.Bins
	bytes    uint64
}

func (g *Group) homeOf(k class) *home {
	if k < large {
		return &g.homes[0]
	}
	return &g.homes[1]
}

// homeAt returns the home whose segments have an address.
func (g *Group) homeAt(addr uint64) *home {
	base := g.pages.SegmentAt(addr)
	if slices.ContainsFunc(g.homes[0].segments, func(first *ranges.Range) bool { return first.Offset == base }) {
		return &g.homes[0]
	}
	return &g.homes[1]
}

// addSegment returns the one range of a new segment that can hold the request.
func (g *Group) addSegment(q request) (*ranges.Range, error) {
	h, home := g.heap, g.homeOf(q.class)
	needed := ranges.AlignUp(q.size+q.align-min(q.align, h.granule), h.granule)
	for bytes := g.segmentBytes(q, needed); ; bytes = min(bytes/2, g.segmentBytes(q, needed)) {
		bytes = max(ranges.AlignDown(bytes, h.granule), needed)
		addr, err := g.pages.Reserve(bytes)
		switch {
		case err == nil:
			first := h.space.Free(&home.unmapped, h.space.Add(addr, bytes))
			home.segments, home.bytes = append(home.segments, first), home.bytes+bytes
			return first, nil
		case !errors.Is(err, driver.ErrOutOfMemory):
			return nil, err
		case bytes == needed:
			return nil, ErrNoAddresses
		}
		h.fewAddresses = true
	}
}

// segmentBytes is generous while addresses cost nothing, since a block grows where it lies for as long as there
// are some after it. Once they are few it is not, since one live block keeps all of its segment.
func (g *Group) segmentBytes(q request, needed uint64) uint64 {
	const usualBytes, smallShare, blocksPerSegment, leastGranules = 64 << 30, 8, 4, 16
	h, held, fair := g.heap, g.homeOf(q.class).bytes, fairAddressBytes()
	if h.fewAddresses = h.fewAddresses || fair < needed; h.fewAddresses {
		return max(needed+needed/8, held/4, leastGranules*h.granule)
	}
	usual := uint64(usualBytes)
	if q.class < large {
		usual /= smallShare
	}
	return min(max(usual, held, blocksPerSegment*needed), fair)
}

// fairAddressBytes keeps a segment from taking the addresses that the rest of the process needs under ulimit -v.
func fairAddressBytes() uint64 {
	const share = 32
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_AS, &limit) // it fails only for an unknown resource
	return limit.Cur / share
}

// releaseEmptySegments gives back those that have no page.
func (g *Group) releaseEmptySegments() (first error) {
	for i := range g.homes {
		home := &g.homes[i]
		home.segments = slices.DeleteFunc(home.segments, func(r *ranges.Range) bool {
			if r.Bins() != &home.unmapped || !r.Whole() {
				return false
			}
			if err := g.pages.Unreserve(r.Offset); err != nil {
				first = cmp.Or(first, err)
				return false
			}
			home.bytes -= r.Size
			g.heap.space.Drop(r)
			return true
		})
	}
	return first
}

// vacate files a taken range that has no page.
func (g *Group) vacate(r *ranges.Range) {
	r.Stamp = 0
	g.heap.space.Free(&g.homeAt(r.Offset).unmapped, r)
}
