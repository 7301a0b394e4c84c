package core

import "sync/atomic"

// Stats says where a pool's memory is. Reserved bytes are live, pending or cached.
type Stats struct {
	// LiveBytes is the device memory of blocks, buffers and arenas, as they were asked for.
	LiveBytes int
	// PeakLiveBytes is the most that was ever live.
	PeakLiveBytes int
	// PendingBytes is freed device memory whose work is not yet known to be over.
	PendingBytes int
	// PeakPendingBytes is the most seen pending, by a call for statistics or when pages were mapped.
	PeakPendingBytes int
	// CachedBytes is the rest of the reserved memory: idle, padding, or staging's.
	CachedBytes int
	// PeakCachedBytes is the most seen cached, by a call for statistics or a trim.
	PeakCachedBytes int
	// ReservedBytes is the device memory that the pool holds.
	ReservedBytes int
	// PeakReservedBytes is the most that was ever reserved.
	PeakReservedBytes int
	// PinnedBytes is the page-locked host memory that the pool holds, staging's included.
	PinnedBytes int
	// PeakPinnedBytes is the most that was ever pinned.
	PeakPinnedBytes int
	// PinnedLiveBytes is the part of the pinned memory that is in buffers and arenas.
	PinnedLiveBytes int
	// PageMoves counts the idle pages that were mapped at a new address.
	PageMoves int
	// WaitsMade counts the waits that guards queued on streams.
	WaitsMade int
	// WaitsSaved counts the unfinished uses that guards had to follow, and that took no wait.
	WaitsSaved int
}

// Stats returns the pool's figures. It neither waits nor asks the driver how far streams are.
func (p Pool) Stats() (Stats, error) {
	l, err := p.enter()
	if err != nil {
		return Stats{}, err
	}
	defer l.leave()
	return l.pool.stats(), nil
}

func (p *pool) stats() Stats {
	live, peakLive := p.live.Read()
	pinnedLive, _ := p.pinnedLive.Read()
	pinned, peakPinned := p.pinned.Usage()
	usage := p.heap.Usage()
	idle := max(int(usage.Reserved)-int(live), 0)
	pending := min(int(usage.Pending), idle)
	made, saved := p.countWaits()
	return Stats{
		LiveBytes: int(live), PeakLiveBytes: int(peakLive),
		PendingBytes: pending, PeakPendingBytes: int(min(usage.PeakPending, usage.PeakReserved)),
		CachedBytes: idle - pending, PeakCachedBytes: p.notePeakCached(idle - pending),
		ReservedBytes: int(usage.Reserved), PeakReservedBytes: int(usage.PeakReserved),
		PinnedBytes: int(pinned), PeakPinnedBytes: int(peakPinned), PinnedLiveBytes: int(pinnedLive),
		PageMoves: int(usage.Moves), WaitsMade: made, WaitsSaved: saved,
	}
}

func (p *pool) notePeakCached(cached int) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.peakCached = max(p.peakCached, cached)
	return p.peakCached
}

// ResetPeaks lowers each peak to the present figure.
func (p Pool) ResetPeaks() error {
	l, err := p.enter()
	if err != nil {
		return err
	}
	defer l.leave()
	l.pool.live.ResetPeak()
	l.pool.heap.ResetPeaks()
	l.pool.pinned.ResetPeak()
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.pool.peakCached = 0
	return nil
}

// Available is the largest request that would succeed now, to within two pages. Freed memory that
// the request would have to wait for is left out.
func (p Pool) Available() (int, error) {
	l, err := p.enter()
	if err != nil {
		return 0, err
	}
	defer l.leave()
	free, err := l.pool.device.FreeBytes()
	if err != nil {
		return 0, classify(err)
	}
	l.pool.staging.evictAll()
	l.pool.heap.Gather()
	return int(l.pool.heap.Largest(free)), nil
}

// StreamStats is one stream's part of a pool's memory. Sizes count in steps of 256 bytes.
type StreamStats struct {
	// LiveBytes is the device memory that was allocated on the stream and is not freed, staging's included.
	LiveBytes int
	// PeakLiveBytes is the most that was ever live.
	PeakLiveBytes int
	// PendingBytes is what has been freed of that, and whose work is not yet known to be over.
	PendingBytes int
	// CachedBytes is the idle memory that the stream has at hand.
	CachedBytes int
	// PinnedBytes is the staging memory that the stream has at hand.
	PinnedBytes int
	// WaitsMade counts the waits that guards queued on the stream.
	WaitsMade int
	// WaitsSaved counts the unfinished uses that guards had to follow, and that took no wait.
	WaitsSaved int
}

// Stats returns the stream's figures. Memory allocated in a capture is the graph's, and not among them.
func (s Stream) Stats() (StreamStats, error) {
	entered, err := s.enter()
	if err != nil {
		return StreamStats{}, err
	}
	defer entered.leave()
	l := entered.base()
	usage := l.cache.Usage()
	stats := StreamStats{
		LiveBytes: int(usage.Taken), PeakLiveBytes: int(usage.PeakTaken),
		PendingBytes: int(usage.Pending), CachedBytes: int(usage.Cached),
		PinnedBytes: int(l.pool.staging.parkedBytes(l)),
	}
	stats.WaitsMade, stats.WaitsSaved = l.waits.read()
	return stats, nil
}

type waitCounts struct{ made, saved atomic.Int64 }

func (w *waitCounts) add(made, saved int) {
	if made != 0 {
		w.made.Add(int64(made))
	}
	if saved != 0 {
		w.saved.Add(int64(saved))
	}
}

func (w *waitCounts) read() (made, saved int) { return int(w.made.Load()), int(w.saved.Load()) }

func (p *pool) countWaits() (made, saved int) {
	var all waitCounts
	p.mu.Lock()
	defer p.mu.Unlock()
	all.add(p.waits.read())
	for _, l := range p.lanes.All() {
		all.add(l.waits.read())
	}
	return all.read()
}
