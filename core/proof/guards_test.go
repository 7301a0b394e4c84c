package proof

import (
	"fmt"
	"slices"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

var guardOperations = []operation{
	{"guard a buffer", 16, (*workload).guardBuffer, false},
	{"guard several", 5, (*workload).guardSeveral, false},
	{"guard on the host", 2, (*workload).guardOnHost, true},
	{"consume a buffer", 2, (*workload).consume, true},
	{"export a buffer", 2, (*workload).export, true},
	{"work under a guard", 4, (*workload).workUnderGuard, false},
	{"release a guard", 7, (*workload).releaseGuard, false},
	{"release after a wait", 1, (*workload).releaseSynchronized, true},
	{"synchronize a buffer", 1, (*workload).synchronizeBuffer, true},
}

type use struct {
	*buffer
	write bool
}

func (u use) String() string { return fmt.Sprintf("%v(write %t)", u.buffer, u.write) }

func (u use) conflicts() bool { return u.writing || u.write && u.readers > 0 }

// forbidden says whether the buffer's access flags rule the use out for kernels.
func (u use) forbidden() bool {
	return u.access == core.AccessRead && u.write || u.access == core.AccessWrite && !u.write
}

type guard struct {
	handle core.Guard
	stream *stream // nil on the host
	uses   []use
	addrs  []uint64
	// vague says that a capture began on the stream while it was open.
	vague bool
}

// merged has each buffer once, for writing if any of its uses is.
func merged(uses []use) (once []use) {
	for _, u := range uses {
		if i := slices.IndexFunc(once, func(o use) bool { return o.buffer == u.buffer }); i >= 0 {
			once[i].write = once[i].write || u.write
		} else {
			once = append(once, u)
		}
	}
	return once
}

// claim makes a call that guards buffers, and reports whether it succeeded. It must fail if the
// model has a conflict, and otherwise make the stream wait for no more than those buffers' uses.
func (w *workload) claim(s *stream, uses []use, byKernel bool, call func() error, expected ...core.Code) bool {
	w.logf("    %v on %v", uses, s)
	var allowed sim.Moment
	conflict, watched := false, s
	for _, u := range uses {
		conflict = conflict || u.conflicts() || byKernel && u.forbidden()
		if allowed = allowed.Join(u.placed).Join(u.written); u.write {
			allowed = allowed.Join(u.read)
		}
		if u.vague {
			watched = nil
		}
	}
	if conflict {
		defer w.limitWaits(s, sim.Moment{})()
		w.refused(call(), core.ErrConflict)
		return false
	}
	defer w.limitWaits(watched, allowed)()
	return w.ok(call(), expected...)
}

// settle notes the end of some uses, which later ones may wait for up to a moment.
func settle(uses []use, at sim.Moment, vague bool) {
	for _, u := range uses {
		if u.write {
			u.written = u.written.Join(at)
		} else {
			u.read = u.read.Join(at)
		}
		u.vague = u.vague || vague
		if u.arena != nil {
			u.arena.used, u.arena.vague = u.arena.used.Join(at), u.arena.vague || vague
		}
	}
}

// acquire takes a guard and works under it. The call may fill in where the buffers lie; if it does
// not, they follow one another from the guard's address on. It returns nil if the call fails.
func (w *workload) acquire(s *stream, uses []use, call func([]core.View) (core.Guard, error)) *guard {
	g, views := &guard{stream: s, uses: merged(uses)}, make([]core.View, len(uses))
	if !w.claim(s, uses, s != nil, func() (err error) { g.handle, err = call(views); return err }) {
		return nil
	}
	next, err := g.handle.Ptr()
	w.must(err)
	for _, u := range g.uses {
		if view := views[slices.IndexFunc(uses, func(o use) bool { return o.buffer == u.buffer })]; view.Ptr != 0 {
			next = view.Ptr
		}
		g.addrs = append(g.addrs, uint64(next))
		next += core.Ptr(u.words * wordBytes)
		if u.writing = u.write; !u.write {
			u.readers++
		}
	}
	if s != nil {
		s.holds++
	}
	w.guards = append(w.guards, g)
	w.logf("    guard %#x at %#x", g.handle, g.addrs)
	if s == nil || !s.capturing {
		w.work(g, s)
	}
	return g
}

func (w *workload) work(g *guard, s *stream) {
	for i, u := range g.uses {
		w.exercise(s, g.addrs[i], &u.memory, u.write)
	}
}

// guardable is a buffer, or a partitioned one.
type guardable interface {
	Read(core.Stream) (core.Guard, error)
	Write(core.Stream) (core.Guard, error)
	ReadBlocking() (core.Guard, error)
	WriteBlocking() (core.Guard, error)
}

func guardBy(b guardable, s *stream, write bool) (core.Guard, error) {
	switch {
	case s == nil && write:
		return b.WriteBlocking()
	case s == nil:
		return b.ReadBlocking()
	case write:
		return b.Write(s.handle)
	}
	return b.Read(s.handle)
}

func (w *workload) guardOne(s *stream, u use) *guard {
	return w.acquire(s, []use{u}, func([]core.View) (core.Guard, error) { return guardBy(u.handle, s, u.write) })
}

func (w *workload) guardAll(s *stream, uses []use) *guard {
	named := make([]core.Use, len(uses))
	for i, u := range uses {
		named[i] = core.Use{Buffer: u.handle, Write: u.write}
	}
	return w.acquire(s, uses, func(views []core.View) (core.Guard, error) { return s.handle.Guard(named, views) })
}

func (w *workload) keepOrRelease(g *guard) {
	const mostGuards = 6
	if g != nil && (len(w.guards) > mostGuards || !w.chance(4)) {
		w.release(g)
	}
}

func (w *workload) guardBuffer() {
	if b, s := w.anyBuffer(), w.anyStream(); b != nil && s != nil {
		w.keepOrRelease(w.guardOne(s, use{b, w.chance(3)}))
	}
}

func (w *workload) guardSeveral() {
	s := w.anyStream()
	if s == nil || w.anyBuffer() == nil {
		return
	}
	uses := make([]use, 2+w.dice.IntN(3))
	for i := range uses {
		uses[i] = use{w.anyBuffer(), w.chance(3)}
	}
	w.keepOrRelease(w.guardAll(s, uses))
}

func (w *workload) guardOnHost() {
	if b := w.anyBuffer(); b != nil {
		w.keepOrRelease(w.guardOne(nil, use{b, w.chance(2)}))
	}
}

func (w *workload) consume() {
	b, s := pickIf(w, w.buffers, func(b *buffer) bool { return !b.captured && !b.guarded() }), w.anyStream()
	if b == nil {
		return
	}
	if w.chance(4) {
		s = nil
	}
	g := w.acquire(s, []use{{b, false}}, func([]core.View) (core.Guard, error) {
		if s == nil {
			return b.handle.IntoReadBlocking()
		}
		return b.handle.IntoRead(s.handle)
	})
	if g != nil {
		w.forget(func(other *buffer) bool { return other == b })
		w.keepOrRelease(g)
	}
}

// export hands a buffer to an array, whose stream uses it before or after the guard's release.
func (w *workload) export() {
	b, s := w.anyBuffer(), w.anyStream()
	if b == nil || s == nil || s.device.user == nil {
		return
	}
	consumer := w.streamOf(pick(w, []*device{s.device, b.device}))
	if consumer == nil {
		return
	}
	g := w.guardOne(s, use{b, w.chance(2)})
	if g == nil {
		return
	}
	w.logf("    to %v", consumer)
	export, err := g.handle.Export(uintptr(consumer.raw))
	if !w.ok(err) {
		w.release(g)
		return
	}
	outlives := w.chance(2)
	if outlives {
		w.ok(g.handle.Release())
		w.refused(b.handle.Synchronize(), core.ErrConflict)
	}
	w.work(g, consumer)
	end(w, export, core.Export.Close)
	w.ok(g.handle.Release())
	w.released(g, w.moment(s), outlives || consumer != s || s.raw == driver.Legacy && b.device != s.device)
}

func (w *workload) workUnderGuard() {
	if g := pick(w, w.guards); g != nil && (g.stream == nil || !g.stream.capturing) {
		w.logf("    guard %#x", g.handle)
		w.work(g, g.stream)
	}
}

func (w *workload) releaseGuard() {
	if g := pick(w, w.guards); g != nil {
		w.release(g)
	}
}

// release ends a guard in any of the ways that do not block.
func (w *workload) release(g *guard) {
	s, by := g.stream, w.anyStream()
	switch way := w.dice.IntN(12); {
	case way == 0:
		w.discard(g)
	case way < 4 && s == nil && by != nil:
		w.releaseAt(g, by)
	case way == 1 && s.usable():
		w.releaseAt(g, s)
	default:
		w.releaseHere(g)
	}
	if _, err := g.handle.Ptr(); err == nil {
		w.failf("a released guard gave an address")
	}
}

func (w *workload) discard(g *guard) {
	w.logf("    discard guard %#x", g.handle)
	core.Discard(core.Handle(g.handle))
	if s := g.stream; s != nil && s.lasting {
		w.drainDiscards()
	} else if s != nil {
		s.noteDiscard()
	}
	w.released(g, sim.Moment{}, true) // a stream that is not lasting may die here
	w.drainDiscards()
}

func (w *workload) releaseHere(g *guard) {
	s := g.stream
	w.logf("    release guard %#x", g.handle)
	w.ok(g.handle.Release())
	if s != nil && s.closed { // and so perhaps destroyed by now
		s, g.vague = nil, true
	}
	w.released(g, w.moment(s), g.vague)
}

// releaseAt ends a guard with a fence, for work on a stream that need not be the guard's.
func (w *workload) releaseAt(g *guard, by *stream) {
	w.logf("    release guard %#x at a fence of %v", g.handle, by)
	w.work(g, by)
	fence, err := by.handle.Fence()
	if w.ok(err) && w.ok(g.handle.ReleaseAt(fence)) {
		w.must(fence.Close())
	} else {
		w.synchronize(by)
		w.ok(g.handle.Release())
	}
	w.released(g, w.moment(by), g.vague)
}

func (w *workload) releaseSynchronized() {
	if g := pick(w, w.guards); g != nil && (g.stream == nil || !g.stream.capturing) {
		w.logf("    guard %#x", g.handle)
		if g.stream != nil {
			w.synchronize(g.stream)
		}
		w.must(g.handle.ReleaseSynchronized())
		w.released(g, sim.Moment{}, false)
	}
}

// synchronize waits for a stream without the pool's knowledge.
func (w *workload) synchronize(s *stream) {
	w.own(func() error { return s.device.own.SynchronizeStream(s.raw) })
}

func (w *workload) released(g *guard, at sim.Moment, vague bool) {
	remove(&w.guards, g)
	for _, u := range g.uses {
		if u.writing = false; !u.write {
			u.readers--
		}
	}
	settle(g.uses, at, vague)
	if g.stream != nil {
		w.letGo(g.stream)
	}
}

func (w *workload) synchronizeBuffer() {
	if b := w.anyBuffer(); b != nil {
		w.claim(nil, []use{{b, true}}, false, b.handle.Synchronize)
	}
}
