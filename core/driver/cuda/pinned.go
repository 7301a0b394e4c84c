package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
)

const (
	pinnedAlign = 4 << 10
	// CUDA packs allocations below this size side by side. Larger ones begin on a page.
	pinnedPackedBelow = 2 << 20
	// registerFrom is the size from which registering a mapping of our own beats cuMemHostAlloc.
	registerFrom = 4 << 20
)

// pinned lists the pinned allocations of all devices.
var pinned pinnedRanges

type pinnedRanges struct {
	mu     sync.RWMutex
	sorted []pinnedRange
}

// pinnedRange is the aligned part, from start to end, of the allocation at base.
type pinnedRange struct {
	base, start, end uint64
	mapping          []byte // if the memory is ours, and only registered with CUDA
}

// allCanRegister reports whether every device reaches registered memory at the host's address.
func (c *caller) allCanRegister() (bool, error) {
	count, err := c.getInt(cuDeviceGetCount)
	if err != nil {
		return false, err
	}
	for ordinal := range uintptr(count) {
		handle, err := c.getInt(cuDeviceGet, ordinal)
		if err != nil {
			return false, err
		}
		for _, attribute := range []uintptr{attributeHostRegister, attributeSameAddress} {
			if has, err := c.getInt(cuDeviceGetAttribute, attribute, uintptr(handle)); has == 0 || err != nil {
				return false, err
			}
		}
	}
	return true, nil
}

// pinningLarge keeps two large requests from both counting on the same room.
var pinningLarge sync.Mutex

func (d *device) AllocPinned(bytes uint64) (uint64, error) {
	if bytes >= registerFrom {
		pinningLarge.Lock()
		defer pinningLarge.Unlock()
	}
	if err := checkHostRoom(bytes); err != nil {
		return 0, err
	}
	if bytes >= registerFrom && d.canRegister {
		if addr, err := d.register(bytes); err == nil { // a sandbox may refuse what CUDA itself can do
			return addr, nil
		}
	}
	padded := bytes
	if bytes < pinnedPackedBelow {
		padded += pinnedAlign
	}
	base, err := d.get(cuMemHostAlloc, uintptr(padded), hostAllocPortable|hostAllocMapped)
	if err != nil {
		return 0, err
	}
	start := (base.value + pinnedAlign - 1) &^ (pinnedAlign - 1)
	pinned.add(pinnedRange{base: base.value, start: start, end: start + bytes})
	return start, nil
}

func (d *device) register(bytes uint64) (uint64, error) {
	mapping, err := mapShared(bytes)
	if err != nil {
		return 0, err
	}
	addr := uint64(addressOf(&mapping[0]))
	if err := d.call(cuMemHostRegister, uintptr(addr), uintptr(len(mapping)), registerPortable|registerMapped); err != nil {
		return 0, errors.Join(err, unmap(mapping))
	}
	pinned.add(pinnedRange{addr, addr, addr + bytes, mapping})
	return addr, nil
}

func (d *device) FreePinned(addr uint64) error {
	// Once it is freed, the address may at once be allocated and listed again.
	r, ok := pinned.remove(addr)
	if !ok {
		return fmt.Errorf("there is no pinned allocation at %#x", addr)
	}
	free := cuMemFreeHost
	if r.mapping != nil {
		free = cuMemHostUnregister
	}
	if err := d.call(free, uintptr(r.base)); err != nil {
		pinned.add(r)
		return err
	}
	_ = unmap(r.mapping) // an error would tell the caller that the memory is still pinned
	return nil
}

func (p *pinnedRanges) search(addr uint64) (index int, startsThere bool) {
	return slices.BinarySearchFunc(p.sorted, addr, func(r pinnedRange, addr uint64) int {
		return cmp.Compare(r.start, addr)
	})
}

func (p *pinnedRanges) add(r pinnedRange) {
	p.mu.Lock()
	defer p.mu.Unlock()
	i, _ := p.search(r.start)
	p.sorted = slices.Insert(p.sorted, i, r)
}

func (p *pinnedRanges) remove(start uint64) (pinnedRange, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	i, ok := p.search(start)
	if !ok {
		return pinnedRange{}, false
	}
	r := p.sorted[i]
	p.sorted = slices.Delete(p.sorted, i, i+1)
	return r, true
}

// find returns the allocation that has an address.
func (p *pinnedRanges) find(addr uint64) (_ pinnedRange, found bool) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	i, startsThere := p.search(addr)
	if !startsThere {
		i--
	}
	if i < 0 || addr >= p.sorted[i].end {
		return pinnedRange{}, false
	}
	return p.sorted[i], true
}

func (p *pinnedRanges) holds(addr uint64) bool {
	_, found := p.find(addr)
	return found
}
