package cuda_test

import (
	"errors"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/cuda"
	"github.com/gpupool/gpupool/core/driver/cuda/cudatest"
	"github.com/gpupool/gpupool/core/driver/drivertest"
)

func openPrimary(t *testing.T, ordinal int) (driver.Device, drivertest.User) {
	cudatest.Require(t)
	if count, _ := cuda.Count(); ordinal >= count {
		t.Skipf("this test needs %d GPUs", ordinal+1)
	}
	d, err := cuda.Open(ordinal)
	require.NoError(t, err)
	return d, cudatest.NewUser(t, d.Info().Context)
}

// holdPrimary also saves each scenario the time to make the context anew.
func holdPrimary(t *testing.T) (driver.Device, drivertest.User) {
	d, user := openPrimary(t, 0)
	t.Cleanup(func() { require.NoError(t, d.Close()) })
	return d, user
}

func TestGPUSuite(t *testing.T) {
	holdPrimary(t)
	drivertest.Run(t, openPrimary)
}

func TestGPUAllocations(t *testing.T) { drivertest.RunAllocations(t, openPrimary) }

// The suite runs in a context of our own, on threads where the primary one is current. Its second
// device is a second context on the same GPU.
func TestGPUSuiteUnderAnotherContext(t *testing.T) {
	primary, _ := holdPrimary(t)
	contexts := []uintptr{cudatest.NewContext(t, 0), cudatest.NewContext(t, 0)}
	drivertest.Run(t, func(t *testing.T, ordinal int) (driver.Device, drivertest.User) {
		if ordinal == 0 {
			pinThread(t, primary.Info().Context)
		}
		d, err := cuda.OpenContext(contexts[ordinal])
		require.NoError(t, err)
		return d, cudatest.NewUser(t, contexts[ordinal])
	})
}

// pinThread runs the rest of the test on one thread with the given context, and checks at the end
// that the thread is still as it was.
func pinThread(t *testing.T, context uintptr) {
	runtime.LockOSThread()
	require.NoError(t, cudatest.SetCurrentContext(context))
	t.Cleanup(func() {
		defer runtime.UnlockOSThread()
		current, err := cudatest.CurrentContext()
		require.NoError(t, err)
		require.Equal(t, context, current)
		mode, err := cudatest.CaptureMode()
		require.NoError(t, err)
		require.Zero(t, mode)
		require.NoError(t, cudatest.SetCurrentContext(0))
	})
}

func TestGPUOpenWithoutAContext(t *testing.T) {
	cudatest.Require(t)
	pinThread(t, 0)
	_, err := cuda.OpenContext(0)
	require.ErrorContains(t, err, "no CUDA context is current")
	_, err = cuda.Open(1000)
	require.ErrorContains(t, err, "there is no CUDA device 1000")
	require.NotErrorIs(t, err, driver.ErrNoDevice)
	holdPrimary(t)
}

func TestGPUOpenTheCurrentContext(t *testing.T) {
	context := cudatest.NewContext(t, 0)
	pinThread(t, context)
	d, err := cuda.OpenContext(0)
	require.NoError(t, err)
	require.Equal(t, context, d.Info().Context)
	require.NoError(t, d.Close())
}

func TestGPUInvalidatedCapture(t *testing.T) {
	d, user := holdPrimary(t)
	s, err := user.CreateStream()
	require.NoError(t, err)
	require.NoError(t, user.BeginCapture(s))
	_, idErr := d.StreamID(s)
	_, captureErr := d.Capture(s)
	_, endErr := user.EndCapture(s)
	require.Error(t, idErr)
	require.ErrorIs(t, captureErr, driver.ErrCapturing)
	require.Error(t, endErr)
	require.NoError(t, d.Fault())
	require.NoError(t, user.DestroyStream(s))
}

// On older drivers the pool's own thread may be waiting like this when a capture begins unannounced.
func TestGPUCaptureBegunWhileTheContextIsSynchronized(t *testing.T) {
	d, user := holdPrimary(t)
	s, err := user.CreateStream()
	require.NoError(t, err)
	resume, synchronized := drivertest.Stall(t, d, driver.Legacy), make(chan error, 1)
	go func() { synchronized <- d.SynchronizeContext() }()
	time.Sleep(300 * time.Millisecond) // nothing shows that the call is under way
	require.NoError(t, user.BeginCapture(s))
	resume()
	waitErr := <-synchronized
	graph, err := user.EndCapture(s)
	require.NoError(t, errors.Join(waitErr, err))
	require.NoError(t, errors.Join(graph.Destroy(), user.DestroyStream(s)))
}

func TestGPUFaultIsSticky(t *testing.T) {
	cudatest.Require(t)
	if os.Getenv("GPUPOOL_TEST_FAULT") == "" {
		// A fault ruins the process.
		rerun(t, os.Args[0], t.Name(), "GPUPOOL_TEST_FAULT=1")
		return
	}
	pinThread(t, 0)
	d, err := cuda.Open(0)
	require.NoError(t, err)
	module, err := d.LoadModule([]byte(drivertest.PTX))
	require.NoError(t, err)
	ramp, _, err := d.Function(module, "ramp")
	require.NoError(t, err)
	one := [3]uint32{1, 1, 1}
	launchErr := d.Launch(ramp, driver.Shape{Grid: one, Block: one}, drivertest.RampParams(0, 0, 0), driver.Legacy)

	err = d.SynchronizeStream(driver.Legacy)
	require.ErrorContains(t, err, "cuStreamSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS", "after %v", launchErr)
	require.ErrorContains(t, d.Fault(), "CUDA_ERROR_ILLEGAL_ADDRESS")
	t.Logf("Close returned %v", d.Close())
}
