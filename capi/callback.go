package main

// #include "process.h"
import "C"

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// A callback is a C function with its user data. Only core's closure refers to it, so when core lets
// go without a word (a host function skipped after a fault, a discarded subscription), the collector
// ends it.
type callback struct {
	*userData
	fn   uintptr
	once bool

	cleanup runtime.Cleanup
}

// userData is destroyed when it has ended and nothing is running with it.
type userData struct {
	data, destroy uintptr
	inStream      bool

	mu      sync.Mutex
	running int
	ended   bool
	holder  uint64 // its key in heldCallbacks, if any
}

var (
	heldCallbacks sync.Map // the *userData of repeating callbacks, by the handle that ends each

	callsOut atomic.Int64 // the threads now in the host's code
	stopped  atomic.Bool
)

func newCallback(fn, data, destroy uintptr, once, inStream bool) *callback {
	c := &callback{userData: &userData{data: data, destroy: destroy, inStream: inStream}, fn: fn, once: once}
	if destroy != 0 || !once {
		// Destroying may block, on Python's GIL for one, and cleanups share a few goroutines.
		c.cleanup = runtime.AddCleanup(c, func(u *userData) { go u.end() }, c.userData)
	}
	return c
}

func (c *callback) run(call func()) {
	c.update(func() {
		if c.ended {
			call = func() {}
		}
		c.running++
	})
	callOut(call)
	c.update(func() {
		c.running--
		c.ended = c.ended || c.once
	})
	if c.once {
		c.cleanup.Stop()
	}
}

// endIfUnused is deferred by the call that took the callback.
func (c *callback) endIfUnused(status *int32) {
	if *status != 0 || c.fn == 0 {
		c.end()
	}
}

func (c *callback) endWith(handle uint64) {
	c.update(func() { c.holder = handle })
	heldCallbacks.Store(handle, c.userData)
}

func endCallbackOf(handle uint64) {
	if u, ok := heldCallbacks.Load(handle); ok {
		u.(*userData).end()
	}
}

func (u *userData) end() {
	u.update(func() {
		u.ended = true
		heldCallbacks.Delete(u.holder)
	})
}

// update makes a change under the lock, then destroys the data if that was its last use.
func (u *userData) update(change func()) {
	var destroy uintptr
	u.mu.Lock()
	change()
	if u.ended && u.running == 0 {
		destroy, u.destroy = u.destroy, 0
	}
	u.mu.Unlock()
	if destroy != 0 {
		callOut(func() { C.gp_run_destroy(C.uintptr_t(destroy), C.uintptr_t(u.data), C.bool(u.inStream)) })
	}
}

// callOut runs the host's code, unless the host is exiting.
func callOut(call func()) {
	callsOut.Add(1)
	defer callsOut.Add(-1)
	if stopped.Load() {
		return
	}
	// A status and its message must reach the same thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	call()
}

// stopCallbacks keeps the library out of a runtime that is shutting down. Callbacks under way get a
// moment to return, but one that is stuck must not keep the process alive.
func stopCallbacks() {
	if stopped.Swap(true) {
		return
	}
	for start := time.Now(); callsOut.Load() > 0 && time.Since(start) < time.Second; {
		time.Sleep(time.Millisecond)
	}
}
