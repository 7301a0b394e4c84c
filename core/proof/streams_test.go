package proof

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

var streamOperations = []operation{
	{"open a stream", 3, (*workload).openStream, false},
	{"close a stream", 2, (*workload).closeStream, false},
	{"reuse a stream's handle", 2, (*workload).respawnStream, false},
	{"wait for another stream", 2, (*workload).joinStreams, false},
	{"wait on the host", 1, (*workload).waitOnHost, true},
}

type stream struct {
	id     int
	device *device
	handle core.Stream
	raw    driver.Stream
	// foreign streams are the workload's to destroy, once they are closed and nothing holds them.
	foreign, lasting  bool
	closed, capturing bool
	holds             int // guards and transactions
	// vague says that one of those was discarded, so its memory may come with a context-wide fence.
	vague bool
}

func (s *stream) String() string {
	if s == nil {
		return "the host"
	}
	return fmt.Sprintf("s%d", s.id)
}

// orNone is the handle for calls in which the stream is optional.
func (s *stream) orNone() core.Stream {
	if s == nil {
		return 0
	}
	return s.handle
}

// usable says whether calls may name the stream, and work queued on it would run.
func (s *stream) usable() bool { return s != nil && !s.closed && !s.capturing }

func (w *workload) anyStream() *stream { return w.streamOf(nil) }

// streamOf picks a usable stream of a device, or with nil, of any.
func (w *workload) streamOf(d *device) *stream {
	return pick(w, slices.DeleteFunc(slices.Clone(w.streams), func(s *stream) bool {
		return !s.usable() || d != nil && s.device != d
	}))
}

func (w *workload) addStream(s stream) *stream {
	s.id = w.newID()
	w.logf("    %v: %#x of pool %#x, foreign %t, lasting %t", &s, s.raw, s.device.pool, s.foreign, s.lasting)
	w.streams = append(w.streams, &s)
	return &s
}

// addOwnStream does not ask for the stream's handle, since that takes it off the pool's fastest paths.
func (w *workload) addOwnStream(d *device) {
	if handle, err := d.pool.NewStream(); w.ok(err) {
		w.addStream(stream{device: d, handle: handle, raw: driver.Stream(d.watch.newest.Load()), lasting: true})
	}
}

func (w *workload) openStream() {
	const mostStreams = 7
	d := pick(w, w.devices)
	switch {
	case len(w.streams) >= mostStreams:
	case d.user == nil || w.chance(3):
		w.addOwnStream(d)
	case w.chance(6):
		w.wrapStream(stream{device: d, raw: driver.Legacy, lasting: true})
	default:
		w.addForeignStream(d, w.chance(3))
	}
}

func (w *workload) addForeignStream(d *device, lasting bool) {
	if raw, err := d.user.CreateStream(); w.granted(err) {
		w.wrapStream(stream{device: d, raw: raw, foreign: true, lasting: lasting})
	}
}

func (w *workload) wrapStream(s stream) {
	var err error
	if s.handle, err = s.device.pool.WrapStream(uintptr(s.raw), s.lasting); w.ok(err) {
		w.addStream(s)
	} else if s.foreign {
		w.must(s.device.user.DestroyStream(s.raw))
	}
}

func (w *workload) closeStream() {
	if s := w.anyStream(); s != nil && len(w.streams) > 2 {
		w.endStream(s)
	}
}

func (w *workload) endStream(s *stream) {
	w.logf("    close %v", s)
	remove(&w.streams, s)
	s.closed = true
	s.holds++
	switch {
	case s.foreign && !s.lasting && w.chance(2):
		defer end(w, s.handle, core.Stream.Close) // the stream may die first
	case s.foreign && w.chance(3):
		core.Discard(core.Handle(s.handle)) // or as soon as a finalizer has let go of it
		defer w.drainDiscards()
	default:
		end(w, s.handle, core.Stream.Close)
	}
	w.letGo(s)
}

func (s *stream) noteDiscard() { s.vague = s.vague || !s.lasting }

func (w *workload) letGo(s *stream) {
	if s.holds--; s.holds == 0 && s.closed && s.foreign {
		w.must(s.device.user.DestroyStream(s.raw))
	}
}

// respawnStream destroys a foreign stream with its work pending, and does not tell the pool that
// another has its handle.
func (w *workload) respawnStream() {
	old := pickIf(w, w.streams, func(s *stream) bool { return s.usable() && !s.lasting && s.holds == 0 })
	if old == nil {
		return
	}
	w.logf("    destroy %v", old)
	remove(&w.streams, old)
	old.closed = true
	w.must(old.device.user.DestroyStream(old.raw))
	raw, err := old.device.user.CreateStream()
	if !w.granted(err) {
		w.must(old.handle.Close())
		return
	}
	heir := stream{device: old.device, handle: old.handle, raw: raw, foreign: true}
	if raw == old.raw {
		w.addStream(heir)
		return
	}
	w.must(old.handle.Close())
	w.wrapStream(heir)
}

func (w *workload) joinStreams() {
	if first, then := w.anyStream(), w.anyStream(); first != then {
		w.order(first, then)
	}
}

// order makes one stream wait for another through a fence, and reports whether it does.
func (w *workload) order(first, then *stream) bool {
	w.logf("    %v waits for %v", then, first)
	fence, err := first.handle.Fence()
	if !w.ok(err) {
		return false
	}
	defer end(w, fence, core.Fence.Close)
	defer w.limitWaits(then, w.moment(first))()
	return w.ok(then.handle.Wait(fence))
}

func (w *workload) waitOnHost() {
	s := w.anyStream()
	if s == nil {
		return
	}
	w.logf("    for %v", s)
	queued := w.moment(s)
	if w.awaitStream(s) && !queued.Known() {
		w.failf("the wait ended before the work of %v", s)
	}
}

// awaitStream waits in one of the ways that there are, and reports whether it did.
func (w *workload) awaitStream(s *stream) bool {
	if w.chance(4) {
		return w.ok(s.handle.Synchronize())
	}
	fence, err := s.handle.Fence()
	if !w.ok(err) {
		return false
	}
	defer end(w, fence, core.Fence.Close)
	switch w.dice.IntN(4) {
	case 0:
		done, err := fence.Done()
		return w.ok(err) && done
	case 1:
		return w.ok(fence.Wait(patience))
	case 2:
		notices := make(chan error, 1)
		return w.ok(fence.Notify(func(err error) { notices <- err })) && w.awaitNotice(notices)
	}
	return w.ok(fence.Wait(-1))
}

func (w *workload) awaitNotice(notices chan error) bool {
	select {
	case err := <-notices:
		return w.ok(err)
	case <-time.After(patience):
		w.failf("a notice never came")
		return false
	}
}

// moment is the end of the stream's work so far. Only the simulator can tell.
func (w *workload) moment(s *stream) sim.Moment {
	if s == nil || w.sim == nil {
		return sim.Moment{}
	}
	m, err := s.device.sim.Moment(s.raw)
	w.must(err)
	return m
}

// limitWaits returns a check for false order: that the stream has come to wait for nothing beyond
// allowed. A fence that could not be recorded on time covers more, so failures suspend it.
func (w *workload) limitWaits(s *stream, allowed sim.Moment) (verify func()) {
	if s == nil || w.sim == nil || w.injected {
		return func() {}
	}
	allowed = allowed.Join(w.moment(s))
	return func() {
		extra, err := s.device.sim.WaitsBeyond(s.raw, allowed)
		if w.must(err); len(extra) > 0 {
			w.failf("false order: %v waits for %v", s, extra)
		}
	}
}

// limitAllocation is limitWaits for an allocation, which below the limit waits for nothing.
func (w *workload) limitAllocation(s *stream) (verify func()) {
	if s != nil && s.device.tight {
		s = nil
	}
	return w.limitWaits(s, sim.Moment{})
}
