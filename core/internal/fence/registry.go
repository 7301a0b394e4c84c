package fence

import (
	"errors"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/roster"
)

// Registry holds the timelines of one device, and sees their events destroyed.
type Registry struct {
	device        driver.Device
	context       *Timeline
	contextEvents bool
	// unfenced says that some work has no event behind it, because one could not be recorded.
	unfenced atomic.Bool
	shutDown atomic.Bool
	closed   atomic.Bool

	// No timeline's lock is taken under mu.
	mu        sync.Mutex
	live      roster.Set[*Timeline]
	added     uint8
	retired   []*Timeline // their streams are gone, and their work may not be
	reapAt    int
	owed      Fence // covers all those of Fence.Owe
	announced int   // captures that are about to begin, or under way

	// Without contextEvents:
	synchronizing int       // threads that wait for the whole context
	synchronized  sync.Cond // tells that one has returned
	pursued       bool      // a goroutine of Fence.Pursue is running
	pursuitErr    error     // what the last one met, until it is reported
}

var timelineIDs atomic.Uint64

// NewRegistry returns a Registry with only the context's timeline.
func NewRegistry(device driver.Device) *Registry {
	r := &Registry{device: device, contextEvents: device.Info().ContextEvents}
	r.synchronized.L = &r.mu
	r.context = r.New(0)
	return r
}

// New starts a timeline for a stream. It is not lasting.
func (r *Registry) New(stream driver.Stream) *Timeline { return r.add(&Timeline{stream: stream}) }

// NewCaptured starts a timeline for the part of a stream that lies in a capture.
func (r *Registry) NewCaptured(outside *Timeline, capture uint64) *Timeline {
	return r.add(&Timeline{stream: outside.stream, capture: capture, outside: outside})
}

func (r *Registry) add(t *Timeline) *Timeline {
	t.registry, t.id = r, timelineIDs.Add(1)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.live.Add(t)
	t.slot = r.added % rememberedWaits
	r.added++
	return t
}

// overlook is for errors that have no caller to go to.
func (r *Registry) overlook(err error) {
	if err != nil && errors.Is(err, driver.ErrShutdown) {
		r.shutDown.Store(true)
	}
}

// Context is the timeline whose fences cover the work of every stream.
func (r *Registry) Context() *Timeline { return r.context }

// Detach ends the promise that t's stream is lasting. Once it returns, the stream is touched only
// by calls that vouch for it. It reports whether it recorded the stream's position.
func (r *Registry) Detach(t *Timeline) bool {
	recorded := t.stopLasting()
	r.mu.Lock() // waits out a recordContext that found the stream lasting
	defer r.mu.Unlock()
	return recorded
}

// Forsake is Detach for finalizers. It calls no driver, so a context-wide event must cover the work.
func (r *Registry) Forsake(t *Timeline) {
	r.unfenced.Store(true)
	t.lasting.Store(false)
	waitOut(&t.mu)
	waitOut(&r.mu)
}

// waitOut lets a call that found a stream lasting finish. It gives up in the end, since the caller
// may be a host function that the driver keeps that call waiting for.
func waitOut(mu *sync.Mutex) {
	const patience = 100 * time.Millisecond
	for start := time.Now(); time.Since(start) < patience; runtime.Gosched() {
		if mu.TryLock() {
			mu.Unlock()
			return
		}
	}
}

// Retire detaches t for good. Its fences stay good. A stream that is still lasting is taken to
// end here.
func (r *Registry) Retire(t *Timeline) {
	t.sealed.Store(r.Detach(t))
	t.retired.Store(true)
	r.mu.Lock()
	r.live.Remove(t)
	r.retired = append(r.retired, t)
	var old []*Timeline
	if len(r.retired) > r.reapAt {
		old, r.retired = r.retired, nil
	}
	r.mu.Unlock()
	t.dismissWitness()
	if old == nil {
		return
	}
	old = slices.DeleteFunc(old, (*Timeline).reap)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.retired = append(r.retired, old...)
	r.reapAt = 2 * len(old)
}

// readmit takes back a reaped timeline that needs an event after all.
func (r *Registry) readmit(t *Timeline) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.retired = append(r.retired, t)
}

// reap destroys the events of a retired timeline whose work is over, and reports whether it did.
func (t *Timeline) reap() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.capture == 0 {
		t.advance()
		if len(t.marks.queue) > 0 {
			return false
		}
	}
	if t.marks.waiters > 0 {
		return false
	}
	t.destroyEvents()
	t.marks.reaped = len(t.marks.spare) == 0
	return t.marks.reaped
}

// destroyEvents keeps as spares only the events that the driver would not destroy.
func (t *Timeline) destroyEvents() {
	t.marks.spare = slices.DeleteFunc(append(t.marks.spare, t.marks.queue...), func(m *mark) bool {
		return t.registry.device.DestroyEvent(m.event) == nil
	})
	t.marks.queue = nil
}

func (r *Registry) owe(f Fence) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.owed.Passed():
		r.owed = f
	case r.owed.Line == f.Line:
		r.owed.Seq = max(r.owed.Seq, f.Seq)
	default:
		r.owed = r.context.Next()
	}
}

// Pending returns fences that cover every other fence made outside a capture.
func (r *Registry) Pending() (pending Set) {
	for _, t := range r.all() {
		if last := t.LastRecorded(); last.Seq != 0 && t.capture == 0 {
			pending = append(pending, last)
		}
	}
	if r.unfenced.Load() {
		pending = pending.With(r.context.Next())
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return pending.With(r.owed)
}

// Known returns fences after the work that the registry can learn of with no context-wide event: all that
// is queued on lasting streams, and what has been recorded on the others.
func (r *Registry) Known() (known Set) {
	for _, t := range r.all() {
		last := t.LastRecorded()
		if t.Lasting() {
			last = t.Next()
		}
		if t.capture == 0 && !last.Passed() {
			known = append(known, last)
		}
	}
	return known
}

// Close passes every fence and destroys every event. The caller has waited for Pending.
func (r *Registry) Close() {
	r.closed.Store(true)
	r.mu.Lock()
	r.awaitSynchronizing()
	r.mu.Unlock()
	for _, t := range r.all() {
		t.mu.Lock()
		t.End()
		for t.marks.waiters > 0 { // they are waking
			t.mu.Unlock()
			runtime.Gosched()
			t.mu.Lock()
		}
		t.destroyEvents()
		t.destroyEvents() // once more for any that failed: there is no later chance
		t.mu.Unlock()
	}
}

func (r *Registry) all() []*Timeline {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Concat(r.retired, r.live.All())
}
