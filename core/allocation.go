package core

import (
	"slices"
	"sync"

	"github.com/gpupool/gpupool/core/internal/fence"
)

// An allocation is the memory of one buffer, or of all the parts that it was split into. Its lock
// guards those buffers too. It is freed after the last of them, and then reused.
type allocation struct {
	mu sync.Mutex
	// serial tells one use of this record from the next.
	serial uint64
	origin

	buffers []*bufferSlot // open, or closed and still guarded
	guards  int
	// placed is the work that had the memory before, or moved the contents here. Every guard
	// follows it.
	placed fence.Set
	// used covers all work on the memory.
	used fence.Set
}

// origin is what an allocation is, and where its memory goes back to.
type origin struct {
	pool   *pool
	memory Memory
	access Access
	label  string
	addr   uint64
	bytes  uint64

	held    holding // if it came from the pool
	member  *member // if it lies in an arena
	release Notice  // if another library owns it and wants to know
	lost    error   // why its contents are gone
	unnamed bool    // it was allocated with no stream, and has had no guard
}

var allocations = sync.Pool{New: func() any { return new(allocation) }}

// newAllocation returns it locked, with no buffer yet.
func newAllocation(from origin, placed ...fence.Fence) *allocation {
	a := allocations.Get().(*allocation)
	a.mu.Lock()
	a.origin = from
	a.placed = a.placed.Union(placed)
	a.used = a.used.Union(placed)
	return a
}

// allocate takes memory from the pool for a buffer, and returns the allocation locked.
func (l *lane) allocate(bytes uint64, memory Memory, label string) (*allocation, error) {
	if l.line == nil && memory == MemoryDevice && bytes > 0 {
		return l.allocateUnnamed(bytes, label)
	}
	b, err := l.allocLive(bytes, memory, label)
	if err != nil {
		return nil, err
	}
	// Unrecorded, the last owner's fence would hold up other streams behind this one's later work.
	placed := b.Inherited()
	if err := placed.Record(); err != nil {
		l.pool.freeLive(b, fence.Set{placed})
		return nil, classify(err)
	}
	return newAllocation(origin{pool: l.pool, memory: memory, label: label, addr: b.Addr(), bytes: bytes, held: b}, placed), nil
}

// unlock frees the memory if no buffer is left.
func (a *allocation) unlock() {
	if len(a.buffers) > 0 {
		a.mu.Unlock()
		return
	}
	a.serial++
	a.mu.Unlock()
	switch {
	case a.member != nil:
		a.member.arena.vacate(a.member, a.used)
	case a.release != nil:
		background.notify(slices.Clone(a.used), a.release)
	default:
		a.pool.freeLive(a.held, a.used)
	}
	a.mu.Lock()
	a.origin = origin{}
	a.placed, a.used = a.placed.Emptied(), a.used.Emptied()
	a.mu.Unlock()
	allocations.Put(a)
}

// An allocationRef names an allocation without keeping it alive.
type allocationRef struct {
	allocation *allocation
	serial     uint64
}

// ref needs the lock.
func (a *allocation) ref() allocationRef { return allocationRef{a, a.serial} }

// lock returns the allocation locked, or nil if it has been freed.
func (r allocationRef) lock() *allocation {
	r.allocation.mu.Lock()
	if r.allocation.serial == r.serial {
		return r.allocation
	}
	r.allocation.mu.Unlock()
	return nil
}

func (r allocationRef) freed() bool {
	a := r.lock()
	if a != nil {
		a.mu.Unlock()
	}
	return a == nil
}

// close closes every buffer that is left of the allocation.
func (r allocationRef) close() {
	a := r.lock()
	if a == nil {
		return
	}
	for _, slot := range slices.Backward(a.buffers) {
		a.closeBuffer(slot)
	}
	a.unlock()
}
