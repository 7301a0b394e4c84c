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
	owner  *framework
	origin *lane // which may have ended
}

// Alloc returns a block for work on a CUstream. Its address and size are multiples of 512 bytes.
// Zero bytes give the address zero. It blocks only when memory is short.
//
// Handles 0 and 1 are the legacy stream, and 2 is the calling thread's. Say lasting only if the
// stream will outlive the framework. Any other is touched only during calls that name it.
//
// What is allocated in a capture is reused only there, until the graph is destroyed. Once any call
// has named a stream in a capture, the stream's older blocks that are freed in it wait for that too.
//
//gpupool:optional stream lasting
//gpupool:foreign stream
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
	p := state.pool
	stream, vouched := watch.Strip(stream)
	if l := state.streams.glance(stream, vouched, lasting); l != nil && size > 0 && p.gate.IsOpen() && p.device.Fault() == nil {
		if b, ok := l.cache.Reuse(size, frameworkUnit); ok {
			return f.handOut(state, l, b, size)
		}
	}
	l, err := state.enterStream(stream, lasting)
	if err != nil && errors.Is(err, ErrCapture) {
		// The capture has been invalidated, which is for the next launch to report.
		l, err = p.enter()
	}
	if l == nil {
		return 0, f.explain(err)
	}
	defer l.leave()
	return f.allocOn(state, l, size)
}

// AllocStreamless is [Framework.Alloc] for a library that names no streams, such as Numba. Any work
// may use the block, and nothing reuses it before all work in the context.
//
// So that a host that runs ahead does not fill the device, it waits for that work, rather than
// grow, once more than ten such blocks or a fifth of the device are pending.
//
//gpupool:blocking
func (f Framework) AllocStreamless(bytes int) (Ptr, error) {
	state, l, err := f.enter()
	if err != nil {
		return 0, err
	}
	defer l.leave()
	size, err := frameworkSize(bytes)
	if size == 0 {
		return 0, err
	}
	l.pool.gate.Pass(nil)
	if b, ok := l.cache.Reuse(size, frameworkUnit); ok {
		return f.handOut(state, l, b, size)
	}
	state.mu.Lock()
	overdue := state.backlog.overdue(l.pool.info.TotalBytes)
	state.mu.Unlock()
	_ = overdue.Wait() // a capture rules that out, and the allocation reports a fault
	return f.allocOn(state, l, size)
}

// A backlog is the streamless blocks that have been freed since all were last known to be idle.
type backlog struct {
	blocks int
	bytes  uint64
	last   fence.Fence
}

func (b *backlog) add(bytes uint64, after fence.Fence) {
	if b.last.Passed() {
		*b = backlog{}
	}
	*b = backlog{b.blocks + 1, b.bytes + bytes, after}
}

// overdue is what to wait for before growing. The bounds are those of Numba's own allocator.
func (b *backlog) overdue(deviceBytes uint64) fence.Fence {
	const mostBlocks, deviceShare = 10, 5
	if b.blocks > mostBlocks || b.bytes > deviceBytes/deviceShare {
		return b.last
	}
	return fence.Fence{}
}

func frameworkSize(bytes int) (uint64, error) {
	size, err := byteSize(bytes, 1)
	return ranges.AlignUp(size, frameworkUnit), err
}

// explain gives the reason why enterStream returned no lane.
func (f Framework) explain(err error) error {
	if err == nil {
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
	return f.handOut(state, l, b, size)
}

func (f Framework) handOut(state *framework, l *lane, b heap.Block, size uint64) (Ptr, error) {
	addr := b.Addr()
	l.countAlloc(addr, size)
	state.blocks.Put(0, addr, frameworkBlock{rawBlock{Block: b, bytes: size}, state, l})
	if state.closed.Load() { // Close may have passed this block by
		if late, ok := state.take(Ptr(addr)); ok {
			late.release()
		}
		return 0, frameworks.refuse(f)
	}
	return Ptr(addr), nil
}

// Free takes a block back. The address zero is ignored.
//
// It calls no driver and waits for no call that does, so finalizers, deleters and host functions
// may call it, on any thread. It works after a device fault too.
//
//gpupool:anywhere
func (f Framework) Free(ptr Ptr) error {
	state, err := frameworks.get(f)
	if err != nil {
		return err
	}
	b, ok := state.take(ptr)
	switch {
	case !ok:
		return state.refuseBlock(ptr)
	case b.users != nil || b.Line() == nil || !state.pool.heap.TryFree(b.Block, state.everything().Seq):
		discardBlock(b)
	}
	return nil
}

func (f *framework) take(ptr Ptr) (b frameworkBlock, ok bool) {
	if b, ok = f.blocks.Take(0, uint64(ptr)); !ok {
		return b, false
	}
	b.origin.countFree(b.rawBlock)
	base := b.origin.base()
	if c := base.captured.Load(); c != nil && c != b.origin && base.line.Capturing() {
		b.addUser(c.line) // the graph may have used it
	}
	return b, true
}

// release gives the heap a block that has been taken. It may call the driver.
func (b frameworkBlock) release() {
	f := b.owner
	var storage [8]fence.Fence
	users, everything := b.coverUsers(storage[:0], nil), f.everything()
	for _, user := range users {
		user.RecordIfLasting() // or it would come to cover work that has nothing to do with the block
	}
	switch {
	case b.Line() == nil:
		f.mu.Lock()
		f.backlog.add(b.bytes, everything)
		f.mu.Unlock()
		f.pool.heap.FreeAfter(b.Block, 0, users.With(everything))
	case len(users) > 0:
		f.pool.heap.FreeAfter(b.Block, everything.Seq, users)
	default:
		f.pool.heap.FreeOnItsStream(b.Block, everything.Seq)
	}
}

// RecordUse notes that another stream uses a block. Not even the block's own stream then reuses it
// before the work that this one has queued when it is freed. No stream is made to wait.
//
// The stream is as for [Framework.Alloc], and belongs to user, which may be on another device. If
// it is not lasting, the block waits for all work in that stream's context.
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
	l, err := other.enterStream(stream, lasting)
	if l != nil {
		defer l.leave()
	} else if err = user.explain(err); errors.Is(err, ErrInvalidHandle) || errors.Is(err, ErrInvalidArgument) {
		return err
	}
	// After any other error the context's timeline serves, so the use is not lost.
	line := other.pool.timelines.Context()
	if l != nil && l.base().line.Lasting() {
		line = l.base().line
	}
	known := state.blocks.Update(uint64(ptr), func(b *frameworkBlock) {
		if l == nil || l.base() != b.origin {
			b.addUser(line)
		}
		if l != nil && l.outside != nil && l != b.origin {
			b.addUser(l.line)
		}
	})
	if !known {
		return state.refuseBlock(ptr)
	}
	if errors.Is(err, ErrUnsupported) {
		return err
	}
	return nil
}

// refuseBlock says why an address is not among the framework's blocks. Zero is no error.
func (f *framework) refuseBlock(ptr Ptr) error {
	if ptr == 0 {
		return nil
	}
	return fail(ErrInvalidArgument, "%#x is not the start of a live block of %s: was it freed already?", uint64(ptr), f.name)
}
