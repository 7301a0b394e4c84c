package heap

import (
	"iter"

	"github.com/gpupool/gpupool/core/internal/ranges"
)

// A live block keeps its pages from all other use. So blocks share a page only with those of their own
// class, and lie on no page that is much larger than they are. Every mapped range has a class, and an
// idle page changes its class where it lies, with no call to the driver.
type class = uint8

const (
	tiny  class = iota // blocks up to maxTiny
	small              // up to maxSmall
	large
	// giant is the class of the ranges that lie on pages too large for the others. Only very large blocks
	// use them, and fairly large ones if the heap is about to be trimmed.
	giant
	classes
)

// Middling blocks, those over maxSmall, are small while they pile up, and large once they only replace others.
const maxTiny, maxSmall, maxMiddling = 1 << 20, 4 << 20, 8 << 20

func middling(size uint64) bool { return maxSmall < size && size <= maxMiddling }

func classOf(size uint64) class {
	switch {
	case size <= maxTiny:
		return tiny
	case size <= maxSmall:
		return small
	}
	return large
}

// A request is for one range of a group.
type request struct {
	cache       *Cache
	size, align uint64
	// class is that of the blocks that will lie in the range. They may use the free ranges of the
	// classes from lowest to highest.
	class, lowest, highest class
	// sated keeps the cache to its own pages (quota.go).
	sated bool
	// lastResort accepts any range that fits. makeDo accepts one that the backing would rather trade.
	lastResort, makeDo bool
}

// request needs the heap's lock.
func (c *Cache) request(size, align uint64) request {
	k := classOf(size)
	q := request{cache: c, size: size, align: align, class: k, lowest: k, highest: k}
	switch h := c.heap; {
	case middling(size) && size > c.group.middlingFreed:
		q.class, q.lowest, q.highest = small, small, small
	case middling(size):
		q.lowest = small
	case k == large && (size >= h.giantFrom || h.budget.cycling && size > 2*h.ordinaryPage):
		q.highest = giant
	}
	return q
}

// anywhere is the request with no regard for classes.
func (q request) anywhere() request {
	q.lowest, q.highest, q.sated, q.lastResort = tiny, giant, false, true
	return q
}

func (q request) uses(k class) bool { return q.lowest <= k && k <= q.highest }

// shelves hold the free ranges of one kind, by class.
type shelves [classes]*ranges.Bins

// of makes a class's bins on first use, since they are large and most streams need few.
func (s *shelves) of(k class) *ranges.Bins {
	if s[k] == nil {
		s[k] = new(ranges.Bins)
	}
	return s[k]
}

func (s *shelves) holds(r *ranges.Range) bool {
	return r != nil && r.Bins() != nil && r.Bins() == s[r.Class]
}

func (s *shelves) each(yield func(*ranges.Bins) bool) {
	for _, bins := range s {
		if bins != nil && !yield(bins) {
			return
		}
	}
}

func (s *shelves) bytes() (bytes uint64) {
	for bins := range s.each {
		bytes += bins.Bytes()
	}
	return bytes
}

// atLeast is as ranges.Bins.AtLeast, one class after another.
func (s *shelves) atLeast(size uint64) iter.Seq[*ranges.Range] {
	return func(yield func(*ranges.Range) bool) {
		for bins := range s.each {
			for r := range bins.AtLeast(size) {
				if !yield(r) {
					return
				}
			}
		}
	}
}

// fit returns the range that suits the request best, or nil.
func (s *shelves) fit(q *request) (best *ranges.Range) {
	for _, bins := range s[q.lowest : q.highest+1] {
		if bins != nil {
			best = tighter(best, bins.FindAligned(q.size, q.align))
		}
	}
	return best
}

// tighter returns the smaller range, or the first. Either may be nil.
func tighter(a, b *ranges.Range) *ranges.Range {
	if a == nil || b != nil && b.Size < a.Size {
		return b
	}
	return a
}
