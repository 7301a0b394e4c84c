package core_test

import (
	"errors"
	"testing"

	"github.com/gpupool/gpupool/core"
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
