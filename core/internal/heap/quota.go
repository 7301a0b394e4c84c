package heap

// What a framework's stream has freed reaches no other while the host runs ahead. If the stream also
// took clean memory whenever that fitted better, it would come to hold far more than it ever uses,
// and the others would have to grow the heap. So once they have had to, it keeps to its quota: the
// most that it has had in use. The caller of these has the heap's lock.

// bloatShare says how far the heap has grown past the most that was taken, before streams keep to
// their quotas: an eighth. Where the device keeps up with the host, doing so would only move pages.
const bloatShare = 8

// count notes that c has taken size bytes more.
func (h *Heap) count(c *Cache, size uint64) {
	h.taken += size
	h.peakTaken = max(h.peakTaken, h.taken)
	if used := uint64(c.taken.Load()) + size; used > c.quota {
		h.quotas += used - c.quota
		c.quota = used
	}
}

// sated reports whether c should make do with the pages that it has freed, even by moving them.
func (h *Heap) sated(c *Cache, size uint64) bool {
	if min(size, c.freed.Bytes(), h.quotas-c.quota) < h.pageBytes || !c.line.OfContext() ||
		h.pages.Bytes() <= h.peakTaken+h.peakTaken/bloatShare {
		return false
	}
	used := uint64(c.taken.Load()) + size
	quota := max(c.quota, used)
	return used+c.freed.Bytes() > quota+quota/headroomShare
}
