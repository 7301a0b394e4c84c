// Package drivertest holds the suite that every driver passes, and what other tests need to drive
// a device from outside the pool.
package drivertest

import (
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver"
)

// User is the program around the pool, with streams and graphs of its own.
type User interface {
	// CreateStream returns a stream that does not synchronize with driver.Legacy.
	CreateStream() (driver.Stream, error)
	// CreateBlockingStream returns one that does.
	CreateBlockingStream() (driver.Stream, error)
	DestroyStream(driver.Stream) error
	// BeginCapture captures in global mode.
	BeginCapture(driver.Stream) error
	// EndCapture returns the graph, ready to launch. It fails if the capture was invalidated.
	EndCapture(driver.Stream) (Graph, error)
}

// Graph is captured work.
type Graph interface {
	Launch(driver.Stream) error
	Destroy() error
}

// Staller is a device whose host functions must not block, and which stalls streams by itself.
type Staller interface {
	Stall(driver.Stream) (resume func(), err error)
}

// patience is how long a test waits for what should happen at once.
const patience = 30 * time.Second

// Stall holds back the stream's later work until resume is called, or the test ends. A stall that
// lasts too long fails the test and ends, so that a call that blocks on it cannot hang the run.
// On CUDA, it may hold back the host functions of other streams too.
func Stall(t testing.TB, d driver.Device, s driver.Stream) (resume func()) {
	t.Helper()
	var (
		release func()
		err     error
	)
	if staller, ok := d.(Staller); ok {
		release, err = staller.Stall(s)
	} else {
		gate := make(chan struct{})
		release, err = func() { close(gate) }, d.Enqueue(s, func() { <-gate })
	}
	require.NoError(t, err)
	release = sync.OnceFunc(release)
	watchdog := time.AfterFunc(patience, func() {
		t.Errorf("stream %#x is still stalled after %v: something waits for it that should not", s, patience)
		release()
	})
	resume = func() {
		watchdog.Stop()
		release()
	}
	t.Cleanup(resume)
	return resume
}

// Bytes views pinned memory.
func Bytes(addr, bytes uint64) []byte { return unsafe.Slice((*byte)(unsafe.Add(nil, addr)), bytes) }
