package drivertest

import (
	"errors"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/gpupool/gpupool/core/driver"
)

// RunAllocations checks that the calls behind guards and transfers make no Go heap allocation.
// It is apart from Run because a simulator may allocate.
func RunAllocations(t *testing.T, open Open) {
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("under the race detector, sync.Pool drops objects on purpose")
	}
	r := newRig(t, open, 0)
	d, addr, s, other, e := r.d, r.memory(1), r.stream(), r.stream(), r.event()
	host, _ := r.pinned(64)
	var failure error
	check := func(err error) {
		if err != nil {
			failure = errors.Join(failure, err)
		}
	}
	allocations := testing.AllocsPerRun(500, func() {
		for _, s := range [...]driver.Stream{s, driver.Legacy} {
			_, err := d.Capture(s)
			check(err)
			_, err = d.StreamID(s)
			check(err)
			check(d.Fill(addr, 1, 4, 16, s))
			check(d.Record(e, s))
			check(d.Wait(other, e))
			check(d.Copy(host, addr, 64, other))
			_, err = d.Passed(e)
			check(err)
			check(d.SynchronizeEvent(e))
			check(d.SynchronizeStream(other))
		}
	})
	r.NoError(failure)
	r.Zero(allocations)
}
