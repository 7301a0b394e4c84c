package core

import "github.com/gpupool/gpupool/core/internal/fence"

// Guard is permission to read or write buffers, and the only source of their addresses. A buffer
// has many readers or one writer: a guard that conflicts with a live one fails at once.
type Guard Handle

// Use is one buffer of a guard over several.
type Use struct {
	// Buffer is the buffer to guard.
	Buffer Buffer
	// Write asks to write it, and not only to read.
	Write bool
}

// View is where a guarded buffer lies.
type View struct {
	// Ptr is the device address, or zero if the buffer is empty.
	Ptr Ptr
	// Bytes is the buffer's size.
	Bytes int
}

// Read lets the stream read the buffer: what it queues until the release follows the last write.
//
//gpupool:parent b stream
func (b Buffer) Read(stream Stream) (Guard, error) { return b.guard(stream, intent{}) }

// Write lets the stream read and write the buffer: what it queues until the release follows the
// last write and every read since.
//
//gpupool:parent b stream
func (b Buffer) Write(stream Stream) (Guard, error) { return b.guard(stream, intent{write: true}) }

// ReadBlocking waits for the last write, and then lets anyone read the buffer. The reading must
// be over at the release, unless that is [Guard.ReleaseAt].
//
//gpupool:parent b
//gpupool:blocking
func (b Buffer) ReadBlocking() (Guard, error) { return b.guardBlocking(intent{}) }

// WriteBlocking waits for the last write and every read since, and then lets anyone write the
// buffer. The writing must be over at the release, unless that is [Guard.ReleaseAt].
//
//gpupool:parent b
//gpupool:blocking
func (b Buffer) WriteBlocking() (Guard, error) { return b.guardBlocking(intent{write: true}) }

// IntoRead is [Buffer.Read] of a buffer that has no guard, and that is freed on the release.
//
//gpupool:consumes b
//gpupool:parent b stream
func (b Buffer) IntoRead(stream Stream) (Guard, error) {
	return b.consumedBy(b.guard(stream, intent{alone: true}))
}

// IntoReadBlocking is [Buffer.ReadBlocking] of a buffer that has no guard, and that is freed on
// the release.
//
//gpupool:consumes b
//gpupool:parent b
//gpupool:blocking
func (b Buffer) IntoReadBlocking() (Guard, error) {
	return b.consumedBy(b.guardBlocking(intent{alone: true}))
}

func (b Buffer) consumedBy(g Guard, err error) (Guard, error) {
	if err != nil {
		return 0, err
	}
	return g, b.Close()
}

func (b Buffer) guard(stream Stream, want intent) (Guard, error) {
	g, err := stream.begin()
	if err != nil {
		return 0, err
	}
	return g.publishOnly(b, want)
}

func (b Buffer) guardBlocking(want intent) (Guard, error) {
	g, err := b.onHost()
	if err != nil {
		return 0, err
	}
	return g.publishOnly(b, want)
}

func (g *access) publishOnly(b Buffer, want intent) (Guard, error) {
	found, err := g.claim(b, want)
	if err := g.awaitOrCancel(err); err != nil {
		return 0, err
	}
	return g.publish(found), nil
}

// Guard guards several buffers on the stream, all or none, and tells where each lies.
// One fence releases them all. A buffer that is named for both reading and writing is written.
//
//gpupool:out views
//gpupool:parent s
func (s Stream) Guard(uses []Use, views []View) (Guard, error) {
	if len(views) != len(uses) {
		return 0, fail(ErrInvalidArgument, "there are %d buffers and room for %d views", len(uses), len(views))
	}
	g, err := s.begin()
	if err != nil {
		return 0, err
	}
	var first, found region
	for i := 0; i < len(uses) && err == nil; i++ {
		found, err = g.claim(uses[i].Buffer, intent{write: uses[i].Write})
		if views[i] = (View{Ptr(found.addr), found.bytes()}); i == 0 {
			first = found
		}
	}
	if err := g.awaitOrCancel(err); err != nil {
		clear(views)
		return 0, err
	}
	return g.publish(first), nil
}

func (g *access) publish(shown region) Guard {
	g.ptr.Store(shown.addr)
	g.bytes.Store(uint64(shown.bytes()))
	g.hostView.Store(shown.memory == MemoryPinned && g.lane.line == nil)
	g.slot.Tag(uint8(g.lane.base().watch))
	return Guard(g.slot.Publish())
}

// view is the guard's first buffer.
func (g Guard) view() (_ View, onHost bool, _ error) {
	if slot := accesses.Get(uint64(g)); slot != nil {
		state := &slot.Value
		view, onHost := View{Ptr(state.ptr.Load()), int(state.bytes.Load())}, state.hostView.Load()
		if slot.Is(uint64(g)) {
			return view, onHost, nil
		}
	}
	return View{}, false, accesses.refuse(g)
}

// Ptr is the buffer's device address, or zero if it is empty; of several, the first's. It is good
// for work queued before the release.
//
//gpupool:property
func (g Guard) Ptr() (Ptr, error) {
	view, _, err := g.view()
	return view.Ptr, err
}

// Bytes is the buffer's size; of several, the first's.
//
//gpupool:property
func (g Guard) Bytes() (int, error) {
	view, _, err := g.view()
	return view.Bytes, err
}

// HostPtr is a pinned buffer's address on the host. Only a blocking guard has one, as only that
// has waited for the device.
//
//gpupool:property
func (g Guard) HostPtr() (Ptr, error) {
	view, onHost, err := g.view()
	if err == nil && !onHost {
		return 0, fail(ErrInvalidArgument, "only a blocking guard on a pinned buffer has a host address")
	}
	return view.Ptr, err
}

// end makes the handle stale. Of any number of calls, one gets the access.
func (g Guard) end() (*access, error) {
	if slot := accesses.Get(uint64(g)); slot != nil && slot.End(uint64(g)) {
		return &slot.Value, nil
	}
	return nil, accesses.refuseClose(g)
}

// Release ends the guard. Later guards follow the work that its stream has been given by now.
//
//gpupool:destructor
//gpupool:vouched
func (g Guard) Release() error {
	g, how := vouchedFor(g, exact)
	state, err := g.end()
	if state == nil {
		return err
	}
	return state.release(how)
}

// ReleaseAt ends the guard with a fence that covers the work done under it, and records none. Many
// guards may share one fence, and a blocking guard may so end before the work that it started.
//
//gpupool:consumes g
func (g Guard) ReleaseAt(fence Fence) error {
	at, err := fence.get()
	if err != nil {
		return err
	}
	state, err := g.end()
	if state == nil {
		return err
	}
	return state.finishAt(at)
}

// finishAt ends the access at a user's fence, or gives it back its handle.
func (g *access) finishAt(at point) error {
	err := g.lane.pool.sameDriver(at.pool, "fence")
	if err == nil && at.fence.Line.Capture() != g.lane.capture() {
		err = fail(ErrCapture, "a guard and its fence must be of the same graph capture, or both of none")
	}
	if err != nil {
		g.slot.Publish()
		return err
	}
	g.finish(fence.Set{at.fence})
	return nil
}

// ReleaseSynchronized ends a guard whose work is known to be over, and records nothing.
//
//gpupool:consumes g
func (g Guard) ReleaseSynchronized() error {
	state, err := g.end()
	if state == nil {
		return err
	}
	if err := state.lane.refuseCapture("finishing work"); err != nil {
		state.slot.Publish()
		return err
	}
	state.finish(nil)
	return nil
}

func (g Guard) abandon() error {
	state, err := g.end()
	if state == nil {
		return err
	}
	return state.release(unattended)
}
