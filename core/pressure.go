package core

import (
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// PressureHandler is told that a request for this many bytes is about to fail. It runs on the
// thread that made the request, and may free memory.
type PressureHandler func(bytes int)

// Subscription keeps a pressure handler registered.
type Subscription Handle

var subscriptions = newDirectory[Subscription, subscription](subscriptionKind)

type subscription struct {
	owned
	handler PressureHandler
}

// OnPressure registers a handler to call before an allocation fails for want of memory. Handlers
// are called oldest first, until the request fits.
//
//gpupool:parent p
func (p Pool) OnPressure(handler PressureHandler) (Subscription, error) {
	if handler == nil {
		return 0, fail(ErrInvalidArgument, "no function was given")
	}
	l, err := p.enter()
	if err != nil {
		return 0, err
	}
	defer l.leave()
	s := &subscription{owned{l.pool}, handler}
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	h, err := subscriptions.put(s)
	if err == nil {
		l.pool.handlers = append(l.pool.handlers, s)
	}
	return h, err
}

// Close removes the handler. A request that is already short of memory may still call it.
//
//gpupool:destructor
func (s Subscription) Close() error {
	state, err := subscriptions.remove(s)
	if state == nil {
		return err
	}
	p := state.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	p.handlers = slices.DeleteFunc(p.handlers, func(other *subscription) bool { return other == state })
	return nil
}

// inHandler holds the threads that are in a pressure handler, whose own requests call none.
var inHandler sync.Map

// relieve calls the pressure handlers until the request fits.
func (c *ladder) relieve() bool {
	p := c.lane.pool
	p.mu.Lock()
	handlers := slices.Clone(p.handlers)
	p.mu.Unlock()

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if _, nested := inHandler.LoadOrStore(unix.Gettid(), nil); nested {
		return false
	}
	defer inHandler.Delete(unix.Gettid())
	for _, s := range handlers {
		if s.handler(int(c.bytes)); c.reclaim() {
			return true
		}
	}
	return false
}
