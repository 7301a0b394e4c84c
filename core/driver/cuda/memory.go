package cuda

import (
	"errors"
	"fmt"
	"sync"

	"github.com/gpupool/gpupool/core/driver"
)

// mappings remembers what is mapped, so that a peer that is opened later can be let in.
type mappings struct {
	mu       sync.Mutex
	bytes    map[uint64]uint64 // by address
	reserved map[uint64]uint64 // likewise
	whole    map[uint64]uint64 // likewise
	access   []accessDesc      // this device, then its peers
}

// driverReserve is left to CUDA itself, which takes device memory for streams, modules and graphs.
// With none left cuStreamCreate fails, and under load it has been seen to crash (driver 580).
const driverReserve = 8 << 20

// wholeGranularity is the unit in which cuMemAlloc takes memory from the device.
const wholeGranularity = 2 << 20

func (d *device) FreeBytes() (uint64, error) {
	s := borrow()
	defer s.release()
	free, total := &s.cells[0], &s.cells[1]
	err := d.call(cuMemGetInfo, free.addr(), total.addr())
	return max(free.value, driverReserve) - driverReserve, err
}

// checkRoom fails unless driverReserve would be left after an allocation of that size.
//
// Devices that share the host's memory leave what the system can reclaim out of their figure, so
// a low figure is put to the test. The trial takes both amounts at once: if the figure is right,
// it fails without ever touching the reserve.
func (d *device) checkRoom(bytes uint64) error {
	if bytes>>62 != 0 {
		return driver.ErrOutOfMemory
	}
	mask := d.info.Granularity - 1
	bytes = (bytes + mask) &^ mask
	if free, err := d.FreeBytes(); err != nil || bytes <= free {
		return err
	}
	trialBytes := uintptr((bytes + driverReserve + mask) &^ mask)
	if d.canCreatePages { // unlike cuMemFree, releasing a page waits for no kernel
		page, err := d.get(cuMemCreate, trialBytes, addressOf(&d.pageProp), 0)
		if err != nil {
			return err
		}
		return d.call(cuMemRelease, uintptr(page.value))
	}
	addr, err := d.get(cuMemAlloc, trialBytes)
	if err != nil {
		return err
	}
	return d.call(cuMemFree, uintptr(addr.value))
}

func (d *device) needVirtualMemory() error {
	switch {
	case d.info.VirtualMemory:
		return nil
	case d.canCreatePages:
		return driver.ErrVirtualMemoryOff
	}
	return fmt.Errorf("CUDA device %d (%s) has no virtual memory management: %w", d.handle, d.info.Name, driver.ErrUnsupported)
}

func (d *device) Reserve(bytes, align uint64) (uint64, error) {
	if err := d.needVirtualMemory(); err != nil {
		return 0, err
	}
	addr, err := d.get(cuMemAddressReserve, uintptr(bytes), uintptr(max(align, d.info.Granularity)), 0, 0)
	if err == nil {
		d.mappings.mu.Lock()
		defer d.mappings.mu.Unlock()
		d.mappings.reserved[addr.value] = bytes
	}
	return addr.value, err
}

func (d *device) Unreserve(addr, bytes uint64) error {
	d.mappings.mu.Lock()
	defer d.mappings.mu.Unlock()
	err := d.call(cuMemAddressFree, uintptr(addr), uintptr(bytes))
	if err == nil {
		delete(d.mappings.reserved, addr)
	}
	return err
}

func (d *device) CreatePage(bytes uint64) (driver.Page, error) {
	if err := d.needVirtualMemory(); err != nil {
		return 0, err
	}
	if err := d.checkRoom(bytes); err != nil {
		return 0, err
	}
	page, err := d.get(cuMemCreate, uintptr(bytes), addressOf(&d.pageProp), 0)
	return driver.Page(page.value), err
}

func (d *device) ReleasePage(page driver.Page) error { return d.call(cuMemRelease, uintptr(page)) }

func (d *device) Map(addr, bytes uint64, page driver.Page) error {
	if err := d.needVirtualMemory(); err != nil {
		return err
	}
	d.mappings.mu.Lock()
	defer d.mappings.mu.Unlock()
	if err := d.call(cuMemMap, uintptr(addr), uintptr(bytes), 0, uintptr(page), 0); err != nil {
		return err
	}
	if err := d.letIn(addr, bytes); err != nil {
		return errors.Join(err, d.call(cuMemUnmap, uintptr(addr), uintptr(bytes)))
	}
	d.mappings.bytes[addr] = bytes
	return nil
}

// setAccess takes a part of d.mappings.access, which is on the heap.
func (d *device) setAccess(addr, bytes uint64, access []accessDesc) error {
	return d.call(cuMemSetAccess, uintptr(addr), uintptr(bytes), addressOf(&access[0]), uintptr(len(access)))
}

func (d *device) Unmap(addr, bytes uint64) error {
	d.mappings.mu.Lock()
	defer d.mappings.mu.Unlock()
	err := d.call(cuMemUnmap, uintptr(addr), uintptr(bytes))
	if err == nil {
		delete(d.mappings.bytes, addr)
	}
	return err
}
