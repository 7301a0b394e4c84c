package core

import (
	"cmp"
	"slices"

	"github.com/gpupool/gpupool/core/internal/addrmap"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

const (
	// The driver starts large pinned blocks on a host page, and programs rely on that for direct I/O.
	hostPageBytes, pageAlignedFrom = 4 << 10, 64 << 10
	// recordEveryBytes is how much pinned memory may be freed before its fences get an event. Small
	// blocks then share one, which costs more than all else that is done for them.
	recordEveryBytes = 256 << 10
	// pursueEveryBytes is the same for a driver that has no context-wide event, where another thread
	// must wait for the context instead.
	pursueEveryBytes = 32 << 20
)

type pinnedBlock struct {
	holding
	recordedUses
}

// pinnedBlocks is a framework's pinned memory. The framework's lock guards it.
type pinnedBlocks struct {
	live addrmap.Table[pinnedBlock]

	// A fence covers ever more work until it has an event. Left to the heap, which asks only when it
	// would grow, the fences of a stream that is always busy would make it grow for ever.
	unrecorded      fence.Set
	unrecordedBytes uint64
}

// AllocPinned returns page-locked host memory that the host and every device may use at once, at
// the same address. Its address and size are multiples of 512 bytes, and from 64 KiB on, of 4096.
// Zero bytes give the address zero. It blocks only when memory is short.
//
// Give [Framework.RecordUse] each stream that uses the block, and free it as any other. It is reused
// after the work that those streams have queued by then, or at once if there are none.
func (f Framework) AllocPinned(bytes int) (Ptr, error) {
	state, l, err := f.enter()
	if err != nil {
		return 0, err
	}
	defer l.leave()
	size, err := frameworkSize(bytes)
	if size == 0 {
		return 0, err
	}
	state.mu.Lock()
	state.pinned.record(true)
	state.mu.Unlock()
	align := uint64(frameworkUnit)
	if size >= pageAlignedFrom {
		size, align = ranges.AlignUp(size, hostPageBytes), hostPageBytes
	}
	h, err := l.allocLiveAligned(size, align, MemoryPinned, state.name)
	if err != nil {
		return 0, err
	}
	state.mu.Lock()
	defer state.mu.Unlock()
	if state.closed.Load() {
		l.pool.freeLive(h, nil)
		return 0, frameworks.refuse(f)
	}
	state.pinned.live.Put(h.Addr(), pinnedBlock{holding: h})
	return Ptr(h.Addr()), nil
}

// use notes the timeline that covers a stream's work. l is that stream's lane, or nil.
func (b *pinnedBlock) use(line *fence.Timeline, l *lane) {
	b.addUser(line)
	if l != nil && l.outside != nil {
		b.addUser(l.line)
	}
}

// freePinned reports whether the address was that of a live pinned block. The caller has the lock.
func (f *framework) freePinned(addr uint64) bool {
	found := f.pinned.live.Get(addr)
	if found == nil {
		return false
	}
	b := *found
	f.pinned.live.Remove(addr)
	f.endPinned(b)
	return true
}

func (f *framework) endPinned(b pinnedBlock) {
	var storage [8]fence.Fence
	after := b.coverUsers(storage[:0], nil)
	if len(after) > 0 {
		f.pinned.unrecorded = f.pinned.unrecorded.Union(after)
		f.pinned.unrecordedBytes += b.bytes
		// This may be the start of a call that has yet to find its stream in a capture.
		f.pinned.record(false)
	}
	f.pool.freeLive(b.holding, after)
}

// record gives the fences their events, once enough memory waits for them. It also gives an idle
// stream the moment that it takes to pass a new event, so that the next request need not grow the heap.
func (p *pinnedBlocks) record(contextWide bool) {
	if p.unrecordedBytes < recordEveryBytes {
		return
	}
	round := fence.NewRound()
	p.unrecorded = slices.DeleteFunc(p.unrecorded, func(f fence.Fence) bool {
		if !contextWide && f.NeedsContext() {
			return false
		}
		if round.Passed(f) || !f.NeedsContext() {
			return true
		}
		if p.unrecordedBytes < pursueEveryBytes {
			return false
		}
		fence.Set{f}.Pursue()
		return true
	})
	if len(p.unrecorded) == 0 {
		p.unrecordedBytes = 0
	}
}

// TrimPinned is [Pool.Trim] for the pool's pinned memory alone. Streams keep the staging memory that they have at hand.
//
//gpupool:blocking
func (f Framework) TrimPinned() error {
	_, l, err := f.enter()
	if err != nil {
		return err
	}
	defer l.leave()
	pinned := l.pool.pinned
	waitErr := waitOutsideCaptures(pinned.Pending())
	return classify(cmp.Or(pinned.Trim(), waitErr))
}
