package drivertest

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver"
)

// Open opens a device for one test, with its user if it has foreign streams. It skips the test if
// there is no such ordinal. The suite closes the device.
type Open func(t *testing.T, ordinal int) (driver.Device, User)

// Run checks a driver against the promises of package driver.
func Run(t *testing.T, open Open) {
	for _, group := range [][]scenario{memoryScenarios, orderScenarios, captureScenarios, kernelScenarios} {
		for _, s := range group {
			t.Run(s.name, func(t *testing.T) { s.run(newRig(t, open, 0)) })
		}
	}
}

type scenario struct {
	name string
	run  func(*rig)
}

// rig is a device under test. Its helpers fail the test on any error, and destroy what they make
// when it ends.
type rig struct {
	*require.Assertions
	t       *testing.T
	open    Open
	d       driver.Device
	user    User
	granule uint64
}

func newRig(t *testing.T, open Open, ordinal int) *rig {
	d, user := open(t, ordinal)
	r := &rig{require.New(t), t, open, d, user, d.Info().Granularity}
	r.atEnd(d.Close)
	return r
}

// must takes the results of a call, and then the rig whose test an error should fail.
func must[T any](value T, err error) func(*rig) T {
	return func(r *rig) T {
		r.t.Helper()
		r.NoError(err)
		return value
	}
}

func (r *rig) atEnd(undo func() error) { r.t.Cleanup(func() { r.NoError(undo()) }) }

func (r *rig) stream() driver.Stream {
	s := must(r.d.CreateStream())(r)
	r.atEnd(func() error { return r.d.DestroyStream(s) })
	return s
}

func (r *rig) event() driver.Event {
	e := must(r.d.CreateEvent())(r)
	r.atEnd(func() error { return r.d.DestroyEvent(e) })
	return e
}

// mark returns an event recorded on the stream.
func (r *rig) mark(s driver.Stream) driver.Event {
	e := r.event()
	r.NoError(r.d.Record(e, s))
	return e
}

func (r *rig) reserve(granules uint64) uint64 {
	addr := must(r.d.Reserve(granules*r.granule, 0))(r)
	r.atEnd(func() error { return r.d.Unreserve(addr, granules*r.granule) })
	return addr
}

func (r *rig) page() driver.Page {
	page := must(r.d.CreatePage(r.granule))(r)
	r.atEnd(func() error { return r.d.ReleasePage(page) })
	return page
}

func (r *rig) mapAt(addr uint64, page driver.Page) {
	r.NoError(r.d.Map(addr, r.granule, page))
	r.atEnd(func() error { return r.d.Unmap(addr, r.granule) })
}

func (r *rig) whole(bytes uint64) uint64 {
	addr := must(r.d.AllocWhole(bytes))(r)
	r.atEnd(func() error { return r.d.FreeWhole(addr) })
	return addr
}

func (r *rig) needVirtualMemory() {
	if !r.d.Info().VirtualMemory {
		r.t.Skip("the device has no virtual memory")
	}
}

// memory returns device memory with one page to each granule, if the device has pages.
func (r *rig) memory(granules uint64) uint64 {
	if !r.d.Info().VirtualMemory {
		return r.whole(granules * r.granule)
	}
	addr := r.reserve(granules)
	for i := range granules {
		r.mapAt(addr+i*r.granule, r.page())
	}
	return addr
}

func (r *rig) pinned(bytes uint64) (addr uint64, view []byte) {
	addr = must(r.d.AllocPinned(bytes))(r)
	r.atEnd(func() error { return r.d.FreePinned(addr) })
	return addr, Bytes(addr, bytes)
}

func (r *rig) fill(addr uint64, value byte, bytes uint64, s driver.Stream) {
	r.t.Helper()
	r.NoError(r.d.Fill(addr, uint32(value), 1, bytes, s))
}

// download waits for the stream.
func (r *rig) download(addr, bytes uint64, s driver.Stream) []byte {
	r.t.Helper()
	host, view := r.pinned(bytes)
	r.NoError(r.d.Copy(host, addr, bytes, s))
	r.NoError(r.d.SynchronizeStream(s))
	return view
}

func (r *rig) stall(s driver.Stream) (resume func()) { return Stall(r.t, r.d, s) }

// passes polls, and does nothing else, until the event has passed.
func (r *rig) passes(e driver.Event) {
	r.t.Helper()
	r.eventually(func() bool { return must(r.d.Passed(e))(r) })
}

func (r *rig) eventually(holds func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(10 * time.Microsecond) {
		r.True(time.Now().Before(deadline), "it has not happened after %v", patience)
	}
}

// isHeld checks that the event does not pass while another stream makes progress.
func (r *rig) isHeld(e driver.Event) {
	r.t.Helper()
	other := r.stream()
	for range 20 {
		r.passes(r.mark(other))
		r.False(must(r.d.Passed(e))(r), "the event has passed ahead of stalled work")
	}
}
