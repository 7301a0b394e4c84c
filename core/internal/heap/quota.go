package heap

// What a framework's stream has freed reaches no other while the host runs ahead. If the stream also
// took clean memory whenever that fitted better, it would come to hold far more than it ever uses,
// and the others would have to grow the heap. So once they have had to, it keeps to its quota: the
// most that it has had in use. That is paid for in page moves, so it ends when the budget is overdrawn.
// The caller of these has the heap's lock.

// bloatShare says how far the heap has grown past the most that was taken, before streams keep to
// their quotas: an eighth. Where the device keeps up with the host, doing so would only move pages.
const bloatShare = 8

// raiseQuota notes that c is about to have size bytes more in use.
func (h *Heap) raiseQuota(c *Cache, size uint64) {
	if used := uint64(c.taken.Load()) + size; used > c.quota {
		h.quotas += used - c.quota
		c.quota = used
	}
}

// sated reports whether a request should make do with the pages that its cache has freed, even by moving them.
func (h *Heap) sated(q *request) bool {
	c, peak := q.cache, h.budget.peakTaken
	if min(q.size, h.quotas-c.quota) < h.ordinaryPage || c.freed.bytes() < h.ordinaryPage ||
		q.lastResort || !c.line.OfContext() || h.budget.overdrawn() || h.held.Bytes <= peak+peak/bloatShare {
		return false
	}
	used := uint64(c.taken.Load()) + q.size
	quota := max(c.quota, used)
	return used+c.freed.bytes() > quota+quota/tightShare
}
