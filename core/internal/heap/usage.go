package heap

import (
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Usage is the heap's figures, in bytes.
type Usage struct {
	Reserved, PeakReserved uint64
	// Pending has been freed, and is not yet known to be safe for every stream. Its peak is the most
	// seen by Usage, or when the heap had to grow.
	Pending, PeakPending uint64
	// Moves counts pages.
	Moves uint64
}

// Usage asks the driver about the streams that have work on freed memory. Its cost depends on nothing else.
func (h *Heap) Usage() Usage {
	h.releaseLimbo(fence.NewRound())
	pending := h.limbo.totalBytes() + h.tally()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.peakPending = max(h.peakPending, pending)
	return Usage{
		Reserved: h.held.Bytes, PeakReserved: h.held.PeakBytes,
		Pending: pending, PeakPending: h.peakPending, Moves: h.held.Moves,
	}
}

// pends reports whether what the cache frees counts as pending. A framework's does not: it is cached for its
// stream, as by the framework's own allocator, and to ask after it would take a context-wide event.
func (c *Cache) pends() bool { return c.line != nil && !c.line.OfContext() }

func (c *Cache) notePending() {
	if c.pends() {
		c.heap.unpassed.Add(&c.unpassed, c)
	}
}

// tally returns the pending bytes of all caches, and forgets the caches that have none.
func (h *Heap) tally() (pending uint64) {
	round := fence.NewRound()
	h.tallying.Lock()
	defer h.tallying.Unlock()
	for c := range h.unpassed.Drain {
		if bytes, _ := c.tally(round); bytes > 0 {
			pending += bytes
			c.notePending()
		}
	}
	return pending
}

// tally returns the size of the cache's free ranges, and how much of that is pending. They stop being so
// together, once the stream has passed the latest of them.
func (c *Cache) tally(round fence.Round) (pending, free uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.heap.mu.Lock()
	defer c.heap.mu.Unlock()
	if c.pends() {
		round.Passed(c.lastStampOf(c.eachBins))
	}
	for bins := range c.eachBins {
		free += bins.Bytes()
		switch recent, stamp := bins.Recent(); {
		case !c.pends():
		case fence.Fence{Line: c.line, Seq: stamp}.Passed():
			bins.Age()
		default:
			pending += recent
		}
	}
	return pending, free
}

// eachBins yields those of the slabs and of the freed ranges. It needs both locks.
func (c *Cache) eachBins(yield func(*ranges.Bins) bool) {
	if yield(&c.free) {
		c.freed.each(yield)
	}
}

// freedBytes is the size of the freed ranges that count as pending.
func (h *Heap) freedBytes() (bytes uint64) {
	for _, c := range h.owners {
		if c.pends() {
			bytes += c.freed.bytes()
		}
	}
	return bytes
}

// ResetPeaks lowers each peak to the present figure.
func (h *Heap) ResetPeaks() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.held.PeakBytes, h.peakPending = h.held.Bytes, 0
	for _, c := range h.caches.All() {
		c.peakTaken.Store(c.taken.Load())
	}
}

// CacheUsage is one stream's part of the heap, in bytes.
type CacheUsage struct{ Taken, PeakTaken, Pending, Cached uint64 }

// Usage is as Heap.Usage.
func (c *Cache) Usage() CacheUsage {
	c.heap.releaseLimbo(fence.NewRound())
	pending, free := c.tally(fence.NewRound())
	return CacheUsage{
		Taken: uint64(c.taken.Load()), PeakTaken: uint64(c.peakTaken.Load()),
		Pending: c.heap.limbo.bytesOf(c) + pending, Cached: free - pending,
	}
}

// Progress changes whenever a block is allocated, can be found again after a free, or stops being pending.
type Progress struct{ lent, waiting, pending uint64 }

// Progress calls no driver.
func (h *Heap) Progress() (p Progress) {
	returned := h.limbo.totalBytes()
	for w := range h.limbo.all {
		if !w.after.Passed() || !w.stamp.Passed() {
			p.waiting += w.block.span.Size
		}
	}
	for _, c := range h.allCaches() {
		c.mu.Lock()
		returned += c.free.Bytes()
		c.mu.Unlock()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	p.lent = h.taken - returned
	for _, c := range h.owners {
		for r := range c.freed.atLeast(0) {
			if !c.fenceOf(r).Passed() {
				p.pending += r.Size
			}
		}
	}
	return p
}
