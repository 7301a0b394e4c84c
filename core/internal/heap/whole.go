package heap

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/pages"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Regions is a source of memory that cannot be remapped.
type Regions struct {
	// Alloc returns an address that is a multiple of Align.
	Alloc func(bytes uint64) (addr uint64, err error)
	// Free waits for all work on the device, and keeps other threads from queueing more meanwhile.
	Free func(addr uint64) error
	// Idle reports whether the device has no work left, or has none within so long.
	Idle func(patience time.Duration) bool

	Align, Granule, Capacity uint64
}

// whole backs a heap with regions. While the device is idle, it trades those that are too small or far
// too large for one that fits, as far as the budget goes. On a busy device it can only add regions, and
// once they are many it rounds up, so that few more follow.
type whole struct {
	Regions
	heap *Heap
	// growing keeps threads that run short together from each adding a region. It comes before the heap's lock.
	growing sync.Mutex
	// releasing, likewise before it, keeps release from returning while another release has a region on its way back.
	releasing sync.Mutex
	largest   uint64    // of the regions so far
	released  [8]uint64 // the sizes of the regions last given back
}

// A region for several blocks is a share of what its group holds, since each costs up to a millisecond.
const minRegion, maxRegion, regionShare = 1 << 20, 16 << 20, 4

// NewWhole returns a heap on regions. It holds nothing, and never more than limit.
func NewWhole(regions Regions, limit uint64) *Heap {
	h := &Heap{
		granule: regions.Granule, capacity: regions.Capacity, limit: limit, ceiling: NoLimit,
		largestPage:  [...]uint64{tiny: maxRegion, small: maxRegion, large: NoLimit, giant: NoLimit},
		ordinaryPage: maxRegion, giantFrom: NoLimit,
	}
	h.backing = &whole{Regions: regions, heap: h}
	return h
}

func (b *whole) newTable(total *pages.Total) *pages.Table { return pages.New(nil, b.Granule, total) }

// mayGrant cannot find out without a Free.
func (*whole) mayGrant(uint64) bool { return true }

func (b *whole) unlocked(do func()) {
	b.heap.mu.Unlock()
	defer b.heap.mu.Lock()
	do()
}

// idle is Regions.Idle for a caller that has the heap's lock.
func (b *whole) idle(patience time.Duration) (idle bool) {
	b.unlocked(func() { idle = b.Idle(patience) })
	return idle
}

// spare is how much more than its peak the heap should hold at most.
func (b *whole) spare(size uint64) uint64 {
	const least, share = 32 << 20, 16
	peak := b.heap.budget.peakWith(b.heap.taken + size)
	return min(least+peak/share, (max(b.heap.most(), peak)-peak)/2)
}

// wastes is so if too much would lie unused in regions that cannot be given back. Only blocks that are
// alone in their regions keep that bounded, so those too large for a usual region share none. Where the heap
// has to make do, or has spent its budget, a block only keeps out of regions many times its size.
func (b *whole) wastes(q request, r *ranges.Range) bool {
	const closeShare, farRatio = 32, 32
	g := q.cache.group
	switch region, unused := g.pages.At(r.Offset).Bytes, r.Size-q.size; {
	case q.lastResort, region <= maxRegion:
		return false
	case q.makeDo, b.heap.budget.overdrawn():
		return region/farRatio > q.size
	case !r.Whole():
		return true
	case unused <= q.size/closeShare:
		return false
	default:
		for other := range g.clean.atLeast(maxTiny) {
			if !other.Whole() {
				unused += other.Size
			}
		}
		return unused > b.spare(q.size)
	}
}

func (b *whole) grow(q request, _ fence.Round) (*ranges.Range, error) {
	g := q.cache.group
	b.unlocked(b.growing.Lock)
	defer b.growing.Unlock()
	needed := ranges.AlignUp(q.size+q.align-min(q.align, b.Align), b.Granule)
	if !q.lastResort && g.mayTake(q.size) {
		q.makeDo = !b.makeWay(q, needed)
	}
	if !g.mayTake(q.size) {
		return nil, ErrFull
	}
	if r := g.fitAcross(q); r != nil { // also if another thread has added a region meanwhile
		return r, nil
	}
	limit := g.limit
	if q.cache.overflows {
		limit *= 2
	}
	for _, bytes := range slices.Compact([]uint64{b.regionBytes(q, needed), needed}) {
		if bytes > g.roomUnder(limit) {
			continue
		}
		r, err := b.add(q, bytes)
		switch {
		case errors.Is(err, driver.ErrOutOfMemory):
		case err != nil:
			return nil, err
		case !g.mayTake(q.size): // other threads have taken the room meanwhile
			return nil, ErrFull
		default:
			b.spend(q, bytes)
			return g.take(&q, r), nil
		}
	}
	return nil, ErrFull
}

// spend counts a new region against the budget if it takes the place of others, and the heap is not at a new
// peak. It costs far more if the trade was likely in vain: the region is like one that was just given back,
// or nothing else is live.
func (b *whole) spend(q request, bytes uint64) {
	h := b.heap
	switch {
	case h.taken+q.size > h.budget.peakTaken, b.released[0] == 0:
	case slices.Contains(b.released[:], bytes), h.taken < maxRegion && q.class == large:
		h.budget.wasted()
	default:
		h.budget.moved(bytes)
	}
}

// regionBytes is the size of a new region, for a block that needs so many bytes.
func (b *whole) regionBytes(q request, needed uint64) uint64 {
	h, g := b.heap, q.cache.group
	usual := floorPowerOfTwo(min(max(g.pages.Bytes()/regionShare, minRegion), maxRegion, g.limit/regionShare))
	if q.size < usual {
		// Programs repeat their sizes, so a multiple of this one is likely to be filled.
		return max(ranges.AlignUp(usual-usual%q.size, b.Granule), needed)
	}
	if peak := h.budget.peakWith(h.taken + q.size); q.makeDo && !q.cache.overflows && h.held.Bytes > peak+peak/2 && needed > b.largest {
		return floorPowerOfTwo(2*needed - 1)
	}
	return needed
}

// makeWay gives back idle regions until so many bytes more are not too much. It reports false if the device is
// too busy for that.
func (b *whole) makeWay(q request, bytes uint64) bool {
	h, g := b.heap, q.cache.group
	peak := h.budget.peakWith(h.taken + q.size)
	most := peak + b.spare(q.size)
	if h.budget.overdrawn() && slices.Contains(b.released[:], bytes) {
		most += peak // the workload goes back and forth between two shapes
	}
	// Another group's regions are of no help against this one's limit.
	enough := func(from *Group) bool {
		return h.held.Bytes+bytes <= min(most, h.most()) && (from != g || bytes <= g.room())
	}
	if enough(g) {
		return true
	}
	// A short wait may see the device finish, which matters if there is a region to give back and none to make do with.
	var patience time.Duration
	if g.clean.fit(&q) == nil && g.idleRegion() != nil {
		patience = time.Millisecond
	}
	busy := !b.idle(patience)
	if !busy {
		h.promote(fence.NewRound(), nil)
	}
	for _, other := range slices.Concat([]*Group{g}, h.groups) {
		for !busy && !enough(other) && other.idleRegion() != nil {
			if b.releaseRegion(other) != nil {
				break // the region stays in use, and Trim reports it
			}
			busy = !enough(g) && !b.idle(0)
		}
	}
	return !busy
}

// add returns the free range of a new region.
func (b *whole) add(q request, bytes uint64) (_ *ranges.Range, err error) {
	g := q.cache.group
	var addr uint64
	g.pages.Charge(bytes)
	b.unlocked(func() { addr, err = b.Alloc(bytes) })
	if err != nil {
		g.pages.Refund(bytes)
		return nil, err
	}
	b.largest = max(b.largest, bytes)
	return b.admit(g, addr, bytes, q.class), nil
}

func (b *whole) admit(g *Group, addr, bytes uint64, k class) *ranges.Range {
	g.pages.AddWhole(addr, bytes)
	r := b.heap.space.Add(addr, bytes)
	r.Class = k
	g.file(&g.clean, r)
	return r
}

// idleRegion returns a region that is all clean, smaller ones first, or nil.
func (g *Group) idleRegion() *ranges.Range {
	for r := range g.clean.atLeast(0) {
		if r.Whole() {
			return r
		}
	}
	return nil
}

// releaseRegion gives the driver the group's idleRegion.
func (b *whole) releaseRegion(g *Group) (err error) {
	r := g.idleRegion()
	addr, bytes, k := r.Offset, r.Size, r.Class
	b.heap.space.Drop(r)
	g.pages.RemoveWhole(addr) // now, since the driver may hand the address out again at once
	b.unlocked(func() { err = b.Free(addr) })
	if err != nil {
		b.admit(g, addr, bytes, k)
		return err
	}
	g.pages.Refund(bytes)
	copy(b.released[1:], b.released[:])
	b.released[0] = bytes
	return nil
}

func (b *whole) release(g *Group, _ fence.Round) (err error) {
	b.unlocked(b.releasing.Lock)
	defer b.releasing.Unlock()
	for err == nil && g.idleRegion() != nil {
		err = b.releaseRegion(g)
	}
	return err
}

func (b *whole) releasesAtOnce() bool { return b.Idle(0) }

func (b *whole) close(g *Group) error { return g.pages.Close(b.Free) }
