package core

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
)

// Fence is a point in a stream's order. One made in a graph capture only orders streams in that
// capture.
type Fence Handle

// Notice is called once, on a thread of the pool, with the device's error if it faulted first.
// It may call the pool.
type Notice func(err error)

// Forever, like any negative timeout, never runs out.
//
//gpupool:go-only
const Forever time.Duration = -1

var fences = newTable[Fence, fenceSlot](fenceKind)

type fenceSlot struct {
	sync.Mutex
	point
}

type point struct {
	pool  *pool
	fence fence.Fence
}

// Fence marks the stream's position now.
//
//gpupool:parent s
func (s Stream) Fence() (Fence, error) {
	l, err := s.enter()
	if err != nil {
		return 0, err
	}
	defer l.leave()
	f, err := l.line.Record()
	if err != nil {
		return 0, classify(err)
	}
	slot, err := fences.add(l.shard())
	if err != nil {
		return 0, err
	}
	slot.Value.Lock()
	defer slot.Value.Unlock()
	slot.Value.point = point{l.pool, f}
	return Fence(slot.Publish()), nil
}

// Wait makes the stream's later work wait for a fence, which may be of another device. In a
// capture, the host waits for a fence from outside it. A fence from a capture that is under way
// draws the stream into that capture, as an event would.
func (s Stream) Wait(fence Fence) error {
	at, err := fence.get()
	if err != nil {
		return err
	}
	l, err := s.enter()
	if err != nil {
		return err
	}
	defer l.leave()
	if err := l.pool.sameDriver(at.pool, "fence"); err != nil {
		return err
	}
	if !l.line.Sees(at.fence) {
		return l.joinCapture(at)
	}
	return classify(l.line.Await(at.fence))
}

func (l *lane) joinCapture(at point) error {
	if l.outside != nil || l.stream == driver.Legacy || at.pool != l.pool || at.fence.Line.CaptureEnded() {
		return fail(ErrCapture, "the fence was made in a graph capture that the stream is not part of, and cannot join")
	}
	l.line.SetCapturable()
	if err := at.fence.HoldBack(l.pool.device, l.stream); err != nil {
		return fail(ErrCapture, "cannot join the fence's graph capture, which may have ended: %v", err)
	}
	c, err := l.inCapture()
	if c != nil {
		c.leave()
	}
	return err
}

func (p *pool) sameDriver(other *pool, what string) error {
	if other.info.Driver != p.info.Driver {
		return fail(ErrInvalidArgument, "a %s of %s cannot be used on %s", what, deviceName(other.info), deviceName(p.info))
	}
	return nil
}

func (f Fence) get() (point, error) {
	state, err := lock(fences, f)
	if err != nil {
		return point{}, err
	}
	defer state.Unlock()
	return state.point, nil
}

// onHost is get for calls that ask after the fence's progress.
func (f Fence) onHost() (fence.Fence, error) {
	at, err := f.get()
	if err != nil {
		return fence.Fence{}, err
	}
	if at.fence.Line.Capture() != 0 {
		return fence.Fence{}, fail(ErrCapture, "the fence was made in a graph capture, so the host cannot see it pass")
	}
	return at.fence, classify(at.pool.device.Fault())
}

// Close ends the handle. Notices that were asked for still come.
//
//gpupool:destructor
func (f Fence) Close() error {
	slot := fences.Get(uint64(f))
	if slot == nil || !slot.End(uint64(f)) {
		return fences.refuseClose(f)
	}
	slot.Value.Lock()
	slot.Value.point = point{}
	slot.Value.Unlock()
	fences.Recycle(slot)
	return nil
}

func (p *pool) closeFences() {
	for h := range fences.Live() {
		if at, _ := Fence(h).get(); at.pool == p {
			_ = Fence(h).Close()
		}
	}
}

// Done reports whether the stream has passed the fence.
//
//gpupool:property
func (f Fence) Done() (bool, error) {
	at, err := f.onHost()
	if err != nil {
		return false, err
	}
	done, err := at.Poll()
	return done, classify(err)
}

// Wait blocks until the stream has passed the fence, or fails with [ErrTimeout].
//
//gpupool:blocking
func (f Fence) Wait(timeout time.Duration) error {
	at, err := f.onHost()
	if err != nil {
		return err
	}
	if timeout <= Forever || at.Passed() {
		return classify(at.Wait())
	}
	start := time.Now()
	return pollUntil(at, func() error {
		if time.Since(start) < timeout {
			return nil
		}
		return fail(ErrTimeout, "the fence did not pass within %v", timeout)
	})
}

// WaitContext is Wait until ctx is done. Its error then also matches ctx.Err().
//
//gpupool:go-only
func (f Fence) WaitContext(ctx context.Context) error {
	at, err := f.onHost()
	if err != nil {
		return err
	}
	return pollUntil(at, func() error {
		if err := ctx.Err(); err != nil {
			return &Error{Code: ErrTimeout, Message: "the fence has not passed: " + err.Error(), cause: err}
		}
		return nil
	})
}

func pollUntil(f fence.Fence, expired func() error) error {
	var backoff fence.Backoff
	for {
		if passed, err := f.Poll(); passed || err != nil {
			return classify(err)
		}
		if err := expired(); err != nil {
			return err
		}
		time.Sleep(backoff.Next())
	}
}

// Notify calls notice once the stream has passed the fence. The stream does not wait for it.
func (f Fence) Notify(notice Notice) error {
	if notice == nil {
		return fail(ErrInvalidArgument, "no function was given")
	}
	at, err := f.onHost()
	if err == nil {
		background.notify(fence.Set{at}, notice)
	}
	return err
}

// waitOutsideCaptures waits for every fence that can be recorded without breaking a capture.
func waitOutsideCaptures(set fence.Set) (first error) {
	for _, f := range set {
		if f.Captured() {
			continue
		}
		if err := f.Wait(); first == nil && !errors.Is(err, driver.ErrCapturing) {
			first = err
		}
	}
	return first
}
