package cudatest

import (
	"errors"
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/drivertest"
)

const (
	blocking, nonBlocking = 0, 1
	globalMode            = 0
)

// user makes all its calls on one thread of its own, since a capture must end on the thread where
// it began.
type user struct{ jobs chan func() }

// NewUser returns a user of a context (see driver.Info) that lasts until the test ends.
func NewUser(t testing.TB, context uintptr) drivertest.User {
	t.Helper()
	u := user{make(chan func())}
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		for job := range u.jobs {
			job()
		}
	}()
	require.NoError(t, u.do(func() error { return SetCurrentContext(context) }))
	t.Cleanup(func() {
		defer close(u.jobs)
		require.NoError(t, u.do(func() error { return SetCurrentContext(0) }))
	})
	return u
}

func (u user) do(job func() error) error {
	done := make(chan error)
	u.jobs <- func() { done <- job() }
	return <-done
}

func (u user) CreateStream() (driver.Stream, error) { return u.createStream(nonBlocking) }

func (u user) CreateBlockingStream() (driver.Stream, error) { return u.createStream(blocking) }

func (u user) createStream(flags uintptr) (driver.Stream, error) {
	var s uintptr
	err := u.do(func() (err error) {
		s, err = create("cuStreamCreate", flags)
		return err
	})
	return driver.Stream(s), err
}

func (u user) DestroyStream(s driver.Stream) error {
	return u.do(func() error { return call("cuStreamDestroy_v2", uintptr(s)) })
}

func (u user) BeginCapture(s driver.Stream) error {
	return u.do(func() error { return call("cuStreamBeginCapture_v2", uintptr(s), globalMode) })
}

func (u user) EndCapture(s driver.Stream) (drivertest.Graph, error) {
	g := &graph{user: u}
	err := u.do(func() error {
		err := call("cuStreamEndCapture", uintptr(s), uintptr(unsafe.Pointer(&g.template)))
		if err == nil {
			g.executable, err = create("cuGraphInstantiateWithFlags", g.template, 0)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return g, nil
}

type graph struct {
	user                 user
	template, executable uintptr
}

func (g *graph) Launch(s driver.Stream) error {
	return g.user.do(func() error { return call("cuGraphLaunch", g.executable, uintptr(s)) })
}

func (g *graph) Destroy() error {
	return g.user.do(func() error {
		return errors.Join(call("cuGraphExecDestroy", g.executable), call("cuGraphDestroy", g.template))
	})
}
