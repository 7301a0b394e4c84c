package core_test

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gpupool/gpupool/core"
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
