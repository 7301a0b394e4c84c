package core_test

import (
	"errors"
	"testing"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

func TestExportHoldsItsGuardUntilTheArrayIsDropped(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b := r.filled(kib, 1, s)
	g := must(b.Read(s))(r)
	first, second := must(g.Export(0))(r), must(g.Export(0))(r)
	r.NoError(errors.Join(g.Release(), first.Close(), first.Close()))
	r.refused(errOf(g.Export(0)), core.ErrInvalidHandle, "released")
	r.refused(errOf(b.Write(s)), core.ErrConflict, "read guard")

	r.NoError(b.Close())
	r.Equal(kib, r.stats().LiveBytes)
	core.Discard(core.Handle(second))
	r.Zero(r.stats().LiveBytes)
}

func TestAnExportCoversEveryStreamUnlessItStaysWithItsGuard(t *testing.T) {
	for name, c := range map[string]struct{ outlives, named bool }{
		"outlives": {true, true}, "ends first": {false, true}, "ends first, with no stream named": {false, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.needContextEvents()
			s, stranger := r.stream(), must(r.secondPool().NewStream())(r)
			b := r.filled(kib, 1, s)
			g := must(b.Read(s))(r)
			var consumer uintptr
			if c.named {
				consumer = must(s.Handle())(r)
			}
			export := must(g.Export(consumer))(r)
			r.stall(stranger)
			if !c.outlives {
				r.NoError(export.Close())
			}
			r.NoError(errors.Join(g.Release(), export.Close()))
			r.fill(b, 2, s)
			r.isHeldIf(c.outlives || !c.named, s)
		})
	}
}

func TestExportMakesItsConsumerWait(t *testing.T) {
	r := newCUDALikeRig(t)
	r.needContextEvents()
	s := r.stream()
	consumer, _ := r.foreign(false)
	b := r.filled(kib, 1, s)
	resume := r.stall(s)
	r.fill(b, 2, s)
	g := must(b.Read(s))(r)
	export := must(g.Export(uintptr(r.handle(consumer))))(r)
	saw := r.peek(must(g.Ptr())(r), consumer)
	r.isHeld(consumer)
	r.NoError(errors.Join(export.Close(), g.Release()))

	r.fill(b, 3, s)
	resume()
	saw(2)
}

func TestExportUnderAGuardOnAnotherDeviceCoversBoth(t *testing.T) {
	for _, consumerOn := range []string{"the buffer's device", "its legacy stream", "the guard's device"} {
		t.Run(consumerOn, func(t *testing.T) {
			r := openRig(t, "sim", core.PoolOptions{})
			r.needContextEvents()
			far := r.openPool(r.openDevice(1), core.PoolOptions{})
			owner, there := r.stream(), must(far.NewStream())(r)
			user, consumer := r.user.(sim.User), driver.Legacy
			switch consumerOn {
			case "the buffer's device":
				consumer = r.handle(r.stream())
			case "the guard's device":
				consumer = r.handle(must(far.NewStream())(r))
			}
			b := r.alloc(kib, owner)
			resume := r.stall(owner)
			r.fill(b, 1, owner)
			g := must(b.Read(there))(r)
			export := must(g.Export(uintptr(consumer)))(r)
			if consumerOn == "the guard's device" {
				device := r.openDevice(1)
				r.atEnd(device.Close)
				user = r.userOf(device).(sim.User)
			}
			r.NoError(user.Touch(consumer, uint64(must(g.Ptr())(r)), kib, false))
			r.NoError(errors.Join(g.Release(), export.Close()))
			r.fill(b, 2, owner)
			resume()
			r.NoError(r.machine.Err())
		})
	}
}

func TestExportRefusesAConsumerThatItCannotCover(t *testing.T) {
	r := openRig(t, "sim", core.PoolOptions{})
	stranger := r.handle(must(r.openPool(r.openDevice(1), core.PoolOptions{}).NewStream())(r))
	s := r.stream()
	b := r.filled(kib, 1, s)
	for _, g := range []core.Guard{must(b.Read(s))(r), must(b.ReadBlocking())(r)} {
		r.refused(errOf(g.Export(uintptr(stranger))), core.ErrInvalidArgument, "another context")
		r.NoError(g.Release())
	}
	r.fill(b, 2, s)
}

func TestExportToTheHostLeavesNothingToWaitFor(t *testing.T) {
	r := newRig(t)
	slow, s, b := r.stream(), r.stream(), r.allocPinned(kib)
	g := must(b.Read(s))(r)
	r.refused(errOf(g.ExportToHost()), core.ErrInvalidArgument, "blocking guard")
	r.NoError(g.Release())

	g = must(b.WriteBlocking())(r)
	export := must(g.ExportToHost())(r)
	r.stall(slow)
	r.NoError(errors.Join(g.Release(), export.Close()))
	r.fill(b, 1, s)
	r.isFree(s)
}
