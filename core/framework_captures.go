package core

import (
	"errors"
	"slices"
)

// BeginCapture says that a graph capture is about to begin, on any stream of the context. Until
// [Framework.EndCapture], memory that is freed stays with its stream. Captures may overlap.
//
// It blocks only before CUDA 12.5, and only while the pool is waiting for the whole context.
//
//gpupool:blocking
func (f Framework) BeginCapture() error {
	state, l, err := f.enter()
	if err != nil {
		return err
	}
	defer l.leave()
	// This is the last chance for an event, without which the capture could not have what is free now.
	if _, err := state.everything().Poll(); errors.Is(classify(err), ErrDevice) {
		return classify(err)
	}
	state.pool.timelines.Announce()
	state.mu.Lock()
	defer state.mu.Unlock()
	if state.closed.Load() {
		state.pool.timelines.Withdraw()
		return frameworks.refuse(f)
	}
	state.announced++
	return nil
}

// EndCapture says that a capture has ended, or has failed to begin.
func (f Framework) EndCapture() error {
	state, err := frameworks.get(f)
	if err != nil {
		return err
	}
	state.pool.settleFrameworks() // so that later frees are not taken to lie in the capture
	if !state.endCapture() {
		return fail(ErrInvalidArgument, "no capture has begun")
	}
	return nil
}

func (f *framework) endCapture() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.announced == 0 {
		return false
	}
	f.announced--
	f.pool.timelines.Withdraw()
	return true
}

// A graph may have used an older block of its stream that is freed in the capture. The frameworks
// leave such a block in that stream's cache, where the graph finds it until the stream reuses it, the
// cache is emptied or memory runs out. So it is parked for as long. A graph whose own memory is the
// pool's keeps it for good.

// An openCapture is one in which the framework has named a stream.
type openCapture struct {
	*lane
	allocated bool
}

type parkedBlock struct {
	frameworkBlock
	capture *lane
}

// noteCapture follows a call that found its stream in a capture.
func (f *framework) noteCapture(c *lane, allocates bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	i := slices.IndexFunc(f.capturing, func(open openCapture) bool { return open.lane == c })
	if i < 0 {
		i, f.capturing = len(f.capturing), append(f.capturing, openCapture{lane: c})
	}
	if !allocates || f.capturing[i].allocated {
		return
	}
	f.capturing[i].allocated = true
	f.unpark(func(b *parkedBlock) bool {
		if b.capture == c {
			b.addUser(c.line)
		}
		return b.capture == c
	})
}

// settleInCapture is settle while a capture may be open. It forgets one only after the blocks that
// were dropped before it ended.
func (f *framework) settleInCapture() {
	underWay := slices.DeleteFunc(slices.Clone(f.capturing), func(c openCapture) bool { return c.line.CaptureEnded() })
	f.freeDropped(nil, 0)
	f.capturing = underWay
}

// keepForGraphs reports whether it parked a block that is being freed. The caller has the lock.
func (f *framework) keepForGraphs(b *frameworkBlock) bool {
	for _, c := range f.capturing {
		recorded := b.users != nil && slices.Contains(*b.users, c.outside.line)
		switch {
		case c.lane == b.origin, c.laneKey != b.origin.laneKey && !recorded:
		case c.allocated:
			b.addUser(c.line)
		default:
			f.graphsSeen = 0 // its graph may be gone already
			f.parked = append(f.parked, parkedBlock{*b, c.lane})
			return true
		}
	}
	return false
}

// unpark gives the heap the blocks that pick accepts, and reports whether there were any. The caller
// has the lock.
func (f *framework) unpark(pick func(*parkedBlock) bool) bool {
	all := f.parked
	f.parked = all[:0]
	for i := range all {
		if pick(&all[i]) {
			f.release(all[i].frameworkBlock)
		} else {
			f.parked = append(f.parked, all[i])
		}
	}
	clear(all[len(f.parked):])
	return len(f.parked) < len(all)
}

// unparkForEndedGraphs looks at the parked blocks only if a graph has been destroyed since it last did.
func (f *framework) unparkForEndedGraphs() {
	if ended := f.pool.graphsEnded.Load(); ended != f.graphsSeen {
		f.graphsSeen = ended
		f.unpark((*parkedBlock).graphDestroyed)
	}
}

func (b *parkedBlock) graphDestroyed() bool { return b.capture.line.Cover().Passed() }

func (b *parkedBlock) captureEnded() bool { return b.graphDestroyed() || b.capture.line.CaptureEnded() }

// unparkFor frees the one block that the framework's own allocator might give to a request on l.
func (f *framework) unparkFor(l *lane, size uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var best *parkedBlock
	for i := range f.parked {
		b := &f.parked[i]
		suits := b.origin.laneKey == l.laneKey && b.bytes/4 <= size && size <= b.bytes
		if suits && (best == nil || b.bytes < best.bytes) && b.captureEnded() {
			best = b
		}
	}
	if best != nil {
		addr := best.Addr()
		f.unpark(func(b *parkedBlock) bool { return b.Addr() == addr })
	}
}

// unparkAll is for a pool that is trimmed, or has run out.
func (p *pool) unparkAll() (found bool) {
	for _, f := range p.frameworks.load() {
		f.mu.Lock()
		found = f.unpark((*parkedBlock).captureEnded) || found
		f.mu.Unlock()
	}
	return found
}
