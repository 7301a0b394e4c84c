package core

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/handle"
)

var discards struct {
	any atomic.Bool
	// closing is held while the queue is emptied, so that no call gets ahead of its own thread's
	// discard while another thread has that in hand.
	closing sync.Mutex

	mu    sync.Mutex
	queue []Handle
	ended []*lane // of graphs that were destroyed
}

// Discard closes a handle of any kind, later. It only queues the work and calls no driver, so
// finalizers, deleters and host functions may call it, on any thread and at any time.
//
// The queue is emptied by the next call that allocates, guards or reads statistics. A discarded
// guard or transaction covers all that its stream has been given by then. A buffer over another
// library's memory does not wait for that call, unless it is guarded or needs a context-wide event.
func Discard(h Handle) {
	forsakeStreams(h)
	discards.mu.Lock()
	discards.queue = append(discards.queue, h)
	discards.any.Store(true)
	discards.mu.Unlock()
	if handle.KindOf(uint64(h)) == poolKind || lingering.Load() > 0 {
		drainSoon()
	} else if slot := buffers.Get(uint64(h)); slot != nil && slot.Value.awaited.Load() {
		background.after(nil, func(error) { Buffer(h).closeIfHarmless() })
	}
}

// closeIfHarmless closes a buffer unless its release notice would record a context-wide event. At a
// finalizer's whim, that could break a graph capture that the pool cannot see.
func (b Buffer) closeIfHarmless() {
	slot, a, err := b.lock()
	if err != nil {
		return
	}
	defer a.unlock()
	if a.guards == 0 && !slices.ContainsFunc(a.used, fence.Fence.NeedsContext) {
		a.closeBuffer(slot)
	}
}

// forsakeStreams cannot wait for the queue: a finalizer's next step may destroy a foreign stream.
func forsakeStreams(h Handle) {
	switch handle.KindOf(uint64(h)) {
	case streamKind:
		if s, err := streams.get(Stream(h)); err == nil {
			s.forsake()
		}
	case frameworkKind:
		if f, err := frameworks.get(Framework(h)); err == nil {
			f.forsake()
		}
	case poolKind:
		if p, err := pools.get(Pool(h)); err == nil && !p.shared.Load() {
			eachOwned(streams, p, func(_ Stream, s *stream) { s.forsake() })
			for _, f := range p.frameworks.load() {
				f.forsake()
			}
		}
	}
}

// discardLane is Discard for the hold that a graph has on its lane.
func discardLane(l *lane) {
	discards.mu.Lock()
	discards.ended = append(discards.ended, l)
	discards.any.Store(true)
	discards.mu.Unlock()
	if lingering.Load() > 0 {
		drainSoon()
	}
}

// drainSoon is for pools that are going away, on which no further call may come.
func drainSoon() { background.after(nil, func(error) { drainDiscards() }) }

func drainDiscards() {
	if discards.any.Load() {
		drainQueue()
	}
}

func drainQueue() {
	discards.closing.Lock()
	defer discards.closing.Unlock()
	for {
		discards.mu.Lock()
		switch {
		case len(discards.queue) > 0:
			h := popLast(&discards.queue)
			discards.mu.Unlock()
			_ = closeUnattended(h) // nobody is left to tell
		case len(discards.ended) > 0:
			l := popLast(&discards.ended)
			discards.mu.Unlock()
			l.leave()
		default:
			discards.any.Store(false)
			discards.mu.Unlock()
			return
		}
	}
}

func popLast[T any](list *[]T) T {
	last := len(*list) - 1
	item := (*list)[last]
	*list = slices.Delete(*list, last, last+1)
	return item
}

// closeUnattended neither waits nor touches a stream that its owner may have destroyed.
func closeUnattended(h Handle) error {
	switch handle.KindOf(uint64(h)) {
	case poolKind:
		state, err := Pool(h).shut()
		if state != nil {
			state.leave()
		}
		return err
	case streamKind:
		return Stream(h).Close()
	case fenceKind:
		return Fence(h).Close()
	case bufferKind:
		return Buffer(h).Close()
	case guardKind:
		return Guard(h).abandon()
	case partitionedKind:
		return Partitioned(h).Close()
	case transactionKind:
		return Transaction(h).end(unattended)
	case scopeKind:
		return Scope(h).End()
	case arenaKind:
		return Arena(h).Close()
	case moduleKind:
		return Module(h).Close()
	case kernelKind:
		return Kernel(h).Close()
	case exportKind:
		return Export(h).Close()
	case subscriptionKind:
		return Subscription(h).Close()
	case frameworkKind:
		return Framework(h).Close()
	}
	return nil
}

// tied counts the handles that wait for Go's collector.
var tied atomic.Int64

// CloseWith discards h once owner is unreachable. While any handle is tied to an owner like this,
// a pool collects garbage and tries once more before it fails for want of memory.
//
//gpupool:go-only
func CloseWith[T any, H ~uint64](owner *T, h H) {
	tied.Add(1)
	runtime.AddCleanup(owner, func(h Handle) {
		Discard(h)
		tied.Add(-1)
	}, Handle(h))
}

// collectGarbage reports whether it could have closed anything.
func collectGarbage() bool {
	before := tied.Load()
	if before == 0 {
		return false
	}
	runtime.GC()
	// Cleanups run on their own goroutines, and nothing tells when the last is done.
	const lull = 5 * time.Millisecond
	for time.Sleep(lull); tied.Load() < before; time.Sleep(lull) {
		before = tied.Load()
	}
	return true
}
