package fence

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gpupool/gpupool/core/driver"
)

// A driver before CUDA 12.5 has no context-wide event. A fence that needs one then passes only when
// the host synchronizes the context, which breaks captures as the event does and is barred likewise.
// Wait does that on the caller's thread, and Pursue on another. Polling never does.

// ErrOnlyWait is the answer to polling such a fence, or to queueing a wait for it.
var ErrOnlyWait = fmt.Errorf("before CUDA 12.5, only a wait for the whole context can pass the fence: %w", driver.ErrUnsupported)

// onlyWait reports whether ErrOnlyWait applies to the fence.
func (f Fence) onlyWait() bool {
	return !f.Passed() && !f.Line.registry.contextEvents && f.NeedsContext()
}

// synchronizeContext passes the fences made so far on t, and on the context's timeline.
func (t *Timeline) synchronizeContext() error {
	r := t.registry
	r.mu.Lock()
	if r.closed.Load() { // the device may be closed too
		r.mu.Unlock()
		t.End()
		return nil
	}
	if err := r.outsideAllCaptures(); err != nil {
		r.mu.Unlock()
		return err
	}
	r.synchronizing++
	r.mu.Unlock()
	defer r.endSynchronizing()

	covered := [...]Fence{{t, t.issued.Add(1)}, {r.context, r.context.issued.Add(1)}}
	if err := r.device.SynchronizeContext(); err != nil {
		return err
	}
	for _, f := range covered {
		f.Line.mu.Lock()
		f.Line.pass(f.Seq)
		f.Line.mu.Unlock()
	}
	return nil
}

func (r *Registry) endSynchronizing() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.synchronizing--
	r.synchronized.Broadcast()
}

// awaitSynchronizing returns once no thread is synchronizing the context. The caller has the lock,
// which the wait lets go of, and has seen to it that no other will begin.
func (r *Registry) awaitSynchronizing() {
	for r.synchronizing > 0 {
		r.synchronized.Wait()
	}
}

// pursuers counts the goroutines that Pursue has started. A registry has one at most.
var pursuers atomic.Int64

// Pursue is Poll for a caller that will go on polling until the fence has passed. It never fails
// with ErrOnlyWait: it has another goroutine wait, unless a capture bars that. If that wait fails,
// a later call returns its error.
func (f Fence) Pursue() (bool, error) {
	if !f.onlyWait() {
		return f.Poll()
	}
	r := f.Line.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed.Load() {
		f.Line.End()
		return true, nil
	}
	if r.pursued {
		return false, nil
	}
	err := cmp.Or(r.pursuitErr, r.outsideAllCaptures())
	if r.pursuitErr = nil; err != nil {
		r.overlook(err)
		return false, err
	}
	r.pursued = true
	pursuers.Add(1)
	go func() {
		defer pursuers.Add(-1)
		err := f.Wait()
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.pursued = false; !errors.Is(err, driver.ErrCapturing) { // the next call asks about captures afresh
			r.pursuitErr = err
		}
	}()
	return false, nil
}

// Pursue is for a set that is polled until it has passed. It pursues the fences that only a wait can
// pass, once they are all that is left.
func (s Set) Pursue() {
	if slices.ContainsFunc(s, func(f Fence) bool { return !f.onlyWait() && !f.Passed() }) {
		return
	}
	for _, f := range s {
		_, _ = f.Pursue() // Fault tells of an error that lasts
	}
}

// AwaitPursuers lets the waits that Pursue has started leave the driver, before the process exits.
// It gives up in the end, or a kernel that never finishes would keep the process alive.
func AwaitPursuers() {
	const patience = time.Second
	for start := time.Now(); pursuers.Load() > 0 && time.Since(start) < patience; {
		time.Sleep(time.Millisecond)
	}
}
