// Package fence is the pool's one mechanism for order.
//
// Each stream has a Timeline, which numbers the points in that stream. A Fence is such a point.
// Making one is free: an event stands behind it only once it is recorded, and any later record
// on the timeline serves as well. Where the stream may no longer be touched, a context-wide
// event takes that place.
//
// Work captured into a graph has timelines of its own. Their fences order streams inside that
// capture, mean nothing outside it, and pass when the graph is destroyed.
package fence

import (
	"errors"
	"time"

	"github.com/gpupool/gpupool/core/driver"
)

// ErrHeldByGraph is the answer to waiting for a fence that only the end of a graph can pass.
var ErrHeldByGraph = errors.New("the fence was made inside a graph capture")

// Fence is a point in a timeline. The zero Fence has passed.
type Fence struct {
	Line *Timeline
	Seq  uint64
}

// Passed reports what is already known. It calls no driver.
func (f Fence) Passed() bool { return f.Seq == 0 || f.Seq <= f.Line.passed.Load() }

// Captured reports whether a graph that is still alive holds the fence.
func (f Fence) Captured() bool { return !f.Passed() && f.Line.capture != 0 }

// Record puts an event behind the fence, if there is none, so that it stops covering later work.
// The caller vouches for the stream, as for Timeline.Record.
func (f Fence) Record() (err error) {
	if !f.Passed() && !f.recorded() {
		_, err = f.Line.Record()
	}
	return err
}

// Lend notes that another pool holds the fence, so that its own waits for it before closing.
func (f Fence) Lend() {
	if !f.Passed() && !f.Captured() && !f.recorded() {
		f.Line.registry.unfenced.Store(true)
	}
}

func (f Fence) recorded() bool {
	f.Line.mu.Lock()
	defer f.Line.mu.Unlock()
	return f.Line.indexOf(f.Seq) < len(f.Line.marks.queue)
}

// Poll asks the driver whether the fence has passed.
func (f Fence) Poll() (bool, error) {
	if f.Passed() || f.Captured() {
		return f.Passed(), nil
	}
	return f.Line.poll(f.Seq)
}

// Wait blocks the host until the fence has passed.
func (f Fence) Wait() error {
	switch {
	case f.Passed():
		return nil
	case f.Captured():
		return ErrHeldByGraph
	}
	return f.Line.wait(f.Seq)
}

// HoldBack makes a stream of the fence's device wait for it. The stream is in the fence's capture,
// or like it in none.
func (f Fence) HoldBack(waiter driver.Stream) error {
	return f.holdBack(f.Line.registry.device, waiter)
}

func (f Fence) holdBack(device driver.Device, waiter driver.Stream) error {
	f.Line.mu.Lock()
	defer f.Line.mu.Unlock()
	m, err := f.Line.markFor(f.Seq)
	if m == nil {
		return err
	}
	return device.Wait(waiter, m.event)
}

// Backoff spaces out the polls of a wait that cannot block on one event.
type Backoff struct{ polls int }

// Next is how long to pause before the next poll: not at all at first, a millisecond at most.
func (b *Backoff) Next() time.Duration {
	const eagerPolls, step = 64, 10 * time.Microsecond
	b.polls++
	return min(time.Duration(max(b.polls-eagerPolls, 0))*step, time.Millisecond)
}
