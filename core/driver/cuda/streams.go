package cuda

import (
	"errors"
	"fmt"

	"github.com/gpupool/gpupool/core/driver"
)

var (
	errLegacyBarred = fmt.Errorf("%w on a stream that synchronizes with the legacy stream", driver.ErrCapturing)
	errInvalidated  = fmt.Errorf("%w on the stream, and an earlier error has invalidated it", driver.ErrCapturing)
	errNotCapturing = errors.New("the stream is not capturing")
)

func (d *device) CreateStream() (driver.Stream, error) {
	s, err := d.get(cuStreamCreate, streamNonBlocking)
	return driver.Stream(s.value), err
}

func (d *device) DestroyStream(s driver.Stream) error { return d.call(cuStreamDestroy, uintptr(s)) }

func (d *device) SynchronizeStream(s driver.Stream) error {
	return d.call(cuStreamSynchronize, uintptr(s))
}

// ask makes a call that takes a stream and gives one answer.
func (d *device) ask(p *proc, s driver.Stream) (cell, result) {
	if p.needs|needsOf(s) == nothing {
		if answer, r := p.ask(uintptr(s)); r != invalidContext {
			return answer, r
		}
	}
	out := borrow()
	r := d.try(p, needsOf(s), uintptr(s), out.cells[0].addr())
	answer := out.cells[0]
	out.release()
	return answer, r
}

func (d *device) StreamID(s driver.Stream) (uint64, error) {
	id, r := d.ask(cuStreamGetID, s)
	return id.value, d.check(cuStreamGetID, r)
}

func (d *device) StreamContext(s driver.Stream) (uintptr, error) {
	if s <= driver.PerThread {
		return d.context, nil
	}
	context, r := d.ask(cuStreamGetCtx, s)
	if r != success || uintptr(context.value) == d.context || !cuStreamGetPrimaryCtx.bound() {
		return uintptr(context.value), d.check(cuStreamGetCtx, r)
	}
	// A green context is a part of the primary one, whose memory and events it shares.
	out := borrow()
	defer out.release()
	primary, green := &out.cells[0], &out.cells[1]
	err := d.call(cuStreamGetPrimaryCtx, uintptr(s), primary.addr(), green.addr())
	return uintptr(primary.value), err
}

func (d *device) Capture(s driver.Stream) (uint64, error) {
	status, r := d.ask(cuStreamIsCapturing, s)
	switch {
	case r == captureImplicit:
		return 0, errLegacyBarred
	case r != success || *status.int32() == captureStatusNone:
		return 0, d.check(cuStreamIsCapturing, r)
	}
	id, _, err := d.captureInfo(s)
	return id, err
}

// captureInfo returns zeros if the stream is not capturing.
func (d *device) captureInfo(s driver.Stream) (id uint64, graph uintptr, err error) {
	out := borrow()
	defer out.release()
	statusOut, idOut, graphOut := &out.cells[0], &out.cells[1], &out.cells[2]
	ask := cuStreamGetCaptureInfo
	if !ask.bound() {
		ask = cuStreamGetCaptureInfoV2 // which differs only in the parameters that are left null
	}
	err = d.callOn(s, ask, uintptr(s), statusOut.addr(), idOut.addr(), graphOut.addr(), 0, 0, 0)
	switch status := *statusOut.int32(); {
	case err != nil || status == captureStatusNone:
		return 0, 0, err
	case status == captureStatusLive:
		return idOut.value, uintptr(graphOut.value), nil
	default:
		return 0, 0, errInvalidated
	}
}

// OnGraphEnd gives the graph the only reference to an object whose destructor is done.
func (d *device) OnGraphEnd(s driver.Stream, done func()) error {
	_, graph, err := d.captureInfo(s)
	if err != nil {
		return err
	}
	if graph == 0 {
		return errNotCapturing
	}
	ticket := callbacks.add(done)
	object, err := d.get(cuUserObjectCreate, ticket, callbackEntry(), 1, userObjectNoSync)
	if err != nil {
		callbacks.take(ticket)
		return err
	}
	if err := d.call(cuGraphRetainUserObject, graph, uintptr(object.value), 1, userObjectMove); err != nil {
		callbacks.take(ticket)
		return errors.Join(err, d.call(cuUserObjectRelease, uintptr(object.value), 1))
	}
	return nil
}
