package core

import (
	"sync/atomic"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/handle"
)

// Buffer is a range of elements that knows its last write and the reads since. Its address comes
// only from a guard.
type Buffer Handle

// Memory is where a buffer or an arena lies.
type Memory int32

// The kinds of memory.
const (
	// MemoryDevice is the device's own memory.
	MemoryDevice Memory = iota
	// MemoryPinned is page-locked host memory, which kernels reach too.
	MemoryPinned
)

// sizeOf checks the kind of memory and a count of elements, and returns their size.
func (m Memory) sizeOf(count, elementBytes int) (uint64, error) {
	if m != MemoryDevice && m != MemoryPinned {
		return 0, fail(ErrInvalidArgument, "%d is no kind of memory", m)
	}
	return byteSize(count, elementBytes)
}

// BufferOptions are the settings of a new buffer.
type BufferOptions struct {
	// Memory is where the buffer lies. The default is on the device.
	Memory Memory
	// Label names the buffer in errors.
	Label string
}

// BufferInfo describes a buffer.
type BufferInfo struct {
	// Count is the number of elements.
	Count int
	// ElementBytes is the size of one element.
	ElementBytes int
	// Bytes is the size of the buffer.
	Bytes int
	// Offset is where a part begins in its allocation, in elements.
	Offset int
	// Memory is where the buffer lies.
	Memory Memory
	// ID is the buffer's id in its arena, or zero.
	ID int
	// Pool is the pool that the buffer came from.
	Pool Pool
}

var buffers = newTable[Buffer, buffer](bufferKind)

type bufferSlot = handle.Slot[buffer]

type buffer struct {
	allocation atomic.Pointer[allocation]
	awaited    atomic.Bool // the allocation has a release notice; for finalizers, which take no lock

	// The allocation's lock guards the rest.
	extent
	index         int // in the allocation's buffers
	readers       int
	writing       bool
	claimant      uint64 // the handle of the latest access to claim it
	writes, reads fence.Set
}

// extent is a buffer's place in its allocation, in elements.
type extent struct{ offset, count, elementBytes int }

// Alloc returns a buffer of count elements, whose contents are undefined. Any stream may guard
// it. Naming the one that will do so first is a little quicker; with none, the first guard tells.
//
// It blocks only when memory is short.
//
//gpupool:optional stream
//gpupool:parent p
func (p Pool) Alloc(count, elementBytes int, stream Stream, options BufferOptions) (Buffer, error) {
	b, _, err := p.alloc(count, elementBytes, stream, options)
	return b, err
}

func (p Pool) alloc(count, elementBytes int, stream Stream, options BufferOptions) (Buffer, allocationRef, error) {
	bytes, err := options.Memory.sizeOf(count, elementBytes)
	if err != nil {
		return 0, allocationRef{}, err
	}
	l, err := p.enterOn(stream)
	if err != nil {
		return 0, allocationRef{}, err
	}
	defer l.leave()
	a, err := l.allocate(bytes, options.Memory, options.Label)
	if err != nil {
		return 0, allocationRef{}, err
	}
	defer a.unlock()
	b, err := a.publish(extent{0, count, elementBytes})
	return b, a.ref(), err
}

// Wrap puts memory that someone else owns under guards. With a stream, the work queued on it so
// far counts as the last write. Release is called once the buffer is closed and all guarded work
// on it is over; until then the memory must stay.
//
//gpupool:optional stream release
//gpupool:parent p
func (p Pool) Wrap(ptr Ptr, count, elementBytes int, stream Stream, options BufferOptions, release Notice) (Buffer, error) {
	bytes, err := options.Memory.sizeOf(count, elementBytes)
	if err != nil {
		return 0, err
	}
	if bytes != 0 && (ptr == 0 || uint64(ptr)+bytes < bytes) {
		return 0, fail(ErrInvalidArgument, "there cannot be %d bytes at address %#x", bytes, uint64(ptr))
	}
	l, err := p.enterOn(stream)
	if err != nil {
		return 0, err
	}
	defer l.leave()
	var written fence.Fence
	if l.line != nil {
		if written, err = l.line.Record(); err != nil {
			return 0, classify(err)
		}
	}
	a := newAllocation(origin{pool: l.pool, memory: options.Memory, label: options.Label, addr: uint64(ptr), bytes: bytes}, written)
	defer a.unlock()
	a.release = release
	b, err := a.publish(extent{0, count, elementBytes})
	if err != nil {
		a.release = nil // the memory never was the pool's
	}
	return b, err
}

// publish adds a buffer to a locked allocation.
func (a *allocation) publish(place extent) (Buffer, error) {
	slot, err := buffers.add(a.held.shard)
	if err != nil {
		return 0, err
	}
	b := &slot.Value
	b.allocation.Store(a)
	if awaited := a.release != nil; awaited != b.awaited.Load() {
		b.awaited.Store(awaited)
	}
	b.extent, b.index = place, len(a.buffers)
	a.buffers = append(a.buffers, slot)
	return Buffer(slot.Publish()), nil
}

// lock returns the buffer with its allocation locked.
func (b Buffer) lock() (*bufferSlot, *allocation, error) {
	if slot := buffers.Get(uint64(b)); slot != nil {
		a := slot.Value.allocation.Load()
		a.mu.Lock()
		if slot.Is(uint64(b)) {
			return slot, a, nil
		}
		a.mu.Unlock()
	}
	return nil, nil, buffers.refuse(b)
}

// Close ends the handle without waiting. The memory is reused after the buffer's guards have been
// released and the work under them is over.
//
//gpupool:destructor
func (b Buffer) Close() error {
	slot, a, err := b.lock()
	if err != nil {
		return buffers.refuseClose(b)
	}
	a.closeBuffer(slot)
	a.unlock()
	return nil
}

func (a *allocation) closeBuffer(slot *bufferSlot) {
	if slot.End(slot.Handle()) {
		a.dropIfUnused(slot)
	}
}

// dropIfUnused forgets a buffer that is closed and has no guard.
func (a *allocation) dropIfUnused(slot *bufferSlot) {
	b := &slot.Value
	if b.guarded() || slot.Is(slot.Handle()) {
		return
	}
	last := len(a.buffers) - 1
	a.buffers[b.index], a.buffers[last].Value.index = a.buffers[last], b.index
	a.buffers = a.buffers[:last]
	b.writes, b.reads = b.writes.Emptied(), b.reads.Emptied()
	buffers.Recycle(slot)
}

func (b *buffer) guarded() bool { return b.writing || b.readers > 0 }

func (p *pool) closeBuffers() {
	for h := range buffers.Live() {
		if slot, a, err := Buffer(h).lock(); err == nil {
			if a.pool == p {
				a.closeBuffer(slot)
			}
			a.unlock()
		}
	}
}

// Info describes the buffer.
func (b Buffer) Info() (BufferInfo, error) {
	slot, a, err := b.lock()
	if err != nil {
		return BufferInfo{}, err
	}
	defer a.mu.Unlock()
	place := slot.Value.extent
	info := BufferInfo{
		Count: place.count, ElementBytes: place.elementBytes, Bytes: place.count * place.elementBytes, Offset: place.offset,
		Memory: a.memory, Pool: a.pool.handle,
	}
	if a.member != nil {
		info.ID = a.member.id
	}
	return info, nil
}

// Synchronize waits for the last write and every read since. It fails under a live guard.
//
//gpupool:blocking
func (b Buffer) Synchronize() error {
	g, err := b.onHost()
	if err != nil {
		return err
	}
	defer g.cancel()
	if _, err := g.claim(b, intent{write: true, onlyWait: true}); err != nil {
		return err
	}
	return g.await()
}
