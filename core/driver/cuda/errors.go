package cuda

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/gpupool/gpupool/core/driver"
)

// callError is a failed call. Its text is fetched at once, while the library can still be called.
type callError struct {
	result result
	text   string
}

func newError(p *proc, r result) error {
	text := fmt.Sprintf("%s failed with %s (%d): %s",
		p.symbol, describe(cuGetErrorName, r), r, describe(cuGetErrorString, r))
	return &callError{r, text}
}

func describe(lookUp *proc, r result) string {
	s := borrow()
	defer s.release()
	text := &s.cells[0]
	if lookUp.call(uintptr(r), text.addr()) != success || text.value == 0 {
		return "an unknown error"
	}
	return unix.BytePtrToString(foreignBytes(text.value))
}

func (e *callError) Error() string { return e.text }

func (e *callError) Unwrap() error { return meanings[e.result] }

var meanings = map[result]error{
	outOfMemory:   driver.ErrOutOfMemory,
	deinitialized: driver.ErrShutdown,
	notSupported:  driver.ErrUnsupported,
	noDevice:      driver.ErrNoDevice,
	stubLibrary:   driver.ErrNoDevice,
}

// sticky says whether the context can never be used again.
func (r result) sticky() bool {
	switch r {
	case eccUncorrectable, linkUncorrectable, contained, illegalAddress, launchTimeout,
		contextDestroyed, deviceAssert, tensorMemoryLeak, clientTerminated, externalDevice:
		return true
	default:
		return stackError <= r && r <= launchFailed
	}
}
