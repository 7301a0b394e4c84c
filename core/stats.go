package core

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Stats says where a pool's memory is. Reserved bytes are live, pending or cached.
type Stats struct {
	// LiveBytes is the device memory of blocks, buffers and arenas, as they were asked for.
	LiveBytes int
	// PeakLiveBytes is the most that was ever live.
	PeakLiveBytes int
	// PendingBytes is freed device memory whose work is not yet known to be over.
	PendingBytes int
	// CachedBytes is the rest of the reserved memory: idle, padding, or staging's.
	CachedBytes int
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
	return Stats{
		LiveBytes: int(live), PeakLiveBytes: int(peakLive),
		PendingBytes: pending, CachedBytes: idle - pending,
		ReservedBytes: int(usage.Reserved), PeakReservedBytes: int(usage.PeakReserved),
		PinnedBytes: int(pinned), PeakPinnedBytes: int(peakPinned), PinnedLiveBytes: int(pinnedLive),
		PageMoves: int(usage.Moves),
	}
}

// ResetPeaks lowers each peak to the present figure.
func (p Pool) ResetPeaks() error {
	l, err := p.enter()
	if err != nil {
		return err
	}
	defer l.leave()
	l.pool.live.ResetPeak()
	l.pool.heap.ResetPeak()
	l.pool.pinned.ResetPeak()
	return nil
}

// describeUse tells a user who is out of memory what holds it.
func (p *pool) describeUse() string {
	stats, limit, free := p.stats(), "none", "an unknown amount"
	if bytes := p.limit.Load(); bytes != 0 {
		limit = sized(int(bytes))
	}
	if bytes, err := p.device.FreeBytes(); err == nil {
		free = sized(bytes)
	}
	text := fmt.Sprintf("live %s, pending %s, reserved %s, limit %s; %s has %s free",
		sized(stats.LiveBytes), sized(stats.PendingBytes), sized(stats.ReservedBytes), limit, deviceName(p.info), free)

	const shown = 5
	var largest []string
	for _, h := range p.holders() {
		if len(largest) < shown {
			largest = append(largest, fmt.Sprintf("%s in %s (%d)", sized(h.bytes), h.name, h.count))
		}
	}
	if len(largest) > 0 {
		text += "; live memory is " + strings.Join(largest, ", ")
	}
	return text
}

// A holder is the live device memory of one label or kind.
type holder struct {
	name  string
	bytes uint64
	count int
}

// holders lists them largest first.
func (p *pool) holders() []holder {
	byName := map[string]holder{}
	add := func(kind, label string, bytes uint64) {
		if label != "" {
			kind = fmt.Sprintf("%q", label)
		}
		h := byName[kind]
		byName[kind] = holder{kind, h.bytes + bytes, h.count + 1}
	}
	p.blocks.Each(func(b rawBlock) { add("raw blocks", "", b.bytes) })
	seen := map[*allocation]bool{}
	p.eachBuffer(func(_ Buffer, a *allocation) {
		a.mu.Lock()
		defer a.mu.Unlock()
		if !seen[a] && a.pool == p && a.memory == MemoryDevice && a.block.Addr != 0 {
			seen[a] = true
			add("buffers", a.label, a.bytes)
		}
	})
	arenas.each(func(_ Arena, a *arena) {
		if a.pool == p && a.memory == MemoryDevice {
			add("arenas", a.label, uint64(a.info().CapacityBytes))
		}
	})
	return slices.SortedFunc(maps.Values(byName), func(a, b holder) int {
		return cmp.Or(cmp.Compare(b.bytes, a.bytes), cmp.Compare(a.name, b.name))
	})
}
