package sim

import (
	"fmt"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/driver"
)

// Device is a driver.Device. All its methods but Info, Fault and Stall count as driver calls.
type Device struct {
	m       *Machine
	context *context
	fault   atomic.Pointer[error]
	closed  bool
}

var _ driver.Device = (*Device)(nil)

type context struct {
	id      uintptr
	ordinal int
	faulted bool

	legacy, perThread *stream
	threads           map[int]*stream // every stream that perThread has been
	// streams holds those that are alive, or have work that the host does not know to be done.
	streams  map[*stream]struct{}
	captures []*capture
}

func (m *Machine) newContext(ordinal int) *context {
	c := &context{id: uintptr(m.newID()), ordinal: ordinal, streams: map[*stream]struct{}{}}
	c.legacy, c.threads = m.newStream(c), map[int]*stream{}
	c.legacy.handle = driver.Legacy
	m.switchThread(c, 0)
	return c
}

func (m *Machine) switchThread(c *context, thread int) {
	if c.threads[thread] == nil {
		s := m.newStream(c)
		s.handle, s.blocking = driver.PerThread, true
		c.threads[thread] = s
	}
	c.perThread = c.threads[thread]
}

// do makes one driver call: it may be failed on purpose, and work may advance before it.
func (d *Device) do(call string, body func() error) error {
	m := d.m
	return m.do(call, func() error {
		if d.closed {
			return m.report(BadHandle, "the device is closed")
		}
		err := m.inject(call, d.context)
		if err == nil {
			err = body()
		}
		if d.context.faulted && d.fault.Load() == nil {
			d.fault.Store(&ErrFault)
		}
		return err
	})
}

func (m *Machine) do(call string, body func() error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.hostFunctionsRunning > 0 && inHostFunction() {
		m.call = call
		return m.report(CallFromHostFunction, "CUDA may deadlock")
	}
	m.drift()
	m.call = call
	return body()
}

// get is do for a call with an answer.
func get[T any](do func(string, func() error) error, call string, body func() (T, error)) (answer T, err error) {
	err = do(call, func() (err error) {
		answer, err = body()
		return err
	})
	return answer, err
}

// Info implements driver.Device.
func (d *Device) Info() driver.Info {
	return driver.Info{
		Driver:         "sim",
		Ordinal:        d.context.ordinal,
		Name:           "simulated device",
		Context:        d.context.id,
		TotalBytes:     d.m.config.CapacityBytes,
		Granularity:    d.m.config.Granularity,
		VirtualMemory:  !d.m.config.NoVirtualMemory,
		ContextEvents:  !d.m.config.NoContextEvents,
		ForeignStreams: true,
	}
}

// Fault implements driver.Device.
func (d *Device) Fault() error {
	if err := d.fault.Load(); err != nil {
		return *err
	}
	return nil
}

// Close implements driver.Device. It never fails on purpose.
func (d *Device) Close() error {
	return d.m.do("Close", func() error {
		if d.closed {
			return d.m.report(BadHandle, "the device is closed")
		}
		d.closed = true
		d.m.live.Devices--
		return nil
	})
}

var errNoKernels = fmt.Errorf("kernels need CUDA, and this is the simulator: %w", driver.ErrUnsupported)

// LoadModule fails: User.Read and User.Write stand in for kernels.
func (*Device) LoadModule([]byte) (driver.Module, error) { return 0, errNoKernels }

// UnloadModule fails, as LoadModule does.
func (*Device) UnloadModule(driver.Module) error { return errNoKernels }

// Function fails, as LoadModule does.
func (*Device) Function(driver.Module, string) (driver.Function, []driver.Param, error) {
	return 0, nil, errNoKernels
}

// Launch fails, as LoadModule does.
func (*Device) Launch(driver.Function, driver.Shape, []byte, driver.Stream) error {
	return errNoKernels
}
