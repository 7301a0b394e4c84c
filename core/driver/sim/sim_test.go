package sim_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

func TestSeedsChooseAmongAllSchedules(t *testing.T) {
	schedule := func(seed uint64) (trace string) {
		r := newRig(t, sim.Config{Seed: seed})
		for i, s := range []driver.Stream{r.a, r.a, r.b, r.b} {
			r.NoError(r.d.Enqueue(s, func() { trace += "aAbB"[i : i+1] }))
		}
		r.m.Drain()
		return trace
	}
	seen := map[string]bool{}
	for seed := range uint64(200) {
		require.Equal(t, schedule(seed), schedule(seed))
		seen[schedule(seed)] = true
	}
	require.Equal(t, map[string]bool{
		"aAbB": true, "abAB": true, "abBA": true, "baAB": true, "baBA": true, "bBaA": true,
	}, seen)
}

func TestLazyWorkRunsOnlyOnDemand(t *testing.T) {
	r := newRig(t, sim.Config{Lazy: true})
	ran := false
	r.NoError(r.d.Enqueue(r.a, func() { ran = true }))
	r.write(r.b, r.addr, 8)
	r.NoError(r.d.SynchronizeStream(r.b))
	r.False(ran)
	r.NoError(r.d.SynchronizeStream(r.a))
	r.True(ran)
}

func TestResumeWakesAWaiter(t *testing.T) {
	r := newRig(t, sim.Config{})
	resume := must(r.d.Stall(r.a))
	waiting, done := make(chan struct{}), make(chan error)
	r.m.Intercept(func(string) error { close(waiting); return nil })
	go func() { done <- r.d.SynchronizeStream(r.a) }()
	<-waiting
	resume()
	r.NoError(<-done)
}

func TestOthersMayCallWhileAHostFunctionRuns(t *testing.T) {
	r := newRig(t, sim.Config{Lazy: true})
	r.NoError(r.d.Enqueue(r.a, func() {
		done := make(chan error)
		go func() { done <- r.d.SynchronizeStream(r.b) }()
		r.NoError(<-done)
	}))
	r.NoError(r.d.SynchronizeStream(r.a))
	r.NoError(r.m.Err())
}

func TestKernelsSeeRealBytesAcrossPages(t *testing.T) {
	r := newRig(t, sim.Config{})
	r.NoError(r.d.Map(r.addr+granule, granule, must(r.d.CreatePage(granule))))
	addr := r.addr + granule - 2
	r.NoError(r.user.WriteNow(addr, []byte{1, 2, 3, 4}))
	r.NoError(r.user.Write(r.a, addr, 4, func(data []byte) { data[0], data[3] = data[3], data[0] }))
	r.NoError(r.user.Synchronize(r.a))
	got := make([]byte, 5)
	r.NoError(r.user.ReadNow(addr, got))
	r.Equal([]byte{4, 2, 3, 1, 0xDB}, got)
	r.NoError(r.m.Err())
}

func TestWaitsForShowsFalseOrder(t *testing.T) {
	r := newRig(t, sim.Config{})
	r.write(r.a, r.addr, 8)
	needed := must(r.user.Position(r.a))
	r.False(must(r.user.Follows(r.b, needed)))
	r.order(r.a, r.b)
	r.write(r.a, r.addr+8, 8)
	later := must(r.user.Position(r.a))
	r.True(must(r.user.WaitsFor(r.b, needed)))
	r.False(must(r.user.WaitsFor(r.b, later)))

	r.NoError(r.user.Synchronize(r.a))
	r.True(must(r.user.Follows(r.b, later)))
	r.False(must(r.user.WaitsFor(r.b, needed)))
}

func TestLiveCountsEveryResource(t *testing.T) {
	r := newRig(t, sim.Config{CapacityBytes: granule, PinnedBytes: 100})
	r.mark(r.a)
	must(r.d.AllocPinned(100))
	r.Equal(sim.Resources{
		Devices: 1, Streams: 2, Events: 1, Reservations: 1, Pages: 1, Mappings: 2, Pinned: 1,
		ReservedBytes: 16 << 10, PageBytes: granule, PinnedBytes: 100,
	}, r.m.Live())
	r.ErrorIs(second(r.d.AllocPinned(1)), driver.ErrOutOfMemory)

	r.NoError(r.d.ReleasePage(r.page))
	r.NoError(r.d.Unmap(r.addr, granule))
	r.ErrorIs(second(r.d.CreatePage(granule)), driver.ErrOutOfMemory, "a mapping holds the page")
	r.NoError(r.d.Unmap(r.alias, granule))
	r.NoError(second(r.d.CreatePage(granule)))
}

func TestOneCallFails(t *testing.T) {
	r := newRig(t, sim.Config{})
	before := r.m.Calls()
	r.m.FailCall(2, sim.ErrInjected)
	r.NoError(second(r.d.CreateEvent()))
	r.NoError(r.user.Synchronize(r.a))
	r.ErrorIs(second(r.d.CreateEvent()), sim.ErrInjected)
	r.NoError(second(r.d.CreateEvent()))
	r.Equal(2, r.m.Live().Events)
	r.Equal(3, r.m.Calls("CreateEvent"))
	r.Equal(before+3, r.m.Calls())
	r.NoError(r.d.Fault())
}

func TestFaultSticksToItsContext(t *testing.T) {
	r := newRig(t, sim.Config{Lazy: true})
	r.NoError(r.d.Enqueue(r.a, func() { t.Error("a host function ran after the fault") }))
	r.m.FailCall(1, sim.ErrFault)
	r.NoError(r.d.Fault(), "no call has met it yet")
	r.ErrorIs(second(r.d.CreateEvent()), sim.ErrFault)
	r.ErrorIs(r.d.SynchronizeStream(r.a), sim.ErrFault)
	r.ErrorIs(r.d.Fault(), sim.ErrFault)
	r.m.Drain()
	r.NoError(second(must(r.m.Open(1)).CreateEvent()))
	r.NoError(r.d.Close())
}

func TestShutdownEndsEveryDevice(t *testing.T) {
	r := newRig(t, sim.Config{})
	r.m.FailCall(1, driver.ErrShutdown)
	r.ErrorIs(r.d.DestroyStream(r.a), driver.ErrShutdown)
	r.ErrorIs(second(must(r.m.Open(1)).CreateEvent()), driver.ErrShutdown)
	r.NoError(r.d.Fault())
}

func BenchmarkHandOver(b *testing.B) {
	r := newRig(b, sim.Config{Seed: 1})
	e := must(r.d.CreateEvent())
	for from, to := r.a, r.b; b.Loop(); from, to = to, from {
		if r.d.Fill(r.addr, 1, 1, 256, from) != nil || r.d.Record(e, from) != nil || r.d.Wait(to, e) != nil {
			b.Fatal(r.m.Err())
		}
	}
}
