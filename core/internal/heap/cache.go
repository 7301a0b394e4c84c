package heap

import (
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

const (
	// Slabs strand some memory, so only blocks up to maxSmall come from them. A stream that has met
	// other threads at the heap's lock this often takes blocks up to maxCrowded from them too.
	maxSmall, maxCrowded, crowdedAfter = 1 << 20, 4 << 20, 64
	// A new slab is a share of those that the stream has, so a stream with little holds little.
	minSlab, maxSlab, slabShare = 256 << 10, 32 << 20, 8
	// A cache keeps empty slabs while its free bytes are under minKept plus a share of its slabs.
	minKept, keptShare = 8 << 20, 4
)

// Cache is one stream's way into the heap.
//
// In a graph capture every block comes from a slab, and no slab goes back before Close, so the
// memory is reused only within that capture.
type Cache struct {
	heap    *Heap
	line    *fence.Timeline // nil for allocations that name no stream, which take only clean memory
	inGraph bool

	mu        sync.Mutex
	space     ranges.Space // a region per slab, whose Parent is the heap's range
	free      ranges.Bins
	slabBytes uint64
	closed    bool
	hoarding  atomic.Bool // it is among the heap's hoarders
	meetings  atomic.Int32
	// taken is the size of the blocks that the cache gave out, and that are not yet freed.
	taken, peakTaken atomic.Int64

	// The heap's lock guards these.
	freed  ranges.Bins
	quota  uint64 // see quota.go
	owning bool   // it is among the heap's owners
}

// NewCache returns a cache that stamps what it frees with line, or with nil, one for no stream.
// inGraph says that its stream lies in a capture.
func (h *Heap) NewCache(line *fence.Timeline, inGraph bool) *Cache {
	c := &Cache{heap: h, line: line, inGraph: inGraph}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.caches.Add(c)
	return c
}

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
	if c.small(size, align) {
		c.mu.Lock()
		r = c.space.Alloc(&c.free, size, align)
		c.mu.Unlock()
	} else {
		if !c.heap.mu.TryLock() {
			c.meet()
			c.heap.mu.Lock()
		}
		r = c.heap.fit(c, size, align)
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
	if !c.small(size, align) {
		r, err := h.obtain(c, size, size, align, round)
		return c.block(r), err
	}
	c.mu.Lock()
	usual := ranges.AlignDown(min(max(c.slabBytes/slabShare, minSlab), maxSlab), align)
	c.mu.Unlock()
	slab, err := h.obtain(c, size, max(size, usual), align, round)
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
	}
	return c.block(r), nil
}

func (c *Cache) small(size, align uint64) bool {
	size = max(size, align)
	return size <= maxSmall || size <= maxCrowded && c.crowded() || c.inGraph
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

func (c *Cache) freeSmall(r *ranges.Range, stamp uint64) {
	c.mu.Lock()
	r.Stamp = stamp
	if r = c.space.Free(&c.free, r); r.Whole() {
		c.slabEmptied(r)
	}
	c.mu.Unlock()
}

func (c *Cache) slabEmptied(r *ranges.Range) {
	switch {
	case c.pinnedByGraph():
	case c.closed || c.free.Bytes() > minKept+c.slabBytes/keptShare:
		c.surrender(r)
	case !c.hoarding.Load():
		c.hoarding.Store(true)
		c.heap.mu.Lock()
		c.heap.hoarders = append(c.heap.hoarders, c)
		c.heap.mu.Unlock()
	}
}

func (c *Cache) pinnedByGraph() bool { return c.inGraph && !c.closed }

// shed gives the heap every free range that pick accepts.
func (c *Cache) shed(pick func(*ranges.Range) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pinnedByGraph() {
		return
	}
	for r := range c.free.All() {
		if pick(r) {
			c.surrender(r)
		}
	}
}

// worthShedding leaves crumbs where they are: each range shed costs a walk over its slab.
func worthShedding(r *ranges.Range) bool { return r.Whole() || r.Size >= 32<<10 }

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
	h.giveBack(part, c, r.Stamp)
	c.slabBytes -= r.Size
	c.space.Drop(r)
	if c.closed && c.slabBytes == 0 {
		h.caches.Remove(c)
	}
}

// Close ends allocation from the cache. Blocks that are still live may be freed later.
func (c *Cache) Close() {
	c.mu.Lock()
	c.closed = true
	c.heap.mu.Lock()
	c.heap.quotas, c.quota = c.heap.quotas-c.quota, 0
	if c.slabBytes == 0 {
		c.heap.caches.Remove(c)
	}
	c.heap.mu.Unlock()
	c.mu.Unlock()
	c.shed(worthShedding)
	c.heap.pruneClosed()
}

// lastFreed is the fence after which all of the cache's freed ranges are clean.
func (c *Cache) lastFreed() (last fence.Fence) {
	for r := range c.freed.All() {
		if r.Stamp > last.Seq {
			last = c.fenceOf(r)
		}
	}
	return last
}
