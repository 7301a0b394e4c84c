// Package host is the driver for machines without a GPU.
//
// Its memory is real: pages are pieces of a memfd that map, move and fault as device pages do.
// Its streams are really asynchronous, with host functions in place of kernels.
package host

import (
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gpupool/gpupool/core/driver"
)

// Devices is the number of ordinals. They share the machine's memory.
const Devices = 2

const granularity = 2 << 20

// device is the one context of an ordinal. As with CUDA's primary context, all who have it open
// share its legacy stream and its faults.
type device struct {
	*pageFile
	info   driver.Info
	legacy *stream
	fault  atomic.Pointer[error]
	users  int // guarded by opened.mu
}

var opened struct {
	mu      sync.Mutex
	devices [Devices]*device
}

// Open returns the host device with the given ordinal.
func Open(ordinal int) (driver.Device, error) {
	if ordinal < 0 || ordinal >= Devices {
		return nil, fmt.Errorf("there is no host device %d: the ordinals are 0 to %d", ordinal, Devices-1)
	}
	opened.mu.Lock()
	defer opened.mu.Unlock()
	if opened.devices[ordinal] == nil {
		d, err := newDevice(ordinal)
		if err != nil {
			return nil, err
		}
		opened.devices[ordinal] = d
	}
	d := opened.devices[ordinal]
	d.users++
	return d, nil
}

func newDevice(ordinal int) (*device, error) {
	version, err := driver.NewestCUDAVersion()
	if err != nil {
		return nil, err
	}
	var machine unix.Sysinfo_t
	if err := unix.Sysinfo(&machine); err != nil {
		return nil, systemError("sysinfo", err)
	}
	totalBytes := uint64(machine.Totalram) * uint64(machine.Unit) //nolint:unconvert // The width depends on the platform.
	pages, err := newPageFile(totalBytes, !driver.VirtualMemoryOff())
	if err != nil {
		return nil, err
	}
	d := &device{pageFile: pages, info: driver.Info{
		Driver:        "host",
		Ordinal:       ordinal,
		Name:          "host memory",
		Context:       uintptr(ordinal) + 1,
		TotalBytes:    totalBytes,
		Granularity:   granularity,
		ContextEvents: version >= driver.ContextEventsVersion,
		VirtualMemory: pages.virtual,
	}}
	d.legacy = newStream(d)
	return d, nil
}

func (d *device) Info() driver.Info { return d.info }

func (d *device) Fault() error {
	if err := d.fault.Load(); err != nil {
		return *err
	}
	return nil
}

func (d *device) Close() error {
	opened.mu.Lock()
	defer opened.mu.Unlock()
	if d.users--; d.users != 0 {
		return nil
	}
	opened.devices[d.info.Ordinal] = nil
	d.legacy.destroy()
	return d.close()
}

var errNoKernels = fmt.Errorf("kernels need CUDA, and this is the host driver: %w", driver.ErrUnsupported)

func (*device) LoadModule([]byte) (driver.Module, error) { return 0, errNoKernels }

func (*device) UnloadModule(driver.Module) error { return errNoKernels }

func (*device) Function(driver.Module, string) (driver.Function, []driver.Param, error) {
	return 0, nil, errNoKernels
}

func (*device) Launch(driver.Function, driver.Shape, []byte, driver.Stream) error {
	return errNoKernels
}
