package core_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpupool/gpupool/core"
)

func TestFenceMarksOnePointInItsStream(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	before := must(s.Fence())(r)
	resume := r.stall(s)
	after := must(s.Fence())(r)

	r.NoError(before.Wait(core.Forever))
	r.True(must(before.Done())(r))
	r.settle()
	r.False(must(after.Done())(r))
	resume()
	r.eventually(func() bool { return must(after.Done())(r) }, "the fence has not passed")
}

func TestFenceWaitsBlockUntilItPasses(t *testing.T) {
	for name, wait := range map[string]func(core.Fence) error{
		"no timeout":   func(f core.Fence) error { return f.Wait(core.Forever) },
		"long timeout": func(f core.Fence) error { return f.Wait(time.Hour) },
		"context":      func(f core.Fence) error { return f.WaitContext(context.Background()) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			s := r.stream()
			resume := r.stall(s)
			f := must(s.Fence())(r)
			r.blocksUntil(resume, func() error { return wait(f) })
			r.True(must(f.Done())(r))
		})
	}
}

func TestFenceWaitGivesUp(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	resume := r.stall(s)
	f := must(s.Fence())(r)
	r.refused(f.Wait(0), core.ErrTimeout)
	r.refused(f.Wait(time.Millisecond), core.ErrTimeout, "1ms")

	ctx, cancel := context.WithCancel(t.Context())
	_, finish := r.start(func() error { return f.WaitContext(ctx) })
	cancel()
	err := finish()
	r.refused(err, core.ErrTimeout)
	r.ErrorIs(err, context.Canceled)

	resume()
	r.NoError(f.Wait(core.Forever))
	r.NoError(f.Wait(0))
	r.NoError(f.WaitContext(ctx))
}

func TestStreamWaitsForAFenceAndNoFurther(t *testing.T) {
	r := newRig(t)
	s, waiter := r.stream(), r.stream()
	before := must(s.Fence())(r)
	resume := r.stall(s)
	after := must(s.Fence())(r)

	r.NoError(waiter.Wait(before))
	r.isFree(waiter)
	r.NoError(waiter.Wait(after))
	r.NoError(after.Close())
	r.isHeld(waiter)
	resume()
	r.isFree(waiter)
}

// The stall outlasts any number of events, none of which may be reused early.
func TestManyFencesBehindAStall(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	for range 3 {
		resume := r.stall(s)
		fences := make([]core.Fence, 100)
		for i := range fences {
			fences[i] = must(s.Fence())(r)
		}
		for _, f := range fences {
			r.False(must(f.Done())(r))
		}
		resume()
		r.NoError(s.Synchronize())
		for _, f := range fences {
			r.True(must(f.Done())(r))
		}
	}
}

func TestFenceOutlivesItsStream(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	resume := r.stall(s)
	f := must(s.Fence())(r)
	r.NoError(s.Close())
	r.blocksUntil(resume, func() error { return f.Wait(core.Forever) })
}

func TestNoticeComesAfterItsFenceAndHoldsUpNothing(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	resume := r.stall(s)
	f := must(s.Fence())(r)
	notices, gate := make(chan error, 2), make(chan struct{})
	defer close(gate)
	for range 2 {
		r.NoError(f.Notify(func(err error) {
			if err == nil {
				_, err = r.pool.Stats()
			}
			notices <- err
			<-gate
		}))
	}
	r.NoError(f.Close())
	r.settle()
	r.Empty(notices)

	resume()
	r.eventually(func() bool { return len(notices) == 2 }, "a notice has not come")
	r.NoError(<-notices)
	r.NoError(<-notices)
	r.isFree(s)
}

func TestHostFunctionsRunInStreamOrder(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	resume := r.stall(s)
	var ran, inOrder atomic.Int64
	for i := range int64(50) {
		r.NoError(s.Enqueue(func() {
			if ran.Add(1) == i+1 {
				inOrder.Add(1)
			}
		}))
	}
	r.settle()
	r.Zero(ran.Load())
	r.blocksUntil(resume, s.Synchronize)
	r.EqualValues(50, inOrder.Load())
}

func TestSynchronizeWaitsForOneStreamOnly(t *testing.T) {
	r := newRig(t)
	slow, quick := r.stream(), r.stream()
	r.stall(slow)
	f := must(quick.Fence())(r)
	r.NoError(quick.Synchronize())
	r.True(must(f.Done())(r))
}
