package heap

import (
	"iter"
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
	"github.com/gpupool/gpupool/core/internal/roster"
)

const (
	// Slabs strand some memory, so only tiny blocks come from them. A stream that has met other
	// threads at the heap's lock this often takes blocks up to maxCrowded from them too.
	maxCrowded, crowdedAfter = 4 << 20, 64
	// A stream's slabs double up to usualSlab, and are then a share of those that it has. So a
	// stream with little holds little.
	usualSlab, maxSlab, slabShare = 256 << 10, 32 << 20, 8
	// A cache keeps empty slabs while its free bytes are under minKept plus a share of its slabs.
	minKept, keptShare = 8 << 20, 4
	// A free range under minShed stays in its slab until memory is short: to shed one costs a walk over the slab.
	minShed = 16 << 10
)

// Slabs says which of a cache's blocks come from slabs.
type Slabs uint8

const (
	// ForTinyBlocks spares most allocations the heap's lock.
	ForTinyBlocks Slabs = iota
	// ForNone suits a cache that all threads share anyway.
	ForNone
	// ForAll is for a graph capture. No slab goes back before Close, so the memory is reused only within it.
	ForAll
)

// Cache is one stream's way into a group.
type Cache struct {
	heap      *Heap
	group     *Group
	line      *fence.Timeline // nil for allocations that name no stream, which take only clean memory
	slabs     Slabs
	overflows bool

	hoarding, unpassed roster.Place[Cache]
	inLimbo            uint64 // guarded by limbo's lock

	mu        sync.Mutex
	space     ranges.Space // a region per slab, whose Parent is the heap's range
	free      ranges.Bins
	slabBytes uint64
	closed    bool
	meetings  atomic.Int32
	// taken is the size of the blocks that the cache gave out, and that are not yet freed.
	taken, peakTaken atomic.Int64

	// The heap's lock guards these.
	freed  shelves
	oldest uint64 // no stamp among them is older
	quota  uint64 // see quota.go
	owning bool   // it is among the heap's owners
}

// NewCache returns a cache that stamps what it frees with line, or with nil, one for no stream.
func (g *Group) NewCache(line *fence.Timeline, slabs Slabs) *Cache {
	h := g.heap
	c := &Cache{heap: h, group: g, line: line, slabs: slabs}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.caches.Add(c)
	return c
}

// NewOverflow returns a cache for blocks that are within the group's limit, but have regions in their way: those
// are partly in use, or the device is too busy to take them back. It lets the regions reach twice the limit.
func (g *Group) NewOverflow() *Cache {
	c := g.NewCache(nil, ForNone)
	c.overflows = true
	return c
}

// Heap is the one that takes the cache's blocks back.
func (c *Cache) Heap() *Heap { return c.heap }

// Alloc returns a block that the cache's stream may use at once. size is a positive multiple of
// ranges.Unit. It does not wait, and fails with ErrFull where it would have to.
func (c *Cache) Alloc(size, align uint64) (Block, error) {
	if b, ok := c.Reuse(size, align); ok {
		return b, nil
	}
	return c.allocSlow(size, align)
}

// Reuse is the fast path of Alloc: one lock, and no driver. It is safe even beside Close.
func (c *Cache) Reuse(size, align uint64) (Block, bool) {
	var r *ranges.Range
	if c.fromSlab(size, align) {
		c.mu.Lock()
		r = c.space.Alloc(&c.free, size, align)
		c.mu.Unlock()
	} else {
		if !c.heap.mu.TryLock() {
			c.meet()
			c.heap.mu.Lock()
		}
		q := c.request(size, align)
		r = c.group.fit(&q)
		c.heap.mu.Unlock()
	}
	return c.block(r), r != nil
}

func (c *Cache) allocSlow(size, align uint64) (Block, error) {
	h, round := c.heap, fence.NewRound()
	if h.releaseLimbo(round) {
		if b, ok := c.Reuse(size, align); ok {
			return b, nil
		}
	}
	q := c.lockedRequest(size, align)
	if !c.fromSlab(size, align) {
		r, err := h.obtain(q, size, round)
		return c.block(r), err
	}
	c.mu.Lock()
	usual := ranges.AlignDown(min(max(c.slabBytes/slabShare, min(c.slabBytes, usualSlab), 2*minShed), maxSlab), align)
	c.mu.Unlock()
	// Programs repeat their sizes, so a multiple of this one is likely to be filled.
	slab, err := h.obtain(q, max(size, usual-usual%ranges.AlignUp(size, align)), round)
	if err != nil {
		return Block{}, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.slabBytes += slab.Size
	r := c.space.Add(slab.Offset, slab.Size)
	r.Stamp, r.Nested, r.Parent = slab.Stamp, true, slab
	if size < r.Size {
		c.space.Free(&c.free, c.space.Split(r, size))
		c.notePending()
	}
	return c.block(r), nil
}

func (c *Cache) lockedRequest(size, align uint64) request {
	c.heap.mu.Lock()
	defer c.heap.mu.Unlock()
	return c.request(size, align)
}

func (c *Cache) fromSlab(size, align uint64) bool {
	if c.slabs != ForTinyBlocks {
		return c.slabs == ForAll
	}
	size = max(size, align)
	return size <= maxTiny || size <= maxCrowded && c.crowded()
}

func (c *Cache) crowded() bool { return c.meetings.Load() >= crowdedAfter }

func (c *Cache) meet() {
	if !c.crowded() {
		c.meetings.Add(1)
	}
}

func (c *Cache) fenceOf(r *ranges.Range) fence.Fence {
	if r.Stamp == 0 {
		return fence.Fence{}
	}
	return fence.Fence{Line: c.line, Seq: r.Stamp}
}

func (c *Cache) block(r *ranges.Range) Block {
	if r == nil {
		return Block{}
	}
	if taken := c.taken.Add(int64(r.Size)); taken > c.peakTaken.Load() {
		c.peakTaken.Store(taken)
	}
	return Block{r, c}
}

func (c *Cache) freeInSlab(r *ranges.Range, stamp uint64) {
	c.mu.Lock()
	r.Stamp = stamp
	r = c.space.Free(&c.free, r)
	c.notePending()
	switch {
	case c.keptForGraph():
	case r.Whole() && (c.closed || r.Size < minShed || c.free.Bytes() > minKept+c.slabBytes/keptShare):
		c.surrender(r)
	case r.Whole() || c.mostlyFree():
		c.heap.hoarders.Add(&c.hoarding, c)
	}
	c.mu.Unlock()
}

func (c *Cache) keptForGraph() bool { return c.slabs == ForAll && !c.closed }

// mostlyFree is so after a burst that has left survivors, and seldom in steady use, where a stream soon refills
// the holes in its slabs.
func (c *Cache) mostlyFree() bool { return c.free.Bytes() > maxTiny+c.slabBytes/2 }

// shed gives the heap the free ranges of at least so many bytes. Unless it is to give all, it keeps the
// holes that its stream is likely to refill.
func (c *Cache) shed(least uint64, all bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.keptForGraph() {
		return
	}
	all = all || c.mostlyFree()
	for r := range c.free.AtLeast(least) {
		if all || r.Whole() {
			c.surrender(r)
		}
	}
}

// surrender gives a free range to the heap. What lies on either side becomes a slab of its own.
func (c *Cache) surrender(r *ranges.Range) {
	h := c.heap
	h.mu.Lock()
	defer h.mu.Unlock()
	part := r.Parent
	if r.Prev() != nil {
		part = h.space.Split(part, r.Offset-part.Offset)
	}
	if r.Next() != nil {
		above := h.space.Split(part, r.Size)
		for next := r.Next(); next != nil; next = next.Next() {
			next.Parent = above
		}
	}
	c.group.giveBack(part, tiny, c, r.Stamp)
	c.slabBytes -= r.Size
	c.space.Drop(r)
	c.forgetIfEmpty()
}

// forgetIfEmpty needs both locks.
func (c *Cache) forgetIfEmpty() {
	if c.closed && c.slabBytes == 0 {
		c.heap.caches.Remove(c)
		c.heap.hoarders.Remove(&c.hoarding)
	}
}

// Close ends allocation from the cache. Blocks that are still live may be freed later.
func (c *Cache) Close() {
	c.mu.Lock()
	c.closed = true
	c.heap.mu.Lock()
	c.heap.quotas, c.quota = c.heap.quotas-c.quota, 0
	c.forgetIfEmpty()
	c.heap.mu.Unlock()
	for r := range c.free.All() {
		if r.Whole() || r.Size >= minShed {
			c.surrender(r)
		}
	}
	c.mu.Unlock()
	c.heap.pruneClosed()
}

// lastFreed is the fence after which all of the cache's freed ranges are clean.
func (c *Cache) lastFreed() (last fence.Fence) {
	for r := range c.freed.atLeast(0) {
		if r.Stamp > last.Seq {
			last = c.fenceOf(r)
		}
	}
	return last
}

// lastStampOf is a fence that is no earlier than any pending range of the bins. It takes constant time.
func (c *Cache) lastStampOf(all iter.Seq[*ranges.Bins]) fence.Fence {
	last := fence.Fence{Line: c.line}
	for bins := range all {
		if recent, stamp := bins.Recent(); recent > 0 {
			last.Seq = max(last.Seq, stamp)
		}
	}
	return last
}
