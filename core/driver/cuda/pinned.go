package cuda

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/gpupool/gpupool/core/driver"
)

const (
	pinnedAlign = 4 << 10
	// CUDA packs allocations below this size side by side. Larger ones begin on a page.
	pinnedPackedBelow = 2 << 20
)

// pinned lists the pinned allocations of all devices.
var pinned pinnedRanges

type pinnedRanges struct {
	mu     sync.RWMutex
	sorted []pinnedRange
}

// pinnedRange is the aligned part, from start to end, of the allocation at base.
type pinnedRange struct{ base, start, end uint64 }

func (d *device) AllocPinned(bytes uint64) (uint64, error) {
	padded := bytes
	if bytes < pinnedPackedBelow {
		padded += pinnedAlign
	}
	if padded>>62 != 0 {
		return 0, driver.ErrOutOfMemory
	}
	base, err := d.get(cuMemHostAlloc, uintptr(padded), hostAllocPortable|hostAllocMapped)
	if err != nil {
		return 0, err
	}
	start := (base.value + pinnedAlign - 1) &^ (pinnedAlign - 1)
	pinned.add(pinnedRange{base.value, start, start + bytes})
	return start, nil
}

func (d *device) FreePinned(addr uint64) error {
	// Once it is freed, the address may at once be allocated and listed again.
	r, ok := pinned.remove(addr)
	if !ok {
		return fmt.Errorf("there is no pinned allocation at %#x", addr)
	}
	err := d.call(cuMemFreeHost, uintptr(r.base))
	if err != nil {
		pinned.add(r)
	}
	return err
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

func (p *pinnedRanges) holds(addr uint64) bool {
	p.mu.RLock()
	defer p.mu.RUnlock()
	i, ok := p.search(addr)
	return ok || i > 0 && addr < p.sorted[i-1].end
}
