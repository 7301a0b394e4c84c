package core

import (
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/handle"
	"github.com/gpupool/gpupool/core/internal/heap"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// A holding is memory that the pool gave to a buffer or an arena, and counts as live.
type holding struct {
	heap.Block
	bytes  uint64
	memory Memory
	shard  handle.Shard // of the lane that allocated it, which it may outlive
}

// allocLive allocates, by the ladder if need be.
func (l *lane) allocLive(bytes uint64, memory Memory, label string) (holding, error) {
	return l.allocLiveAligned(bytes, ranges.Unit, memory, label)
}

func (l *lane) allocLiveAligned(bytes, align uint64, memory Memory, label string) (holding, error) {
	var err error
	h := holding{bytes: bytes, memory: memory, shard: l.shard()}
	switch {
	case bytes == 0:
		return h, nil
	case memory == MemoryPinned:
		h.Block, err = l.allocPinned(bytes, align)
	default:
		h.Block, err = l.allocDevice(bytes, align)
	}
	if err == nil {
		l.countLive(h, label)
	}
	return h, err
}

// allocSpare takes memory only if that needs no ladder. It is not counted as live.
func (l *lane) allocSpare(size uint64, memory Memory) (h holding, err error) {
	h = holding{bytes: size, memory: memory, shard: l.shard()}
	h.Block, err = l.cacheFor(memory).Alloc(size, ranges.Unit)
	return h, err
}

func (l *lane) countLive(h holding, label string) {
	p := l.pool
	if h.memory == MemoryPinned {
		p.pinnedLive.Add(&p.pinnedShare, int64(h.bytes))
		return
	}
	p.live.Add(&p.holdingShares[h.shard], int64(h.bytes))
	l.recordAlloc(h.Addr(), h.bytes, label)
}

func (p *pool) uncountLive(h holding) {
	if h.memory == MemoryPinned {
		p.pinnedLive.Sub(&p.pinnedShare, int64(h.bytes))
		return
	}
	p.live.Sub(&p.holdingShares[h.shard], int64(h.bytes))
	p.streamless.recordFree(h.Addr())
}

func (p *pool) freeLive(h holding, after fence.Set) {
	if h.bytes > 0 {
		p.uncountLive(h)
		p.freeSpare(h, after)
	}
}

func (p *pool) freeSpare(h holding, after fence.Set) { p.heapOf(h.memory).Free(h.Block, after) }

// shrinkLive cuts a holding down to size. The rest is reused after the given fences.
func (l *lane) shrinkLive(h holding, size uint64, label string, after fence.Set) {
	l.pool.uncountLive(h)
	h.bytes = size
	l.countLive(h, label)
	l.pool.heapOf(h.memory).Shrink(h.Block, size, after)
}
