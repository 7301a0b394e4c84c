package cuda

import (
	"fmt"
	"slices"
)

func (d *device) AllocWhole(bytes uint64) (uint64, error) {
	if err := d.checkRoom(bytes); err != nil {
		return 0, err
	}
	addr, err := d.get(cuMemAlloc, uintptr(bytes))
	if err != nil {
		return 0, err
	}
	d.listWhole(addr.value, bytes)
	return addr.value, nil
}

// listWhole lets copyApart find the allocation, which belongs to d's context alone.
// cuCtxEnablePeerAccess would open it to others, and all of the host program's memory with it.
func (d *device) listWhole(addr, bytes uint64) {
	opened.mu.Lock()
	defer opened.mu.Unlock()
	if slices.ContainsFunc(opened.devices, func(other *device) bool { return other.context != d.context }) {
		opened.apart.Store(true)
	}
	d.mappings.mu.Lock()
	defer d.mappings.mu.Unlock()
	d.mappings.whole[addr] = bytes
}

func (d *device) FreeWhole(addr uint64) error {
	// Once it is freed, the address may at once be allocated and listed again.
	d.mappings.mu.Lock()
	bytes, ok := d.mappings.whole[addr]
	delete(d.mappings.whole, addr)
	d.mappings.mu.Unlock()
	if !ok {
		return fmt.Errorf("there is no whole allocation at %#x", addr)
	}
	err := d.call(cuMemFree, uintptr(addr))
	if err != nil {
		d.listWhole(addr, bytes)
	}
	return err
}
