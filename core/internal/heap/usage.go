package heap

import "github.com/gpupool/gpupool/core/internal/ranges"

// Usage is the heap's figures, in bytes.
type Usage struct {
	Reserved, PeakReserved uint64
	// Pending has been freed, and is not yet known to be safe for every stream. Its peak is the most
	// seen by Usage, or when the heap had to map pages.
	Pending, PeakPending uint64
	// Moves counts pages.
	Moves uint64
}

// Usage calls no driver.
func (h *Heap) Usage() Usage {
	pending := h.limbo.pendingBytes(nil)
	for _, c := range h.allCaches() {
		c.mu.Lock()
		pending += c.pendingBytes(&c.free)
		c.mu.Unlock()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	pending += h.pendingBytes()
	h.peakPending = max(h.peakPending, pending)
	return Usage{
		Reserved: h.pages.Bytes(), PeakReserved: h.pages.PeakBytes,
		Pending: pending, PeakPending: h.peakPending, Moves: h.pages.Moves,
	}
}

// Lent is the size of the blocks that are out. It falls only once Alloc can find a freed block.
func (h *Heap) Lent() uint64 {
	returned := h.limbo.totalBytes()
	for _, c := range h.allCaches() {
		c.mu.Lock()
		returned += c.free.Bytes()
		c.mu.Unlock()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.taken - returned
}

// pendingBytes counts the heap's own freed ranges.
func (h *Heap) pendingBytes() (bytes uint64) {
	for _, c := range h.owners {
		bytes += c.pendingBytes(&c.freed)
	}
	return bytes
}

func (c *Cache) pendingBytes(bins *ranges.Bins) (bytes uint64) {
	for r := range bins.All() {
		if !c.fenceOf(r).Passed() {
			bytes += r.Size
		}
	}
	return bytes
}

// ResetPeaks lowers each peak to the present figure.
func (h *Heap) ResetPeaks() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.pages.PeakBytes, h.peakPending = h.pages.Bytes(), 0
	for _, c := range h.caches.All() {
		c.peakTaken.Store(c.taken.Load())
	}
}

// CacheUsage is one stream's part of the heap, in bytes.
type CacheUsage struct{ Taken, PeakTaken, Pending, Cached uint64 }

// Usage calls no driver.
func (c *Cache) Usage() CacheUsage {
	inLimbo := c.heap.limbo.pendingBytes(c)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.heap.mu.Lock()
	defer c.heap.mu.Unlock()
	pending := c.pendingBytes(&c.free) + c.pendingBytes(&c.freed)
	return CacheUsage{
		Taken: uint64(c.taken.Load()), PeakTaken: uint64(c.peakTaken.Load()),
		Pending: inLimbo + pending, Cached: c.free.Bytes() + c.freed.Bytes() - pending,
	}
}

// Largest is a size that the heap can supply, if the device has that many bytes free. It falls
// short of the very largest by under two pages, and by what is in limbo. Gather first.
func (h *Heap) Largest(deviceFree uint64) uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	inPages := ranges.AlignDown(min(h.most()-h.pages.Bytes(), deviceFree), h.pageBytes)
	var inPlace uint64
	count := func(bins *ranges.Bins) {
		for r := range bins.All() {
			inPlace = max(inPlace, r.Size)
			if from, to := ranges.AlignUp(r.Offset, h.pageBytes), ranges.AlignDown(r.End(), h.pageBytes); from < to {
				inPages += to - from
			}
		}
	}
	count(&h.clean)
	for _, c := range h.owners {
		count(&c.freed)
	}
	return max(inPages, inPlace)
}
