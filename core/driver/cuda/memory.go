package cuda

import (
	"errors"
	"sync"

	"github.com/gpupool/gpupool/core/driver"
)

// mappings remembers what is mapped, so that a peer that is opened later can be let in.
type mappings struct {
	mu       sync.Mutex
	bytes    map[uint64]uint64 // by address
	reserved map[uint64]uint64 // likewise
	access   []accessDesc      // this device, then its peers
}

// driverReserve is left to CUDA itself, which takes device memory for streams, modules and graphs.
// With none left cuStreamCreate fails, and under load it has been seen to crash (driver 580).
const driverReserve = 8 << 20

func (d *device) FreeBytes() (uint64, error) {
	s := borrow()
	defer s.release()
	free, total := &s.cells[0], &s.cells[1]
	err := d.call(cuMemGetInfo, free.addr(), total.addr())
	return max(free.value, driverReserve) - driverReserve, err
}

func (d *device) Reserve(bytes, align uint64) (uint64, error) {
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
	free, err := d.FreeBytes()
	if err != nil {
		return 0, err
	}
	if bytes > free {
		return 0, driver.ErrOutOfMemory
	}
	page, err := d.get(cuMemCreate, uintptr(bytes), addressOf(&d.pageProp), 0)
	return driver.Page(page.value), err
}

func (d *device) ReleasePage(page driver.Page) error { return d.call(cuMemRelease, uintptr(page)) }

func (d *device) Map(addr, bytes uint64, page driver.Page) error {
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
