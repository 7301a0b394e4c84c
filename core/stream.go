package core

import (
	"errors"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/watch"
)

// Stream is an ordered queue of device work.
//
//gpupool:vouched
type Stream Handle

// HostFunc is a function that a stream runs on a thread of the driver. It must not call CUDA, nor
// the pool except to discard a handle.
type HostFunc func()

var streams = newDirectory[Stream, stream](streamKind)

type stream struct {
	owned
	lasting   bool
	withdrawn atomic.Bool // its promise that the stream is lasting
	// lane changes only if the driver gives a foreign handle to a new stream. It is nil once closed.
	lane atomic.Pointer[lane]
}

// NewStream creates a stream, which does not synchronize with the legacy one.
//
//gpupool:parent p
func (p Pool) NewStream() (Stream, error) {
	entered, err := p.enter()
	if err != nil {
		return 0, err
	}
	defer entered.leave()
	l, err := entered.pool.newOwnLane()
	if err != nil {
		return 0, err
	}
	return l.publish(true)
}

// WrapStream lets the pool use a CUstream that the caller owns. Handles 0 and 1 are the legacy
// stream; 2, which is a different stream on each thread, is refused.
//
// Say lasting only if the stream will outlive the result: frees on it then cost no event. Any
// other stream is touched only during calls that name it and while a guard or transaction on it
// is open, and may be destroyed at any other time.
//
//gpupool:parent p
//gpupool:optional lasting
func (p Pool) WrapStream(handle uintptr, lasting bool) (Stream, error) {
	entered, err := p.enter()
	if err != nil {
		return 0, err
	}
	defer entered.leave()
	raw := max(driver.Stream(handle), driver.Legacy)
	if err := entered.pool.refuseForeign(); err != nil {
		return 0, err
	}
	if raw == driver.PerThread {
		return 0, fail(ErrInvalidArgument, "handle 2 is a different stream on each thread, so it cannot be kept: create a stream")
	}
	l, err := entered.pool.foreignLane(laneKey{stream: raw}, lasting)
	if err != nil {
		return 0, err
	}
	return l.publish(lasting || raw == driver.Legacy || l.own)
}

func (p *pool) refuseForeign() error {
	if !p.info.ForeignStreams {
		return fail(ErrUnsupported, "foreign streams need CUDA, and this pool is on %s", deviceName(p.info))
	}
	return nil
}

// foreignLane returns, held, the lane of whichever stream has the handle now.
func (p *pool) foreignLane(key laneKey, lasting bool) (*lane, error) {
	raw := key.stream
	id, err := p.identify(raw)
	if err != nil {
		return nil, classify(err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	l := p.byKey[key]
	// A capturing stream has no id. Unless it is lasting, each call after the capture asks again.
	if l == nil || !l.own && raw != driver.Legacy && (id != 0 && id != l.id || id == 0 && lasting) || !l.hold() {
		l = p.newLane(key, p.timelines.New(raw))
		l.id = id
		if raw != driver.Legacy && key.framework == nil {
			l.watch = watch.Claim()
		}
		p.byKey[key] = l
	}
	l.expose()
	return l, nil
}

// identify checks that a stream is of the pool's context, and returns its id. The legacy stream
// needs none, and one that is capturing cannot be asked: for those it is zero.
func (p *pool) identify(raw driver.Stream) (uint64, error) {
	if raw == driver.Legacy {
		return 0, nil
	}
	context, err := p.device.StreamContext(raw)
	if err != nil {
		return 0, err
	}
	if context != p.info.Context {
		return 0, fail(ErrInvalidArgument, "stream %#x belongs to another context than the pool's", uintptr(raw))
	}
	if capture, err := p.device.Capture(raw); capture != 0 || err != nil {
		return 0, err
	}
	return p.device.StreamID(raw)
}

// newStream takes over the caller's hold on l.
func (l *lane) newStream(lasting bool) *stream {
	s := &stream{owned: owned{l.pool}, lasting: lasting}
	s.lane.Store(l)
	if lasting {
		l.pool.mu.Lock()
		defer l.pool.mu.Unlock()
		l.promises.Add(1)
		l.line.SetLasting()
		if l.line.Capturable() {
			l.expose()
		}
	}
	return s
}

// publish turns the caller's hold on l into a handle.
func (l *lane) publish(lasting bool) (Stream, error) {
	var watched watch.Slot
	if lasting {
		watched = l.watch
	}
	s := l.newStream(lasting)
	h, err := streams.putWatched(s, watched)
	if err != nil {
		s.close()
	} else if l.pool.closed.Load() { // Close may have passed this handle by
		_ = h.Close()
		return 0, pools.refuse(l.pool.handle)
	}
	return h, err
}

// Close ends the handle without waiting. Work that is queued still runs, and open guards stay
// good. The pool destroys a stream of its own, and leaves a foreign one alone.
//
//gpupool:destructor
func (s Stream) Close() error {
	state, err := streams.remove(s)
	if state != nil {
		state.close()
	}
	return err
}

func (s *stream) close() {
	l := s.lane.Swap(nil)
	defer l.leave()
	if l.own {
		// A capture's lane keeps the stream from being destroyed under it.
		if c, _ := l.inCapture(); c != nil {
			c.leave()
		}
		return
	}
	if s.lasting {
		s.pool.mu.Lock()
		defer s.pool.mu.Unlock()
		if s.withdraw(l) {
			l.watch.Stop()
			s.pool.timelines.Detach(l.line)
		}
	}
}

// withdraw ends the handle's promise that the stream is lasting, and reports whether none is left.
func (s *stream) withdraw(l *lane) bool {
	if !s.withdrawn.Swap(true) {
		l.promises.Add(-1)
	}
	return l.promises.Load() == 0
}

// forsake lets the owner of a foreign stream destroy it before the handle is closed.
func (s *stream) forsake() {
	if l := s.lane.Load(); l != nil && s.lasting && !l.own && l.stream != driver.Legacy && s.withdraw(l) {
		s.pool.timelines.Forsake(l.line)
	}
}

// enter finds out what the stream is doing now, and holds that lane for one call.
func (s Stream) enter() (*lane, error) {
	drainDiscards()
	s, vouched := watch.Strip(s)
	state, err := streams.get(s)
	if err != nil {
		return nil, err
	}
	l, err := state.enter(vouched)
	if err != nil && errors.Is(err, errClosed) {
		err = streams.refuse(s)
	}
	return l, err
}

// errClosed stands for an error that only a caller with the handle can word.
var errClosed = errors.New("closed")

func (s *stream) enter(vouched bool) (*lane, error) {
	if err := s.pool.device.Fault(); err != nil {
		return nil, classify(err)
	}
	for {
		l := s.lane.Load()
		if l == nil {
			return nil, errClosed
		}
		if !l.hold() {
			continue
		}
		if vouched {
			return l, nil
		}
		if c, err := l.inCapture(); c != nil || err != nil {
			l.leave()
			return c, err
		}
		if s.lasting {
			return l, nil
		}
		id, err := l.pool.device.StreamID(l.stream)
		if err == nil && id == l.id {
			return l, nil
		}
		if err == nil {
			err = s.rebind(l)
		}
		if l.leave(); err != nil {
			return nil, classify(err)
		}
	}
}

// glance is enter for work that cannot touch the driver, and so needs no hold on the lane. It
// returns nil wherever there is more to find out or to report.
func (s Stream) glance(p Pool) *lane {
	s, vouched := watch.Strip(s)
	slot := streams.Get(uint64(s))
	if slot == nil || discards.any.Load() {
		return nil
	}
	state := slot.Value.Load()
	if !slot.Is(uint64(s)) || !state.lasting || state.pool.handle != p || state.pool.device.Fault() != nil {
		return nil
	}
	if l := state.lane.Load(); l != nil && (vouched || !l.mayCapture()) {
		return l
	}
	return nil
}

// rebind follows a foreign handle to the stream that has it now.
func (s *stream) rebind(old *lane) error {
	l, err := s.pool.foreignLane(old.laneKey, false)
	if err != nil {
		return err
	}
	if l.own {
		l.leave()
		return fail(ErrInvalidHandle, "the foreign stream has been destroyed")
	}
	if s.lane.CompareAndSwap(old, l) {
		l = old
	}
	l.leave()
	return nil
}

// Handle is the stream's CUstream, for launching work on it. Since the holder may begin a graph
// capture, the pool asks the driver about that in each later call on the stream.
//
//gpupool:property
func (s Stream) Handle() (uintptr, error) {
	state, err := streams.get(s)
	if err != nil {
		return 0, err
	}
	l := state.lane.Load()
	if l == nil {
		return 0, streams.refuse(s)
	}
	if !l.line.Capturable() && l.pool.info.ForeignStreams && l.hold() {
		l.pool.mu.Lock()
		l.expose()
		l.pool.mu.Unlock()
		l.leave()
	}
	return uintptr(l.stream), nil
}

// Synchronize waits until the stream is idle.
//
//gpupool:blocking
func (s Stream) Synchronize() error {
	l, err := s.enter()
	if err != nil {
		return err
	}
	defer l.leave()
	if err := l.refuseCapture("synchronizing"); err != nil {
		return err
	}
	return classify(l.line.Synchronize())
}

// Enqueue runs a function on the host, in stream order: the stream's later work waits for it.
// It is skipped after a device fault. To hear of progress without holding up the stream, use
// [Fence.Notify].
func (s Stream) Enqueue(fn HostFunc) error {
	if fn == nil {
		return fail(ErrInvalidArgument, "no function was given")
	}
	l, err := s.enter()
	if err != nil {
		return err
	}
	defer l.leave()
	if err := l.refuseCapture("a host function"); err != nil {
		return err
	}
	return classify(l.pool.device.Enqueue(l.stream, func() {
		if !background.quiet.Load() {
			fn()
		}
	}))
}
