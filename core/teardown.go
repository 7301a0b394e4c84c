package core

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/internal/fence"
)

// lingering counts the pools that are closed and still held.
var lingering atomic.Int64

// Close ends the pool and every handle that came from it, waits for the queued work, and frees
// the memory. Open guards and transactions stay good, as do graphs captured with the pool: the
// memory is then freed after the last of them, and Close does not wait.
//
//gpupool:destructor
//gpupool:blocking
func (p Pool) Close() error {
	state, err := p.shut()
	drainDiscards() // after, since from then on a discard is drained unasked
	if state != nil {
		err = cmp.Or(state.finish(), err)
	}
	return err
}

// finish leaves a pool that is shut, and releases it here and now if nothing else holds it.
func (p *pool) finish() error {
	if !p.users.CompareAndSwap(1, 0) {
		defer p.leave()
		return classifyRelease(p.heap.ReleaseAtOnce())
	}
	pending := p.pendingAtClose()
	if pending.Captured() { // by a graph on another pool's stream
		p.releaseAfter(pending)
		return nil
	}
	err := pending.Wait()
	if err != nil {
		err = pending.Wait() // giving up leaks the whole pool
	}
	return p.release(err)
}

// endGraphs waits for the graphs' launches, and then takes every graph to be destroyed. A device
// reset destroys them without a word.
func (p *pool) endGraphs() error {
	p.mu.Lock()
	captured := slices.DeleteFunc(slices.Clone(p.lanes.All()), func(l *lane) bool { return l.outside == nil })
	p.mu.Unlock()
	if len(captured) == 0 {
		return nil
	}
	if err := p.timelines.Context().Next().Wait(); err != nil && p.device.Fault() == nil {
		return classifyRelease(err)
	}
	for _, c := range captured {
		c.graphEnded()
	}
	return nil
}

// shut closes every handle without waiting. It returns the pool, which the caller must leave, or
// nil if there is nothing to close.
func (p Pool) shut() (*pool, error) {
	if state, _ := pools.get(p); state != nil && state.shared.Load() {
		return nil, nil
	}
	state, err := pools.remove(p)
	if state == nil {
		return nil, err
	}
	lingering.Add(1)
	state.mu.Lock()
	state.closed.Store(true)
	state.users.Add(1)
	transfer := state.transfer
	state.mu.Unlock()

	err = state.recordTo(nil)
	state.closeHandles()
	if transfer != nil {
		transfer.leave()
	}
	state.streamless.leave()
	return state, err
}

func (p *pool) closeHandles() {
	closeOwned(streams, p, Stream.Close)
	closeOwned(frameworks, p, Framework.Close)
	p.closeScopes()
	closeOwned(arenas, p, Arena.Close)
	closeOwned(partitioneds, p, Partitioned.Close)
	closeOwned(kernels, p, Kernel.Close)
	closeOwned(modules, p, Module.Close)
	closeOwned(subscriptions, p, Subscription.Close)
	p.closeBuffers()
	p.closeFences()
}

// owned is embedded in the objects that end with their pool.
type owned struct{ pool *pool }

func (o owned) owner() *pool { return o.pool }

// ownedPointer is a pointer to an object that embeds owned.
type ownedPointer[T any] interface {
	*T
	owner() *pool
}

func eachOwned[H ~uint64, T any, P ownedPointer[T]](d directory[H, T], p *pool, visit func(H, *T)) {
	d.each(func(h H, object *T) {
		if P(object).owner() == p {
			visit(h, object)
		}
	})
}

func closeOwned[H ~uint64, T any, P ownedPointer[T]](d directory[H, T], p *pool, end func(H) error) {
	eachOwned[H, T, P](d, p, func(h H, _ *T) {
		_ = end(h) // a fault, which Close reports once
	})
}

// leave drops one count of users. After the last, the pool is released when its work is over.
func (p *pool) leave() {
	if p.users.Add(-1) == 0 {
		p.releaseAfter(p.pendingAtClose())
	}
}

// departing has, for each *pool that is left to the background, the fence.Set that it waits for.
var departing sync.Map

func (p *pool) releaseAfter(pending fence.Set) {
	departing.Store(p, slices.Clone(pending))
	background.after(pending, func(err error) {
		go func() { // unpinning waits for every running kernel
			defer departing.Delete(p)
			background.unlessQuiet(func() { _ = p.release(err) })
		}()
	})
}

// departingBytes is the memory of p's device that closed pools are sure to give back in time.
func (p *pool) departingBytes() (bytes uint64) {
	stuck := func(f fence.Fence) bool {
		_, err := f.Pursue()
		return err != nil || f.Captured()
	}
	for key, pending := range departing.Range {
		other := key.(*pool)
		if other.info.Driver == p.info.Driver && other.info.Ordinal == p.info.Ordinal &&
			!background.quiet.Load() && !slices.ContainsFunc(pending.(fence.Set), stuck) {
			bytes += other.heap.Reserved()
		}
	}
	return bytes
}

// pendingAtClose covers all work on the pool's memory.
func (p *pool) pendingAtClose() fence.Set {
	p.closeHandles() // those made by calls that raced with Close
	pending := p.timelines.Pending()
	pending = pending.Union(p.heap.Held()).Union(p.pinned.Held())
	pending = pending.Union(p.heap.Pending()).Union(p.pinned.Pending())
	p.blocks.Each(func(rawBlock) { pending = pending.With(p.timelines.Context().Next()) })
	return pending
}

// release gives everything back to the driver, after a wait for pendingAtClose that ended with
// waitErr. If work may still be running it gives back nothing: a leak is better than corruption.
func (p *pool) release(waitErr error) error {
	defer lingering.Add(-1)
	fault := p.device.Fault()
	if waitErr != nil && fault == nil {
		return classifyRelease(waitErr)
	}
	p.timelines.Close()
	giveBack := func() error { return cmp.Or(p.unloadIdleModules(), p.heap.Close(), p.pinned.Close()) }
	err := giveBack()
	if err != nil {
		err = giveBack() // there is no later chance
	}
	return classifyRelease(cmp.Or(fault, err, p.device.Close()))
}
