package core

import (
	"errors"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/heap"
	"github.com/gpupool/gpupool/core/internal/ranges"
	"github.com/gpupool/gpupool/core/internal/watch"
)

// frameworkUnit is the step and the alignment of the frameworks' own allocators. Textures need it.
const frameworkUnit = 512

type frameworkBlock struct {
	rawBlock
	origin *lane // which may have ended
}

// Alloc returns a block for work on a CUstream. Its address and size are multiples of 512 bytes.
// Zero bytes give the address zero. It blocks only when memory is short.
//
// Handles 0 and 1 are the legacy stream, and 2 is the calling thread's. Say lasting only if the
// stream will outlive the framework. Any other is touched only during calls that name it.
//
// What is allocated in a capture is reused only there, until the graph is destroyed. The stream's
// older blocks that are freed in that capture wait for that too. If it was only named there, as with
// zero bytes, they wait only until the stream asks for about that size again, or the pool is trimmed
// or runs out.
//
//gpupool:optional stream lasting
//gpupool:foreign stream lasting
func (f Framework) Alloc(bytes int, stream uintptr, lasting bool) (Ptr, error) {
	drainDiscards()
	state, err := frameworks.get(f)
	if err != nil {
		return 0, err
	}
	size, err := frameworkSize(bytes)
	if err != nil {
		return 0, err
	}
	stream, vouched := watch.Strip(stream)
	if ptr := state.reuse(state.streams.glance(stream, vouched, lasting), size); ptr != 0 {
		return ptr, nil
	}
	l, err := state.enterStream(stream, lasting)
	if err != nil && errors.Is(err, ErrCapture) {
		// The capture has been invalidated, which is for the next launch to report.
		l, err = state.pool.enter()
	}
	if err != nil {
		return 0, f.explain(err)
	}
	defer l.leave()
	if l.outside != nil {
		state.noteCapture(l, size > 0)
	} else if ptr := state.reuse(l, size); ptr != 0 {
		return ptr, nil
	} else {
		state.unparkFor(l, size)
	}
	return f.allocOn(state, l, size)
}

// reuse frees what was left for later, and allocates if that needs no driver. l may be nil.
func (f *framework) reuse(l *lane, size uint64) (ptr Ptr) {
	if size == 0 || !f.pool.gates[MemoryDevice].IsOpen() || f.pool.device.Fault() != nil {
		l = nil
	}
	f.mu.Lock()
	if ptr = f.settle(l, size); ptr == 0 && l != nil && !f.closed.Load() {
		if b, ok := l.cache.Reuse(size, frameworkUnit); ok {
			ptr = f.handOut(l, b, size)
		}
	}
	f.mu.Unlock()
	return ptr
}

// settle frees what was left for later. If l is about to allocate, and one of those is a small block
// of its own of just that size, it stays live and is returned. The caller has the lock.
func (f *framework) settle(l *lane, size uint64) (kept Ptr) {
	if len(f.capturing) == 0 {
		return f.freeDropped(l, size)
	}
	f.settleInCapture()
	return 0
}

func (f *framework) freeDropped(l *lane, size uint64) (kept Ptr) {
	for addr := f.dropped.Take(); addr != 0; addr = f.dropped.Take() {
		switch b := f.blocks.Get(addr); {
		case b == nil:
			f.freePinned(addr)
		case Ptr(addr) == kept:
		case kept == 0 && b.origin == l && l.line != nil && b.bytes == size && b.users == nil && b.Small() && f.pool.recording.Load() == nil:
			kept = Ptr(addr)
		default:
			f.free(*b)
		}
	}
	return kept
}

func frameworkSize(bytes int) (uint64, error) {
	size, err := byteSize(bytes, 1)
	return ranges.AlignUp(size, frameworkUnit), err
}

// explain words an error of enterStream.
func (f Framework) explain(err error) error {
	if errors.Is(err, errClosed) {
		return frameworks.refuse(f)
	}
	return err
}

func (f Framework) allocOn(state *framework, l *lane, size uint64) (Ptr, error) {
	if size == 0 {
		return 0, nil
	}
	b, err := l.allocDevice(size, frameworkUnit)
	if err != nil {
		return 0, err
	}
	state.mu.Lock()
	defer state.mu.Unlock()
	ptr := state.handOut(l, b, size)
	if state.closed.Load() {
		state.free(*state.blocks.Get(uint64(ptr)))
		return 0, frameworks.refuse(f)
	}
	return ptr, nil
}

// handOut makes a block live. The caller has the lock.
func (f *framework) handOut(l *lane, b heap.Block, size uint64) Ptr {
	addr := b.Addr()
	l.countAlloc(addr, size)
	f.blocks.Put(addr, frameworkBlock{rawBlock{Block: b, bytes: size}, l})
	return Ptr(addr)
}

// Free takes a block back, even after a device fault. The address zero is ignored.
func (f Framework) Free(ptr Ptr) error {
	state, err := frameworks.get(f)
	if err != nil {
		return err
	}
	state.mu.Lock()
	defer state.mu.Unlock()
	state.settle(nil, 0)
	if b := state.blocks.Get(uint64(ptr)); b != nil {
		state.free(*b)
	} else if !state.freePinned(uint64(ptr)) {
		return f.refuseBlock(state, ptr)
	}
	return nil
}

// FreeLater is [Framework.Free] for finalizers, deleters and host functions, on any thread. It only
// queues the address, which is quicker too. The next call that needs memory or reads statistics
// frees the block, and ignores an address that is not one.
//
//gpupool:queued
func (f Framework) FreeLater(ptr Ptr) error {
	state, err := frameworks.get(f)
	if err == nil && ptr != 0 {
		state.dropped.Put(uint64(ptr))
	}
	return err
}

// free takes a live block out of the table, and ends it. The caller has the lock.
func (f *framework) free(b frameworkBlock) {
	f.blocks.Remove(b.Addr())
	f.end(b)
}

func (f *framework) end(b frameworkBlock) {
	b.origin.countFree(b.rawBlock)
	if len(f.capturing) == 0 || !f.keepForGraphs(&b) {
		f.release(b)
	}
}

// release gives a block to the heap, by the frameworks' rule. The caller has the lock.
func (f *framework) release(b frameworkBlock) {
	everything := f.everything()
	if b.users == nil && b.Line() != nil {
		f.pool.heap.FreeOnItsStream(b.Block, everything.Seq)
		return
	}
	var storage [8]fence.Fence
	users := b.coverUsers(storage[:0], nil)
	for _, user := range users {
		user.RecordIfLasting() // or it would come to cover work that has nothing to do with the block
	}
	if b.Line() == nil {
		f.backlog.add(b.bytes)
		f.pool.heap.FreeAfter(b.Block, 0, users.With(everything))
	} else {
		f.pool.heap.FreeAfter(b.Block, everything.Seq, users)
	}
}

// RecordUse notes that another stream uses a block. Not even the block's own stream then reuses it
// before the work that this one has queued when it is freed. No stream is made to wait.
//
// The stream is as for [Framework.Alloc], and belongs to user, which may be on another device. If
// it is not lasting, the block waits for all work in that stream's context. A pinned block that is
// used in a capture also waits until the graph is destroyed.
//
//gpupool:optional lasting
func (f Framework) RecordUse(ptr Ptr, user Framework, stream uintptr, lasting bool) error {
	drainDiscards()
	state, err := frameworks.get(f)
	if err != nil {
		return err
	}
	other, err := frameworks.get(user)
	if err != nil {
		return err
	}
	other.pool.settleFrameworks() // or what was dropped before a capture could be taken to lie in it
	l, err := other.enterStream(stream, lasting)
	if l != nil {
		defer l.leave()
	} else if err = user.explain(err); !errors.Is(err, ErrDevice) && !errors.Is(err, ErrCapture) && !errors.Is(err, ErrOutOfMemory) {
		return err
	}
	// Where the driver failed on the stream, the context's timeline serves, so the use is not lost.
	line := other.pool.timelines.Context()
	if l != nil && l.base().line.Lasting() {
		line = l.base().line
	}
	if l != nil && l.outside != nil {
		state.noteCapture(l, false)
	}
	state.mu.Lock()
	defer state.mu.Unlock()
	if b := state.pinned.live.Get(uint64(ptr)); b != nil {
		b.use(line, l)
		return nil
	}
	b := state.blocks.Get(uint64(ptr))
	if b == nil {
		return f.refuseBlock(state, ptr)
	}
	if l == nil || l.base() != b.origin {
		b.addUser(line)
	}
	return nil
}

// refuseBlock says why an address is not among the framework's blocks. Zero is no error.
func (f Framework) refuseBlock(state *framework, ptr Ptr) error {
	switch {
	case ptr == 0:
		return nil
	case state.closed.Load():
		return frameworks.refuse(f)
	}
	return fail(ErrInvalidArgument, "%#x is not the start of a live block of %s: was it freed already?", uint64(ptr), state.name)
}
