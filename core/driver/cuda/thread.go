package cuda

import (
	"runtime"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/driver"
)

// caller calls the library for one context, from any thread, and leaves the thread as it was.
// Its zero value serves for the calls that come before there is a context.
type caller struct {
	context uintptr
	fault   atomic.Pointer[error]
}

func (c *caller) Fault() error {
	if err := c.fault.Load(); err != nil {
		return *err
	}
	return nil
}

func (c *caller) call(p *proc, args ...uintptr) error {
	return c.check(p, c.try(p, p.needs, args...))
}

// callOn makes a call that names a stream.
func (c *caller) callOn(s driver.Stream, p *proc, args ...uintptr) error {
	return c.check(p, c.try(p, p.needs|needsOf(s), args...))
}

// get makes a call whose first parameter receives the answer.
func (c *caller) get(p *proc, args ...uintptr) (cell, error) {
	s := borrow()
	defer s.release()
	s.words = append(append(s.words[:0], s.cells[0].addr()), args...)
	err := c.call(p, s.words...)
	return s.cells[0], err
}

func (c *caller) getInt(p *proc, args ...uintptr) (int32, error) {
	answer, err := c.get(p, args...)
	return *answer.int32(), err
}

// needsOf accounts for the built-in handles, which mean a stream of the current context.
func needsOf(s driver.Stream) need {
	if s <= driver.PerThread {
		return inContext
	}
	return nothing
}

func (c *caller) check(p *proc, r result) error {
	if r == success {
		return nil
	}
	err := newError(p, r)
	if r.sticky() {
		fault := err
		c.fault.CompareAndSwap(nil, &fault)
	}
	return err
}

// try repeats a call in our context if it turns out to want one. CUDA does not document which
// calls do, so the ones that go without are only known to from measurement.
func (c *caller) try(p *proc, needs need, args ...uintptr) result {
	var r result
	if needs == nothing {
		r = p.call(args...)
	} else {
		r = c.onPreparedThread(p, needs, args)
	}
	if r == invalidContext && needs&inContext == 0 && c.context != 0 {
		return c.onPreparedThread(p, needs|inContext, args)
	}
	return r
}

// onPreparedThread ignores a failure to restore the thread: the call's own result is the one that
// tells the caller what happened, and restoring fails only once the driver is unusable.
func (c *caller) onPreparedThread(p *proc, needs need, args []uintptr) result {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	s := borrow()
	defer s.release()

	if needs&inContext != 0 {
		current := &s.cells[0]
		if r := cuCtxGetCurrent.call(current.addr()); r != success {
			return r
		}
		if uintptr(current.value) != c.context {
			if r := cuCtxPushCurrent.call(c.context); r != success {
				return r
			}
			defer pop(current)
		}
	}
	if needs&relaxed != 0 {
		mode := &s.cells[1]
		*mode.int32() = captureModeRelaxed
		r := exchangeMode(mode)
		if r != success && c.context != 0 {
			return r
		}
		if *mode.int32() != captureModeRelaxed {
			defer exchangeMode(mode)
		}
	}
	return p.call(args...)
}

func pop(popped *cell) result { return cuCtxPopCurrent.call(popped.addr()) }

func exchangeMode(mode *cell) result { return cuThreadExchangeStreamCaptureMode.call(mode.addr()) }
