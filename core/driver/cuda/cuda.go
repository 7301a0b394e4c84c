// Package cuda is the driver for NVIDIA GPUs.
//
// It loads libcuda.so.1 on first use, so it needs no toolkit, and no cgo. abi.go lists what each
// function needs of the calling thread, and thread.go arranges that around the call.
package cuda

import (
	"errors"
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/gpupool/gpupool/core/driver"
)

type device struct {
	caller
	handle   int32 // a CUdevice
	retained bool  // whether we hold a reference to the primary context
	info     driver.Info
	// canCreatePages is what the hardware can do. info.VirtualMemory may be switched off besides.
	canCreatePages bool
	canRegister    bool
	pageProp       allocationProp
	mappings       mappings
	kernels        kernels
}

// Count returns the number of devices. It fails with driver.ErrNoDevice rather than return 0.
func Count() (int, error) {
	if err := load(); err != nil {
		return 0, err
	}
	count, err := new(caller).getInt(cuDeviceGetCount)
	if err == nil && count == 0 {
		return 0, fmt.Errorf("%w: the CUDA driver reports none", driver.ErrNoDevice)
	}
	return int(count), err
}

// Open returns a device in its primary context, the one that the CUDA runtime uses.
func Open(ordinal int) (driver.Device, error) {
	count, err := Count()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= count {
		return nil, fmt.Errorf("there is no CUDA device %d: the driver reports %d", ordinal, count)
	}
	d := new(device)
	if d.handle, err = d.getInt(cuDeviceGet, uintptr(ordinal)); err != nil {
		return nil, err
	}
	context, err := d.get(cuDevicePrimaryCtxRetain, uintptr(d.handle))
	if err != nil {
		return nil, err
	}
	d.context, d.retained = uintptr(context.value), true
	return d.open()
}

// OpenContext returns the device of a context, which must outlive it. Zero means the context that
// is current on the calling thread.
func OpenContext(context uintptr) (driver.Device, error) {
	err := load()
	if err != nil {
		return nil, err
	}
	d := new(device)
	if context == 0 {
		current, err := d.get(cuCtxGetCurrent)
		if err != nil {
			return nil, err
		}
		if current.value == 0 {
			return nil, errors.New("no CUDA context is current on this thread")
		}
		context = uintptr(current.value)
	}
	d.context = context
	if d.handle, err = d.getInt(cuCtxGetDevice); err != nil {
		return nil, err
	}
	return d.open()
}

func (d *device) open() (driver.Device, error) {
	d.kernels.known, d.kernels.declared = map[driver.Function]kernel{}, map[driver.Module]signatures{}
	err := d.describe()
	if err == nil {
		err = d.joinPeers()
	}
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *device) describe() error {
	name, err := d.name()
	if err != nil {
		return err
	}
	virtual, err := d.attribute(attributeVirtualMemory)
	if err != nil {
		return err
	}
	total, err := d.get(cuDeviceTotalMem, uintptr(d.handle))
	if err != nil {
		return err
	}
	if d.canRegister, err = d.allCanRegister(); err != nil {
		return err
	}
	d.pageProp = allocationProp{kind: allocationPinned, location: d.location()}
	granularity := cell{wholeGranularity}
	if d.canCreatePages = virtual != 0; d.canCreatePages {
		granularity, err = d.get(cuMemGetAllocationGranularity, addressOf(&d.pageProp), granularityMinimum)
	}
	d.info = driver.Info{
		Driver:         "cuda",
		Ordinal:        int(d.handle),
		Name:           name,
		Context:        d.context,
		AskCapture:     cuStreamIsCapturing.addr,
		AskID:          cuStreamGetID.addr,
		TotalBytes:     total.value,
		Granularity:    granularity.value,
		VirtualMemory:  d.canCreatePages && !driver.VirtualMemoryOff(),
		ContextEvents:  cuCtxRecordEvent.bound(),
		ForeignStreams: true,
	}
	return err
}

func (d *device) name() (string, error) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	var name [256]byte
	err := d.call(cuDeviceGetName, pin(&pinner, &name), uintptr(len(name)), uintptr(d.handle))
	return unix.ByteSliceToString(name[:]), err
}

func (d *device) attribute(which uintptr) (int32, error) {
	return d.getInt(cuDeviceGetAttribute, which, uintptr(d.handle))
}

func (d *device) location() location { return location{kind: locationDevice, id: d.handle} }

func (d *device) Info() driver.Info { return d.info }

func (d *device) Close() error {
	d.leavePeers()
	if !d.retained {
		return nil
	}
	d.retained = false
	// The context may end with this call, so it must not be made current for it.
	return new(caller).call(cuDevicePrimaryCtxRelease, uintptr(d.handle))
}
