package core

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/heap"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// openHeaps gives a new pool its two heaps, which hold nothing yet.
func (p *pool) openHeaps(limit, pinnedLimit uint64) {
	const wholeAlign, pinnedAlign = 512, 4 << 10
	if p.info.VirtualMemory {
		p.heap = heap.NewPaged(p.device, p.info, limit)
	} else {
		p.heap = heap.NewWhole(heap.Regions{
			Alloc: p.device.AllocWhole, Free: p.device.FreeWhole, Idle: p.idleWithin,
			Align: wholeAlign, Granule: p.info.Granularity, Capacity: p.info.TotalBytes,
		}, limit)
	}
	p.group = p.heap.NewGroup(heap.NoLimit)

	p.pinned = heap.NewWhole(heap.Regions{
		Alloc: p.device.AllocPinned, Free: p.device.FreePinned, Idle: p.idleWithin,
		Align: pinnedAlign, Granule: ranges.Unit, Capacity: hostMemoryBytes(),
	}, pinnedLimit)
	p.pinnedCache = p.pinned.NewGroup(heap.NoLimit).NewCache(nil, heap.ForNone)
}

func hostMemoryBytes() uint64 {
	var machine unix.Sysinfo_t
	_ = unix.Sysinfo(&machine)                             // it fails only for a bad address
	return uint64(machine.Totalram) * uint64(machine.Unit) //nolint:unconvert // The width depends on the platform.
}

// idleWithin reports whether the context has no work queued, or runs out of it within about so long.
func (p *pool) idleWithin(patience time.Duration) bool {
	queued := p.queuedWork()
	if fence.NewRound().AllPassed(queued) {
		return true
	}
	for backoff := (fence.Backoff{}); patience > 0; {
		pause := backoff.Next()
		patience -= pause
		if time.Sleep(pause); fence.NewRound().AllPassed(queued) {
			return p.idleWithin(0) // other threads may have queued more meanwhile
		}
	}
	return false
}

// queuedWork covers the whole context only where that can break no capture: a framework announces its own.
func (p *pool) queuedWork() fence.Set {
	if p.info.ContextEvents && (!p.info.ForeignStreams || len(p.frameworks.load()) > 0) {
		return fence.Set{p.timelines.Context().Next()}
	}
	return p.timelines.Known()
}

// cacheFor is the lane's way to a kind of memory.
func (l *lane) cacheFor(memory Memory) *heap.Cache {
	if memory == MemoryPinned {
		return l.pool.pinnedCache
	}
	return l.cache
}

func (p *pool) heapOf(memory Memory) *heap.Heap {
	if memory == MemoryPinned {
		return p.pinned
	}
	return p.heap
}
