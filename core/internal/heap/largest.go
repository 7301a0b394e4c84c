package heap

import (
	"cmp"
	"slices"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Largest is a size that the group could supply to any stream with no wait, if the driver has so many bytes
// free. It takes nothing from any cache.
func (g *Group) Largest(driverFree uint64) uint64 {
	h := g.heap
	h.releaseLimbo(fence.NewRound())
	var free []extent
	tradesPages := h.backing.releasesAtOnce()
	round := fence.NewRound()
	for _, c := range h.allCaches() {
		free = g.appendInSlabs(free, c, round)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.promote(fence.NewRound(), nil)
	for r := range g.clean.atLeast(0) {
		free = append(free, extent{r.Offset, r.End()})
	}
	inPlace, inPages := uint64(0), ranges.AlignDown(min(g.room(), driverFree), h.granule)
	for _, e := range g.joined(free) {
		inPlace = max(inPlace, e.to-e.from)
		for p := range g.pages.Within(e.from, e.to) {
			if tradesPages {
				inPages += p.Bytes
			}
		}
	}
	return max(inPlace, inPages)
}

type extent struct{ from, to uint64 }

// appendInSlabs adds the free ranges of a cache's slabs that any stream could have.
func (g *Group) appendInSlabs(free []extent, c *Cache, round fence.Round) []extent {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.group != g || c.keptForGraph() {
		return free
	}
	if recent, stamp := c.free.Recent(); recent > 0 {
		round.Passed(fence.Fence{Line: c.line, Seq: stamp})
	}
	for r := range c.free.AtLeast(minShed) {
		if c.fenceOf(r).Passed() {
			free = append(free, extent{r.Offset, r.End()})
		}
	}
	return free
}

// joined merges the extents that meet in one segment.
func (g *Group) joined(all []extent) (joined []extent) {
	slices.SortFunc(all, func(a, b extent) int { return cmp.Compare(a.from, b.from) })
	for _, e := range all {
		if last := len(joined) - 1; last >= 0 && e.from <= joined[last].to && g.pages.SegmentAt(e.from) <= joined[last].from {
			joined[last].to = max(joined[last].to, e.to)
		} else {
			joined = append(joined, e)
		}
	}
	return joined
}
