package core_test

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/cuda"
	"github.com/gpupool/gpupool/core/driver/cuda/cudatest"
)

// twoContexts returns a rig, and a pool in another context of its device.
func twoContexts(t *testing.T) (*rig, core.Pool) {
	var context uintptr
	if testDriver == "cuda" {
		context = cudatest.NewContext(t, 0) // ahead of the rig, so that it outlives the pool
	}
	r := newCUDALikeRig(t)
	var d driver.Device
	if r.machine != nil {
		d = must(r.machine.OpenInNewContext(0))(r)
	} else {
		d = must(cuda.OpenContext(context))(r)
	}
	return r, r.openPool(d, core.PoolOptions{})
}

func TestStreamOfAnotherContextIsRefused(t *testing.T) {
	r, other := twoContexts(t)
	theirs := must(other.NewStream())(r)
	r.refused(errOf(r.pool.WrapStream(uintptr(r.handle(theirs)), false)), core.ErrInvalidArgument, "another context")
	r.refused(errOf(r.pool.AllocRaw(kib, theirs)), core.ErrInvalidArgument, "another pool")
	r.Zero(r.stats().ReservedBytes)
}

func TestOrderHoldsBetweenContexts(t *testing.T) {
	r, other := twoContexts(t)
	ours, theirs := r.stream(), must(other.NewStream())(r)
	source, copied := r.filled(kib, 1, ours), must(other.Alloc(kib, 1, theirs, core.BufferOptions{}))(r)
	r.NoError(copied.CopyFrom(source, theirs))
	r.holds(copied, 1)

	resume := r.stall(ours)
	r.fill(source, 2, ours)
	r.NoError(copied.CopyFrom(source, theirs))
	r.blocksUntil(resume, theirs.Synchronize)
	r.holds(copied, 2)
}

// onThreadWith runs the rest of the test on one thread, with a context current or none.
func onThreadWith(t *testing.T, context uintptr) {
	runtime.LockOSThread()
	require.NoError(t, cudatest.SetCurrentContext(context))
	t.Cleanup(func() {
		defer runtime.UnlockOSThread()
		require.NoError(t, cudatest.SetCurrentContext(0))
	})
}

// m4rs-mt/ILGPU#705
func TestThreadKeepsItsContext(t *testing.T) {
	needCUDA(t)
	for name, context := range map[string]uintptr{"none": 0, "another": cudatest.NewContext(t, 0)} {
		t.Run(name, func(t *testing.T) {
			onThreadWith(t, context)
			r := newRig(t)
			for _, s := range []core.Stream{r.stream(), must(r.pool.WrapStream(0, false))(r)} {
				r.runsAKernel(r.pool, s)
			}
			r.NoError(r.pool.Trim())
			r.NoError(r.pool.Close())
			r.Equal(context, must(cudatest.CurrentContext())(r))
			r.Zero(must(cudatest.CaptureMode())(r))
		})
	}
}

func TestPoolOpensInAGivenOrTheCurrentContext(t *testing.T) {
	needCUDA(t)
	context := cudatest.NewContext(t, 0)
	user := cudatest.NewUser(t, context)
	onThreadWith(t, 0)
	r := newRig(t)
	r.ErrorContains(errOf(core.Open("cuda", core.PoolOptions{CurrentContext: true})), "no CUDA context is current")
	r.refused(errOf(core.Open("cuda:7", core.PoolOptions{Context: context})), core.ErrInvalidArgument, "cuda:0, not cuda:7")

	raw := must(user.CreateStream())(r)
	r.atEnd(func() error { return user.DestroyStream(raw) })
	given := must(core.Open("cuda", core.PoolOptions{Context: context}))(r)
	r.atEnd(given.Close)
	r.NoError(cudatest.SetCurrentContext(context))
	current := must(core.Open("cuda", core.PoolOptions{CurrentContext: true}))(r)
	r.atEnd(current.Close)
	for _, p := range []core.Pool{given, current} {
		r.runsAKernel(p, must(p.WrapStream(uintptr(raw), false))(r))
	}
}
