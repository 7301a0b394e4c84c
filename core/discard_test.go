package core_test

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
)

func TestDiscardedGuardIsGoneByTheNextCallWhicheverThreadClosesIt(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b := r.alloc(kib, s)
	var (
		others sync.WaitGroup
		stop   atomic.Bool
	)
	defer others.Wait()
	defer stop.Store(true)
	others.Go(func() {
		for !stop.Load() {
			_, _ = r.pool.AllocRaw(0, 0)
		}
	})
	for range 20_000 {
		core.Discard(core.Handle(must(b.WriteBlocking())(r)))
	}
}

func TestDiscardedGuardDoesNotRuleOutPartitioning(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b := r.alloc(2*kib, s)
	core.Discard(core.Handle(must(b.Read(s))(r)))
	r.Len(r.split(b, halves...), 2)
}

// slowUnpin waits in FreePinned, as CUDA does for every running kernel.
type slowUnpin struct {
	driver.Device
	entered atomic.Bool
	goOn    chan struct{}
}

func (d *slowUnpin) FreePinned(addr uint64) error {
	d.entered.Store(true)
	<-d.goOn
	return d.Device.FreePinned(addr)
}

func TestDiscardedPoolHoldsUpNoNoticeWhileItGivesBackItsMemory(t *testing.T) {
	r := openRig(t, "sim", core.PoolOptions{})
	device := &slowUnpin{Device: r.openDevice(0), goOn: make(chan struct{})}
	defer close(device.goOn)
	discarded := r.openPool(device, core.PoolOptions{})
	must(discarded.Alloc(1, 1, 0, pinned))(r)
	core.Discard(core.Handle(discarded))
	r.eventually(device.entered.Load, "the pool was never released")

	var told atomic.Bool
	r.NoError(must(r.stream().Fence())(r).Notify(func(error) { told.Store(true) }))
	r.eventually(told.Load, "the notice waits for another pool")
}
