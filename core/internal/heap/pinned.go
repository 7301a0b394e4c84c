package heap

import (
	"cmp"
	"errors"
	"sync"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// A new region is a share of what is pinned already, since pinning costs a millisecond or more.
const minRegion, maxRegion, regionShare, regionStep = 1 << 20, 32 << 20, 2, 64 << 10

// Pinned is the page-locked host memory of one pool. The host can touch a block as soon as it has
// it, so only clean memory is handed out.
type Pinned struct {
	memory driver.Memory
	limbo  limbo

	// growing keeps threads that run short together from each pinning a region.
	growing sync.Mutex

	mu          sync.Mutex
	space       ranges.Space
	free        ranges.Bins
	regions     map[uint64]struct{} // by address
	bytes, peak uint64
}

// NewPinned returns a pinned heap that holds nothing.
func NewPinned(memory driver.Memory) *Pinned {
	return &Pinned{memory: memory, regions: map[uint64]struct{}{}}
}

// Alloc is as Cache.Alloc, aligned to ranges.Unit.
func (p *Pinned) Alloc(size uint64) (Block, error) {
	r := p.reuse(size)
	if r == nil && p.releaseLimbo() {
		r = p.reuse(size)
	}
	if r != nil {
		return Block{span: r}, nil
	}
	return p.grow(size)
}

func (p *Pinned) grow(size uint64) (Block, error) {
	p.growing.Lock()
	defer p.growing.Unlock()
	if r := p.reuse(size); r != nil {
		return Block{span: r}, nil
	}
	held, _ := p.Usage()
	region := ranges.AlignUp(max(size, min(max(held/regionShare, minRegion), maxRegion)), regionStep)
	addr, err := p.memory.AllocPinned(region)
	if errors.Is(err, driver.ErrOutOfMemory) && region > size {
		region = size
		addr, err = p.memory.AllocPinned(region)
	}
	if errors.Is(err, driver.ErrOutOfMemory) {
		err = ErrFull
	}
	if err != nil {
		return Block{}, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.admit(addr, region)
	r := p.space.Carve(p.space.Free(&p.free, p.space.Add(addr, region)), addr, size)
	return Block{span: r}, nil
}

func (p *Pinned) admit(addr, size uint64) {
	p.regions[addr] = struct{}{}
	p.bytes += size
	p.peak = max(p.peak, p.bytes)
}

func (p *Pinned) reuse(size uint64) *ranges.Range {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.space.Alloc(&p.free, size, ranges.Unit)
}

// Free takes back a block, for reuse after the given fences. It calls no driver.
func (p *Pinned) Free(b Block, after fence.Set) {
	if b.span == nil {
		return
	}
	if after.Passed() {
		p.freeNow(b)
	} else {
		p.limbo.add(b, fence.Fence{}, after)
	}
}

// Shrink cuts a block down to size. The rest is reused after the given fences.
func (p *Pinned) Shrink(b Block, size uint64, after fence.Set) {
	p.mu.Lock()
	rest := p.space.Split(b.span, size)
	p.mu.Unlock()
	p.Free(Block{span: rest}, after)
}

func (p *Pinned) freeNow(b Block) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.space.Free(&p.free, b.span)
}

func (p *Pinned) releaseLimbo() bool {
	return p.limbo.release(fence.NewRound(), func(b Block, _ uint64) { p.freeNow(b) })
}

// Pending is as Heap.Pending.
func (p *Pinned) Pending() fence.Set { return p.limbo.fences(false) }

// PendingBytes calls no driver.
func (p *Pinned) PendingBytes() uint64 { return p.limbo.pendingBytes(nil) }

// Lent is as Heap.Lent.
func (p *Pinned) Lent() uint64 {
	returned := p.limbo.totalBytes()
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.bytes - p.free.Bytes() - returned
}

// Held is as Heap.Held.
func (p *Pinned) Held() fence.Set { return p.limbo.fences(true) }

// Usage returns the bytes pinned, and their peak.
func (p *Pinned) Usage() (bytes, peak uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.bytes, p.peak
}

// ResetPeak lowers the peak to what is pinned now.
func (p *Pinned) ResetPeak() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.peak = p.bytes
}

// Trim gives the driver every region that is clean. The driver may wait for running kernels.
func (p *Pinned) Trim() (first error) {
	p.releaseLimbo()
	var idle []*ranges.Range
	p.mu.Lock()
	for r := range p.free.All() {
		if r.Whole() {
			r.Take()
			delete(p.regions, r.Offset) // now, since the driver may hand the address out again
			p.bytes -= r.Size
			idle = append(idle, r)
		}
	}
	p.mu.Unlock()
	for _, r := range idle {
		if err := p.memory.FreePinned(r.Offset); err != nil {
			first = cmp.Or(first, err)
			p.mu.Lock()
			p.admit(r.Offset, r.Size)
			p.space.Free(&p.free, r)
			p.mu.Unlock()
		}
	}
	return first
}

// Close gives back all that it can, and may be called again after an error. The caller has waited
// for all work on the memory, and nothing else uses the heap.
func (p *Pinned) Close() (first error) {
	for addr := range p.regions {
		err := p.memory.FreePinned(addr)
		if first = cmp.Or(first, err); err == nil {
			delete(p.regions, addr)
		}
	}
	return first
}

// Check reports a broken invariant. Nothing else may be using the heap.
func (p *Pinned) Check() error { return p.free.Check() }
