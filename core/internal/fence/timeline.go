package fence

import (
	"errors"
	"math"
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/driver"
)

// rememberedWaits bounds a timeline's memory of others. To forget one costs only a repeated wait.
const rememberedWaits = 16

// Timeline numbers the points in one stream. It is safe for concurrent use, and its lock is a
// leaf: no other timeline's is taken under it, and no wait holds it.
type Timeline struct {
	registry *Registry
	id       uint64
	slot     uint8         // in other timelines' waited
	stream   driver.Stream // zero for the context's timeline
	capture  uint64        // the capture that the timeline lies in, or zero
	outside  *Timeline     // the stream's own timeline, if this one lies in a capture

	// issued rises before an event is recorded, so that Next never names an event that may have
	// gone in ahead of the caller's work.
	issued atomic.Uint64
	passed atomic.Uint64

	lasting    atomic.Bool // the stream may be touched at any time
	wasLasting atomic.Bool
	capturable atomic.Bool // someone else has the handle, and may begin a capture
	retired    atomic.Bool
	sealed     atomic.Bool    // the stream takes no more work, and its end is recorded
	witness    atomic.Uintptr // a driver.Stream: see capture.go

	mu     sync.Mutex
	marks  marks
	round  Round
	waited [rememberedWaits]struct{ line, seq uint64 } // how far the stream has waited on others
}

// Next is the stream's position now. It costs nothing, and until it is recorded it also covers
// whatever is queued later.
func (t *Timeline) Next() Fence { return Fence{t, t.issued.Load() + 1} }

// LastRecorded is the latest fence that has an event behind it, and is not known to have passed.
func (t *Timeline) LastRecorded() Fence {
	t.mu.Lock()
	defer t.mu.Unlock()
	if n := len(t.marks.queue); n > 0 {
		return Fence{t, t.marks.queue[n-1].seq}
	}
	return Fence{}
}

// Cover is Next for callers that do not know whether the stream still exists.
func (t *Timeline) Cover() Fence {
	if t.sealed.Load() {
		return Fence{t, t.issued.Load()}
	}
	return t.Next()
}

// Heir is the timeline whose Cover serves for t's from now on. A foreign stream that the pool has
// let go of needs a context-wide event anyway.
func (t *Timeline) Heir() *Timeline {
	if t.retired.Load() && !t.sealed.Load() && t.capture == 0 {
		return t.registry.context
	}
	return t
}

// Coverable reports whether the stream was ever lasting, or the timeline is captured. The pool
// then answers for its work unasked.
func (t *Timeline) Coverable() bool { return t.wasLasting.Load() || t.capture != 0 }

// Position is Next on a lasting stream. Any other stream cannot be touched later, so its
// position is recorded at once.
func (t *Timeline) Position() (Fence, error) {
	if t.lasting.Load() || t.capture != 0 || t.OfContext() {
		return t.Next(), nil
	}
	return t.Record()
}

// Record pins the stream's position now. The caller vouches that the stream exists, and is in
// the timeline's capture or none. The fence is good even with an error, as one not yet recorded.
func (t *Timeline) Record() (Fence, error) {
	t.mu.Lock()
	f := Fence{t, t.issued.Add(1)}
	err := t.record(f.Seq, t.recordStream)
	t.mu.Unlock()
	if err == nil || t.capture == 0 && t.Synchronize() == nil {
		return f, nil
	}
	t.registry.unfenced.Store(true)
	return f, err
}

// Synchronize blocks until the stream is idle. The caller vouches for it as for Record.
func (t *Timeline) Synchronize() error {
	seq := t.issued.Add(1)
	if err := t.registry.device.SynchronizeStream(t.stream); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pass(seq)
	return nil
}

// Sees reports whether Await has any effect for f. A nil t is the host.
func (t *Timeline) Sees(f Fence) bool {
	return !f.Captured() || t != nil && f.Line.capture == t.capture
}

// Await orders the stream's later work after f. Between a capture and the world outside it no
// wait can be queued: the host awaits an outside fence, and a captured one is left to whoever
// launches the graph. Like HoldBack it may fail with ErrOnlyWait, so a caller that has other ways
// to go on is not blocked.
func (t *Timeline) Await(f Fence) error {
	_, err := t.await(f)
	return err
}

// AwaitAll is Await for each fence of s, except that the host waits where only that can pass a
// fence. It returns how many waits that took.
func (t *Timeline) AwaitAll(s Set) (waits int, _ error) {
	for _, f := range s {
		waited, err := t.await(f)
		if errors.Is(err, ErrOnlyWait) {
			waited, err = true, f.Wait()
		}
		if err != nil {
			return waits, err
		}
		if waited {
			waits++
		}
	}
	return waits, nil
}

func (t *Timeline) await(f Fence) (waited bool, _ error) {
	switch {
	case f.Line == t, f.Passed(), !t.Sees(f):
		return false, nil
	case f.Line.capture != t.capture:
		return true, f.Wait()
	}
	last := &t.waited[f.Line.slot]
	t.mu.Lock()
	known := last.line == f.Line.id && last.seq >= f.Seq
	t.mu.Unlock()
	if known {
		return false, nil
	}
	if err := f.HoldBack(t.registry.device, t.stream); err != nil {
		return false, err
	}
	t.mu.Lock()
	last.line, last.seq = f.Line.id, f.Seq
	t.mu.Unlock()
	return true, nil
}

// Capture is the id of the capture that the timeline lies in, or zero.
func (t *Timeline) Capture() uint64 { return t.capture }

// OfContext reports whether the timeline is the context's, and so has no stream.
func (t *Timeline) OfContext() bool { return t.stream == 0 }

// Lasting reports whether the stream may be touched at any time.
func (t *Timeline) Lasting() bool { return t.lasting.Load() }

// SetLasting lets the stream be touched at any time, until Registry.Detach.
func (t *Timeline) SetLasting() {
	t.wasLasting.Store(true)
	t.lasting.Store(true)
}

// stopLasting records the fences handed out so far, and reports whether it could. If not, a
// context-wide event will serve.
func (t *Timeline) stopLasting() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.lasting.Swap(false) {
		return false
	}
	err := t.record(t.issued.Add(1), t.recordUnattended)
	if err != nil {
		t.registry.unfenced.Store(true)
	}
	return err == nil
}

// Capturable reports whether the stream may be found in a capture.
func (t *Timeline) Capturable() bool { return t.capturable.Load() }

// SetCapturable notes that someone else has the stream's handle.
func (t *Timeline) SetCapturable() { t.capturable.Store(true) }

// End passes every fence of a captured timeline. It takes no lock and calls no driver.
func (t *Timeline) End() { t.passed.Store(math.MaxUint64) }

func (t *Timeline) recordStream(e driver.Event) error {
	return t.registry.device.Record(e, t.stream)
}

// recordUnattended records on a lasting stream that another thread may be capturing. A record
// that lands in a capture does it no harm, but its event is of no use.
func (t *Timeline) recordUnattended(e driver.Event) error {
	if err := t.OutsideCapture(); err != nil {
		return err
	}
	if err := t.recordStream(e); err != nil {
		return err
	}
	return t.OutsideCapture()
}

// OutsideCapture fails with driver.ErrCapturing if the stream is in a capture. The stream is
// lasting, or the caller vouches for it.
func (t *Timeline) OutsideCapture() error {
	if !t.capturable.Load() {
		return nil
	}
	return t.registry.outsideCapture(t.stream)
}
