package drivertest

import (
	"sync/atomic"

	"github.com/gpupool/gpupool/core/driver"
)

var captureScenarios = []scenario{
	{"ForeignStreams", foreignStreams},
	{"CapturedWorkReplays", capturedWorkReplays},
	{"CaptureSpreadsByWaits", captureSpreadsByWaits},
	{"CaptureSurvivesOtherCalls", captureSurvivesOtherCalls},
	{"BlockingCaptureBarsLegacy", blockingCaptureBarsLegacy},
	{"GraphEndsAfterItsLaunches", graphEndsAfterItsLaunches},
}

func (r *rig) needUser() {
	if r.user == nil {
		r.t.Skipf("the %s driver has no foreign streams and no captures", r.d.Info().Driver)
	}
}

func (r *rig) foreignStream() driver.Stream {
	r.needUser()
	return r.adopt(must(r.user.CreateStream())(r))
}

func (r *rig) adopt(s driver.Stream) driver.Stream {
	r.atEnd(func() error { return r.user.DestroyStream(s) })
	return s
}

// capture ends the capture even if body fails, so that it cannot spoil other tests.
func (r *rig) capture(s driver.Stream, body func()) (g Graph) {
	r.NoError(r.user.BeginCapture(s))
	defer func() { g = must(r.user.EndCapture(s))(r) }()
	body()
	return nil
}

func (r *rig) replay(g Graph, s driver.Stream) {
	r.NoError(g.Launch(s))
	r.NoError(r.d.SynchronizeStream(s))
}

func foreignStreams(r *rig) {
	s := r.foreignStream()
	r.Equal(r.d.Info().Context, must(r.d.StreamContext(s))(r))
	handOver(r, r, s, r.stream())

	first := must(r.user.CreateStream())(r)
	id := must(r.d.StreamID(first))(r)
	r.NoError(r.user.DestroyStream(first))
	r.NotEqual(id, must(r.d.StreamID(r.foreignStream()))(r))
}

func capturedWorkReplays(r *rig) {
	s, addr := r.foreignStream(), r.memory(1)
	host, view := r.pinned(128)
	clear(view)
	var ids []uint64
	body := func() {
		ids = append(ids, must(r.d.Capture(s))(r))
		r.Equal(r.d.Info().Context, must(r.d.StreamContext(s))(r))
		r.fill(addr, 2, 64, s)
		r.NoError(r.d.Copy(host, addr, 64, s))
		r.NoError(r.d.Copy(host+64, host, 64, s))
	}
	r.NoError(r.capture(s, body).Destroy())
	g := r.capture(s, body)
	r.atEnd(g.Destroy)
	r.NotContains(ids, uint64(0))
	r.NotEqual(ids[0], ids[1])
	r.Zero(must(r.d.Capture(s))(r))

	r.NoError(r.d.SynchronizeStream(s))
	r.Equal(repeated(0, 128), view, "captured work has run without a launch")
	for range 3 {
		clear(view)
		r.replay(g, s)
		r.Equal(repeated(2, 128), view)
	}
}

func captureSpreadsByWaits(r *rig) {
	s, side, addr := r.foreignStream(), r.stream(), r.memory(1)
	host, view := r.pinned(64)
	g := r.capture(s, func() {
		r.fill(addr, 1, 64, s)
		r.NoError(r.d.Wait(side, r.mark(s)))
		r.Equal(must(r.d.Capture(s))(r), must(r.d.Capture(side))(r))
		r.fill(addr, 2, 64, side)
		r.NoError(r.d.Wait(s, r.mark(side)))
		r.NoError(r.d.Copy(host, addr, 64, s))
	})
	r.atEnd(g.Destroy)
	r.Zero(must(r.d.Capture(side))(r))
	r.replay(g, s)
	r.Equal(repeated(2, 64), view)
}

func captureSurvivesOtherCalls(r *rig) {
	s, d := r.foreignStream(), r.d
	var addr uint64
	g := r.capture(s, func() {
		// Checking after each step names the call that broke the capture.
		survives := func(step string, err error) {
			r.NoError(err, step)
			id, err := d.Capture(s)
			r.NoError(err, "after %s", step)
			r.NotZero(id, "after %s", step)
		}
		addr = r.memory(2)
		survives("Reserve, CreatePage and Map", nil)
		if d.Info().VirtualMemory {
			spare, page := must(d.Reserve(r.granule, 0))(r), must(d.CreatePage(r.granule))(r)
			survives("Map", d.Map(spare, r.granule, page))
			survives("Unmap", d.Unmap(spare, r.granule))
			survives("ReleasePage", d.ReleasePage(page))
			survives("Unreserve", d.Unreserve(spare, r.granule))
		}
		whole, err := d.AllocWhole(64)
		survives("AllocWhole", err)
		survives("FreeWhole", d.FreeWhole(whole))
		_, err = d.FreeBytes()
		survives("FreeBytes", err)
		host, err := d.AllocPinned(64)
		survives("AllocPinned", err)
		large, err := d.AllocPinned(8 << 20)
		survives("a large AllocPinned", err)
		survives("a large FreePinned", d.FreePinned(large))

		other, err := d.CreateStream()
		survives("CreateStream", err)
		e, err := d.CreateEvent()
		survives("CreateEvent", err)
		_, err = d.StreamID(other)
		survives("StreamID", err)
		survives("Fill", d.Fill(addr, 1, 1, 64, other))
		survives("Copy", d.Copy(host, addr, 64, other))
		survives("CopyFromHost", d.CopyFromHost(addr, make([]byte, 64), other))
		survives("CopyToHost", d.CopyToHost(make([]byte, 64), addr, other))
		survives("Enqueue", d.Enqueue(other, func() {}))
		survives("Record", d.Record(e, other))
		survives("Wait", d.Wait(other, e))
		_, err = d.Passed(e)
		survives("Passed", err)
		survives("SynchronizeEvent", d.SynchronizeEvent(e))
		survives("SynchronizeStream", d.SynchronizeStream(other))
		survives("DestroyEvent", d.DestroyEvent(e))
		survives("DestroyStream", d.DestroyStream(other))
		survives("FreePinned", d.FreePinned(host))
		r.fill(addr, 9, 64, s)
	})
	r.atEnd(g.Destroy)
	r.replay(g, s)
	r.Equal(repeated(9, 64), r.download(addr, 64, s))
}

func blockingCaptureBarsLegacy(r *rig) {
	r.needUser()
	s, addr := r.adopt(must(r.user.CreateBlockingStream())(r)), r.memory(1)
	g := r.capture(s, func() {
		_, err := r.d.Capture(driver.Legacy)
		r.ErrorIs(err, driver.ErrCapturing)
		r.fill(addr, 1, 64, s)
	})
	r.NoError(g.Destroy())
	r.Zero(must(r.d.Capture(driver.Legacy))(r))
}

func graphEndsAfterItsLaunches(r *rig) {
	s, addr := r.foreignStream(), r.memory(1)
	var ended atomic.Bool
	r.Error(r.d.OnGraphEnd(s, func() { ended.Store(true) }), "the stream is not capturing")
	g := r.capture(s, func() {
		r.NoError(r.d.OnGraphEnd(s, func() { ended.Store(true) }))
		r.fill(addr, 1, 64, s)
	})
	r.replay(g, s)
	resume := r.stall(s)
	r.NoError(g.Launch(s))
	r.NoError(g.Destroy())
	r.isHeld(r.mark(s))
	r.False(ended.Load(), "the graph has ended with a launch pending")
	resume()
	r.eventually(func() bool {
		r.NoError(r.d.SynchronizeContext())
		return ended.Load()
	})
}
