package core

import (
	"github.com/tidwall/btree"

	"github.com/gpupool/gpupool/core/internal/fence"
)

// A staleMap tells where in an arena earlier work may still be under way, for the next buffer
// there to follow.
type staleMap struct {
	byEnd   btree.Map[uint64, staleRange] // disjoint
	pruneAt int
}

type staleRange struct {
	from, to uint64
	after    fence.Set // never changed, as the parts of a range share it
}

// mark notes work in a range that is no longer anyone's.
func (m *staleMap) mark(from, to uint64, after fence.Set) {
	if after = m.take(from, to).Union(after); after.Passed() {
		return
	}
	if m.byEnd.Len() > m.pruneAt {
		for _, s := range m.byEnd.Values() {
			if s.after.Passed() {
				m.byEnd.Delete(s.to)
			}
		}
		const fewest = 64
		m.pruneAt = 2*m.byEnd.Len() + fewest
	}
	m.byEnd.Set(to, staleRange{from, to, after})
}

// take returns the work in a range, and forgets it there.
func (m *staleMap) take(from, to uint64) (earlier fence.Set) {
	for {
		var s staleRange
		m.byEnd.Ascend(from+1, func(_ uint64, first staleRange) bool {
			s = first
			return false
		})
		if s.to == 0 || s.from >= to {
			return earlier
		}
		earlier = earlier.Union(s.after)
		if s.to > to {
			m.byEnd.Set(s.to, staleRange{to, s.to, s.after})
		} else {
			m.byEnd.Delete(s.to)
		}
		if s.from < from {
			m.byEnd.Set(from, staleRange{s.from, from, s.after})
		}
	}
}

// all covers the work on all that no open buffer owns.
func (m *staleMap) all() (all fence.Set) {
	for _, s := range m.byEnd.Scan {
		all = all.Union(s.after)
	}
	return all
}

// replaceAll has every range follow one fence, which follows all.
func (m *staleMap) replaceAll(f fence.Fence) {
	m.byEnd.Clear()
	m.mark(0, ^uint64(0), fence.Set{f})
}
