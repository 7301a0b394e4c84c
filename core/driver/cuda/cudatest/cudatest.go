// Package cudatest lets a test act as the program around gpupool: one that makes its own streams,
// captures and contexts. It calls CUDA by itself, sharing no code with the driver under test.
package cudatest

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/cuda"
)

// Require skips the test on a machine without a GPU, unless GPUPOOL_TEST_DEVICE asks for one. It
// fails the test if the driver is broken.
func Require(t testing.TB) {
	t.Helper()
	_, err := cuda.Count()
	if errors.Is(err, driver.ErrNoDevice) && !strings.HasPrefix(os.Getenv("GPUPOOL_TEST_DEVICE"), "cuda") {
		t.Skipf("this test needs a GPU: %v", err)
	}
	require.NoError(t, err)
}

// NewContext makes a context other than the primary one, current on no thread. It is destroyed
// when the test ends.
func NewContext(t testing.TB, ordinal int) uintptr {
	t.Helper()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	Require(t)
	context, err := create("cuCtxCreate_v2", 0, uintptr(ordinal))
	require.NoError(t, err)
	_, err = create("cuCtxPopCurrent_v2")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, call("cuCtxDestroy_v2", context)) })
	return context
}

// CurrentContext returns the thread's context, or 0. The goroutine must be locked to its thread.
func CurrentContext() (uintptr, error) { return create("cuCtxGetCurrent") }

// SetCurrentContext replaces the thread's context; 0 leaves it with none. The goroutine must be
// locked to its thread.
func SetCurrentContext(context uintptr) error { return call("cuCtxSetCurrent", context) }

// CaptureMode returns the thread's capture mode, which is 0, for global, unless someone changed
// it. The goroutine must be locked to its thread.
func CaptureMode() (int32, error) {
	var mode int32
	if err := exchangeMode(&mode); err != nil {
		return 0, err
	}
	found := mode
	return found, exchangeMode(&mode)
}

var library = sync.OnceValues(func() (uintptr, error) {
	return purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)
})

//go:uintptrescapes
func call(symbol string, args ...uintptr) error {
	handle, err := library()
	if err != nil {
		return err
	}
	function, err := purego.Dlsym(handle, symbol)
	if err != nil {
		return err
	}
	if result, _, _ := purego.SyscallN(function, args...); int32(result) != 0 {
		return fmt.Errorf("%s failed with CUDA error %d", symbol, int32(result))
	}
	return nil
}

// create makes a call whose first parameter receives a handle.
func create(symbol string, args ...uintptr) (uintptr, error) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	handle := new(uintptr)
	pinner.Pin(handle)
	err := call(symbol, append([]uintptr{uintptr(unsafe.Pointer(handle))}, args...)...)
	return *handle, err
}

func exchangeMode(mode *int32) error {
	return call("cuThreadExchangeStreamCaptureMode", uintptr(unsafe.Pointer(mode)))
}
