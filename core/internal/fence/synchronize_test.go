package fence_test

import (
	"testing"
	"time"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/drivertest"
	"github.com/gpupool/gpupool/core/driver/sim"
	"github.com/gpupool/gpupool/core/internal/fence"
)

var oldDriver = sim.Config{Lazy: true, NoContextEvents: true}

const patience, tick = 10 * time.Second, 100 * time.Microsecond

// pursue returns the error that ends the pursuit, or nil once the fence has passed.
func (r *rig) pursue(f fence.Fence) (err error) {
	r.Eventually(func() (passed bool) {
		passed, err = f.Pursue()
		return passed || err != nil
	}, patience, tick)
	return err
}

func (r *rig) awaitSynchronizing() {
	r.Eventually(func() bool { return r.machine.Calls("SynchronizeContext") > 0 }, patience, tick)
}

func TestOnlyAWaitSynchronizesTheContext(t *testing.T) {
	r := newRig(t, oldDriver)
	line, waiter := r.line(false), r.line(true)
	_, ran := r.work(line)
	own, everything := line.Next(), r.Context().Next()
	for _, f := range []fence.Fence{own, everything} {
		r.False(fence.NewRound().Passed(f))
		_, err := f.Poll()
		r.ErrorIs(err, fence.ErrOnlyWait)
		r.ErrorIs(err, driver.ErrUnsupported)
		r.ErrorIs(waiter.Await(f), fence.ErrOnlyWait)
	}
	r.Zero(r.machine.Calls("SynchronizeContext", "CreateEvent"))

	_, err := waiter.AwaitAll(fence.Set{own, everything})
	r.NoError(err)
	r.True(*ran && own.Passed() && everything.Passed())
	r.Equal(1, r.machine.Calls("SynchronizeContext"))
}

func TestSynchronizingPassesNoLaterFence(t *testing.T) {
	r := newRig(t, oldDriver)
	line := r.line(false)
	resume := drivertest.Stall(t, r.device, r.streams[line])
	earlier := r.Context().Next()
	for range 100 {
		passed, err := earlier.Pursue()
		r.NoError(err)
		r.False(passed)
	}
	r.awaitSynchronizing()
	r.work(line)
	later := r.Context().Next()
	resume()
	r.NoError(r.pursue(earlier))
	r.False(later.Passed())
	r.Equal(1, r.machine.Calls("SynchronizeContext"))
}

func TestCapturesBarSynchronizing(t *testing.T) {
	r := newRig(t, oldDriver)
	f, user := r.Context().Next(), r.device.User()
	refused := func() {
		r.ErrorIs(f.Wait(), driver.ErrCapturing)
		r.ErrorIs(r.pursue(f), driver.ErrCapturing)
	}
	r.Announce()
	refused()
	r.Withdraw()

	line := r.line(true)
	line.SetCapturable()
	r.NoError(user.BeginCapture(r.streams[line]))
	refused()
	_, err := user.EndCapture(r.streams[line])
	r.NoError(err)
	r.NoError(r.pursue(f))
}

func TestAnnounceAndCloseOutlastASynchronizingThread(t *testing.T) {
	for _, call := range []func(*fence.Registry){(*fence.Registry).Announce, (*fence.Registry).Close} {
		r := newRig(t, oldDriver)
		line, f := r.line(false), r.Context().Next()
		resume := drivertest.Stall(t, r.device, r.streams[line])
		_, ran := r.work(line)
		fence.Set{f}.Pursue()
		r.awaitSynchronizing()
		time.AfterFunc(20*time.Millisecond, resume)
		call(r.Registry)
		r.True(*ran)
	}
}

func TestAFailedPursuitIsReportedAndTriedAgain(t *testing.T) {
	r := newRig(t, oldDriver)
	r.machine.Intercept(func(method string) error {
		if method == "SynchronizeContext" {
			return sim.ErrInjected
		}
		return nil
	})
	f := r.Context().Next()
	r.ErrorIs(r.pursue(f), sim.ErrInjected)
	r.False(f.Passed())
	r.machine.Intercept(nil)
	r.NoError(r.pursue(f))
}
