// Package fence is the pool's one mechanism for order.
//
// Each stream has a Timeline, which numbers the points in that stream. A Fence is such a point.
// Making one is free: an event stands behind it only once it is recorded, and any later record
// on the timeline serves as well. Where the stream may no longer be touched, a context-wide
// event takes that place, or on older drivers a wait for the whole context (synchronize.go).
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

// RecordIfLasting is Record for callers that cannot vouch for the stream. If it does not record,
// the fence goes on covering later work, which is safe.
func (f Fence) RecordIfLasting() {
	if !f.Passed() && f.Line.Lasting() {
		f.Line.mu.Lock()
		defer f.Line.mu.Unlock()
		if f.Line.Lasting() {
			_, err := f.Line.markFor(f.Seq)
			f.Line.registry.overlook(err)
		}
	}
}

// NeedsContext reports whether to ask after the fence would take a context-wide event.
func (f Fence) NeedsContext() bool {
	return !f.Passed() && !f.Captured() && !f.Line.Lasting() && !f.recorded()
}

// Owe is for a fence that may never get an event, and that ends up where its own pool will not
// look: on another pool's buffer, or on wrapped memory. The pool then covers it before closing.
func (f Fence) Owe() {
	if f.NeedsContext() {
		f.Line.registry.owe(f)
	}
}

func (f Fence) recorded() bool {
	f.Line.mu.Lock()
	defer f.Line.mu.Unlock()
	return f.Line.indexOf(f.Seq) < len(f.Line.marks.queue)
}

// Poll asks the driver whether the fence has passed. It never blocks, so it may fail with ErrOnlyWait.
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

// HoldBack makes a stream of some device wait for the fence. The stream is in the fence's capture,
// or like it in none. It never blocks, so it may fail with ErrOnlyWait.
func (f Fence) HoldBack(device driver.Device, waiter driver.Stream) error {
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
