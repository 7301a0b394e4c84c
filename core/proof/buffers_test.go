package proof

import (
	"fmt"
	"slices"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver/sim"
)

var bufferOperations = []operation{
	{"allocate a buffer", 12, (*workload).allocBuffer, false},
	{"close a buffer", 12, (*workload).closeBuffer, false},
	{"wrap memory", 1, (*workload).wrapMemory, true},
}

var partitionOperations = []operation{
	{"partition a buffer", 3, (*workload).partition, false},
	{"allocate in parts", 1, (*workload).allocWhole, false},
	{"guard all parts", 3, (*workload).guardWhole, true},
	{"close all parts", 1, (*workload).closeWhole, false},
}

var scopeOperations = []operation{
	{"open a scope", 2, (*workload).openScope, false},
	{"allocate a temporary", 4, (*workload).allocTemporary, false},
	{"end a scope", 2, (*workload).closeScope, false},
}

const mostBuffers = 32

type buffer struct {
	memory
	*allocation
	id      int
	handle  core.Buffer
	readers int
	writing bool
	closed  bool
	// written and read are the most that a guard may wait for.
	written, read sim.Moment
}

// An allocation is what the parts of one buffer share.
type allocation struct {
	device *device
	access core.Access
	scope  *scope
	arena  *arena
	// placed is the most that the memory's earlier owners, or its moves, may make a guard wait for.
	placed sim.Moment
	// vague says that it was released without a fence of its own, so a guard may wait for more.
	vague bool
	// captured keeps all but the open capture from using it.
	captured bool
}

func (b *buffer) String() string { return fmt.Sprintf("b%d", b.id) }

func (b *buffer) guarded() bool { return b.writing || b.readers > 0 }

func (w *workload) anyBuffer() *buffer {
	return pickIf(w, w.buffers, func(b *buffer) bool { return !b.captured })
}

func (w *workload) addBuffer(handle core.Buffer, m memory, a *allocation) *buffer {
	b := &buffer{memory: m, allocation: a, id: w.newID(), handle: handle}
	w.logf("    %v: %d bytes, pinned %t", b, m.words*wordBytes, m.pinned)
	w.buffers = append(w.buffers, b)
	return b
}

// forget takes note of buffers that have been closed.
func (w *workload) forget(closed func(*buffer) bool) {
	w.buffers = slices.DeleteFunc(w.buffers, func(b *buffer) bool {
		if b.closed = closed(b); b.closed {
			_, err := b.handle.Info()
			if err == nil {
				w.failf("%v is still open", b)
			}
		}
		return b.closed
	})
}

func (w *workload) randomMemory() (memory, core.BufferOptions) {
	switch w.dice.IntN(24) {
	case 0:
		return memory{}, core.BufferOptions{}
	case 1, 2, 3, 4:
		return memory{words: w.upTo(64 << 10), pinned: true}, core.BufferOptions{Memory: core.MemoryPinned}
	}
	return memory{words: w.size()}, core.BufferOptions{}
}

// newBuffer makes an allocation on s, which may be nil, and returns nil if that fails.
func (w *workload) newBuffer(a allocation, s *stream, alloc func(int, core.BufferOptions) (core.Buffer, error)) *buffer {
	m, options := w.randomMemory()
	w.logf("    for %v", s)
	defer w.limitAllocation(s)()
	handle, err := alloc(m.words, options)
	if !w.allocated(a.device, err) {
		return nil
	}
	a.placed, a.vague = w.moment(s), s != nil && s.vague
	// With no stream it may start on pending memory, and keeps that if there is no room to trade it.
	a.vague = a.vague || s == nil && a.device.tight && a.arena == nil
	return w.addBuffer(handle, m, &a)
}

func (w *workload) allocOn(d *device, s *stream) *buffer {
	return w.newBuffer(allocation{device: d}, s, func(words int, options core.BufferOptions) (core.Buffer, error) {
		return d.pool.Alloc(words, wordBytes, s.orNone(), options)
	})
}

func (w *workload) allocBuffer() {
	if len(w.buffers) >= mostBuffers {
		return
	}
	d := pick(w, w.devices)
	s := w.streamOf(d)
	if w.chance(6) {
		s = nil
	}
	w.firstWrite(w.allocOn(d, s), s)
}

// firstWrite mostly gives a new buffer contents, and mostly on the stream that it was meant for.
func (w *workload) firstWrite(b *buffer, s *stream) {
	if s == nil || w.chance(3) {
		s = w.anyStream()
	}
	if b != nil && s != nil && !w.chance(8) {
		if g := w.guardOne(s, use{b, true}); g != nil {
			w.release(g)
		}
	}
}

func (w *workload) closeBuffer() {
	if b := w.anyBuffer(); b != nil {
		w.endBuffer(b)
	}
}

func (w *workload) endBuffer(b *buffer) {
	w.logf("    close %v", b)
	end(w, b.handle, core.Buffer.Close)
	w.forget(func(other *buffer) bool { return other == b })
}

// wrapMemory lends a block to guards, and writes it from the host as soon as it is given back.
func (w *workload) wrapMemory() {
	lent := pickIf(w, w.blocks, func(b *block) bool { return b.owner.usable() && len(b.readers) == 0 })
	if lent == nil || w.capture != nil || w.injecting {
		return
	}
	w.logf("    %v on %v", lent, lent.owner)
	notices := make(chan error, 1)
	handle, err := lent.device.pool.Wrap(lent.ptr, lent.words, wordBytes, lent.owner.handle, core.BufferOptions{},
		func(err error) { notices <- err })
	w.must(err)
	b := w.addBuffer(handle, lent.memory, &allocation{device: lent.device, placed: w.moment(lent.owner)})
	for range w.dice.IntN(4) {
		if g := w.guardOne(w.anyStream(), use{b, w.chance(2)}); g != nil {
			w.release(g)
		}
	}
	w.endBuffer(b)
	w.awaitNotice(notices)
	lent.memory = b.memory
	w.exercise(nil, uint64(lent.ptr), &lent.memory, true)
}

// randomRanges cuts so many words into a few ranges, which may be empty or leave gaps.
func (w *workload) randomRanges(words int, gaps bool) (ranges []core.Range) {
	for from, left := 0, 1+w.dice.IntN(3); left > 0; left-- {
		count := words - from
		if left > 1 || gaps {
			count = w.dice.IntN(count + 1)
		}
		ranges, from = append(ranges, core.Range{Offset: from, Count: count}), from+count
		if gaps {
			from += w.dice.IntN(words-from+1) / 4
		}
	}
	return ranges
}

func (w *workload) partition() {
	b := w.anyBuffer()
	if b == nil || len(w.buffers) >= mostBuffers {
		return
	}
	ranges := w.randomRanges(b.words, w.chance(2))
	w.logf("    %v into %v", b, ranges)
	handles := make([]core.Buffer, len(ranges))
	err := b.handle.Partition(ranges, handles)
	if b.guarded() {
		w.refused(err, core.ErrConflict)
		return
	}
	w.must(err)
	w.forget(func(other *buffer) bool { return other == b })
	for i, r := range ranges {
		part := w.addBuffer(handles[i], memory{r.Count, b.pinned, b.slice(r.Offset, r.Offset+r.Count, 0)}, b.allocation)
		part.written, part.read = b.written, b.read
	}
}

// A whole is a partitioned buffer.
type whole struct {
	handle core.Partitioned
	parts  []*buffer
}

func (w *workload) allocWhole() {
	s := w.anyStream()
	if s == nil || len(w.buffers) >= mostBuffers {
		return
	}
	m, options := w.randomMemory()
	ranges := w.randomRanges(m.words, false)
	handle, err := s.device.pool.AllocPartitioned(m.words, wordBytes, ranges, s.handle, options)
	if !w.allocated(s.device, err) {
		return
	}
	all, a := &whole{handle: handle}, &allocation{device: s.device, placed: w.moment(s), vague: s.vague}
	for i, r := range ranges {
		part, err := handle.Part(i)
		w.must(err)
		all.parts = append(all.parts, w.addBuffer(part, memory{words: r.Count, pinned: m.pinned}, a))
	}
	w.wholes = append(w.wholes, all)
}

func (w *workload) guardWhole() {
	all := pickIf(w, w.wholes, func(all *whole) bool {
		return !slices.ContainsFunc(all.parts, func(b *buffer) bool { return b.closed || b.captured })
	})
	if all == nil {
		return
	}
	s, write := w.anyStream(), w.chance(2)
	if w.chance(6) {
		s = nil
	}
	uses := make([]use, len(all.parts))
	for i, b := range all.parts {
		uses[i] = use{b, write}
	}
	w.keepOrRelease(w.acquire(s, uses, func([]core.View) (core.Guard, error) {
		return guardBy(all.handle, s, write)
	}))
}

func (w *workload) closeWhole() {
	if all := pickIf(w, w.wholes, func(all *whole) bool { return !all.parts[0].captured }); all != nil {
		w.endWhole(all)
	}
}

func (w *workload) endWhole(all *whole) {
	w.logf("    close %v", all.parts)
	remove(&w.wholes, all)
	end(w, all.handle, core.Partitioned.Close)
	w.forget(func(b *buffer) bool { return b.allocation == all.parts[0].allocation })
}

type scope struct {
	handle core.Scope
	stream *stream
	outer  *scope
}

func (s *scope) within(other *scope) bool { return s != nil && (s == other || s.outer.within(other)) }

func (w *workload) usableScope() *scope {
	return pickIf(w, w.scopes, func(s *scope) bool { return s.stream.usable() })
}

func (w *workload) openScope() {
	const mostScopes = 4
	opened := &scope{stream: w.anyStream()}
	if opened.stream == nil || len(w.scopes) >= mostScopes {
		return
	}
	var err error
	if outer := w.usableScope(); outer != nil && w.chance(2) {
		opened.stream, opened.outer = outer.stream, outer
		opened.handle, err = outer.handle.Scope()
	} else {
		opened.handle, err = opened.stream.device.pool.Scope(opened.stream.handle)
	}
	if w.logf("    %#x on %v", opened.handle, opened.stream); w.ok(err) {
		w.scopes = append(w.scopes, opened)
	}
}

func (w *workload) allocTemporary() {
	in := w.usableScope()
	if in == nil || len(w.buffers) >= mostBuffers {
		return
	}
	alloc := func(words int, options core.BufferOptions) (core.Buffer, error) {
		return in.handle.Alloc(words, wordBytes, options)
	}
	w.firstWrite(w.newBuffer(allocation{device: in.stream.device, scope: in}, in.stream, alloc), in.stream)
}

func (w *workload) closeScope() {
	if ended := pick(w, w.scopes); ended != nil {
		w.endScope(ended)
	}
}

func (w *workload) endScope(ended *scope) {
	w.logf("    end %#x", ended.handle)
	end(w, ended.handle, core.Scope.End)
	w.scopes = slices.DeleteFunc(w.scopes, func(s *scope) bool { return s.within(ended) })
	w.forget(func(b *buffer) bool { return b.scope.within(ended) })
}
