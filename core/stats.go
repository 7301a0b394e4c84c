package core

import (
	"sync/atomic"

	"github.com/gpupool/gpupool/core/internal/roster"
)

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
	// CachedBytes is the rest of the reserved memory: idle, padding, staging's, or kept for a framework's stream.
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

// Stats returns the pool's figures. It asks the driver how far the streams with pending memory are, and does
// not wait. Its cost does not grow with the number of blocks, or of idle streams.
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
	usage := p.heap.Usage()
	pinned, peakPinned := p.pinned.ReservedAndPeak()
	idle := max(int(usage.Reserved)-int(live), 0)
	pending := min(int(usage.Pending), idle)
	waits := p.totalWaits()
	return Stats{
		LiveBytes: int(live), PeakLiveBytes: int(peakLive),
		PendingBytes: pending, PeakPendingBytes: int(min(usage.PeakPending, usage.PeakReserved)),
		CachedBytes: idle - pending, PeakCachedBytes: p.notePeakCached(idle - pending),
		ReservedBytes: int(usage.Reserved), PeakReservedBytes: int(usage.PeakReserved),
		PinnedBytes: int(pinned), PeakPinnedBytes: int(peakPinned), PinnedLiveBytes: int(pinnedLive),
		PageMoves: int(usage.Moves), WaitsMade: waits.made, WaitsSaved: waits.saved,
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
	l.pool.pinned.ResetPeaks()
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.pool.peakCached = 0
	return nil
}

// Available is a size of request that would succeed now on any stream, with no wait. It is the largest, but
// for parts of pages and what staging keeps at hand. It takes nothing from any stream.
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
	return int(l.pool.group.Largest(free)), nil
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
	waits := l.waits.read()
	stats.WaitsMade, stats.WaitsSaved = waits.made, waits.saved
	return stats, nil
}

type waitTally struct{ made, saved int }

// waitCounts are a lane's. The pool's tally takes them in when someone asks for it.
type waitCounts struct {
	made, saved atomic.Int64
	untallied   roster.Place[lane]
	tallied     waitTally // guarded by the pool's lock
}

func (w *waitCounts) read() waitTally { return waitTally{int(w.made.Load()), int(w.saved.Load())} }

func (l *lane) countWaits(made, saved int) {
	if made != 0 {
		l.waits.made.Add(int64(made))
	}
	if saved != 0 {
		l.waits.saved.Add(int64(saved))
	}
	l.pool.untallied.Add(&l.waits.untallied, l)
}

// tallyWaits needs the pool's lock.
func (p *pool) tallyWaits(l *lane) {
	now := l.waits.read()
	p.waits.made += now.made - l.waits.tallied.made
	p.waits.saved += now.saved - l.waits.tallied.saved
	l.waits.tallied = now
}

func (p *pool) totalWaits() waitTally {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.untallied.Drain {
		p.tallyWaits(l)
	}
	return p.waits
}
