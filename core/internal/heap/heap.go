// Package heap decides where device and pinned memory come from, and when they may be reused.
//
// The device heap is one range of addresses. Each free part of it is of one of three kinds:
//
//   - unmapped: no page is behind it;
//   - clean: mapped, and all work on it is known to be over, so any stream may take it;
//   - freed: mapped, and last used by one stream, which may take it again at once. Its stamp is
//     the fence on that stream after which it is clean.
//
// A framework's stream has a Cache that stamps with the context's timeline. It too may take its freed
// memory again at once, and the memory is clean only after all work in the context.
//
// A block that any stream but its allocator's may still be using waits in limbo, with its own
// fences. Were it joined to its neighbours, a consumer that is always busy would keep renewing
// their stamp, and the producer would never get them back.
//
// Small blocks come from slabs, which each stream's Cache takes from the heap and
// divides under its own lock. Larger ones come from the heap itself. When no mapped range fits,
// the heap maps pages next to what it has (grow.go), moving idle ones before it creates any.
//
// A Cache's lock comes before the Heap's, and that before a timeline's. Two Caches' locks are
// never held together, and no lock is held while the host waits.
package heap

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/pages"
	"github.com/gpupool/gpupool/core/internal/ranges"
	"github.com/gpupool/gpupool/core/internal/roster"
)

// ErrFull means that the request cannot be met without waiting or making room.
var ErrFull = errors.New("the heap is full")

// Block is a piece of memory that is in use. The zero Block is empty. It is two words, so that it
// travels in registers.
type Block struct {
	span  *ranges.Range
	cache *Cache // that allocated it; nil if it is pinned
}

// Addr is where the block begins, or zero if it is empty.
func (b Block) Addr() uint64 {
	if b.span == nil {
		return 0
	}
	return b.span.Offset
}

// Inherited is the last owner's work on the memory. It lies on the allocating stream.
func (b Block) Inherited() fence.Fence {
	if b.cache == nil {
		return fence.Fence{}
	}
	return b.cache.fenceOf(b.span)
}

// Small reports whether the block lies in a slab.
func (b Block) Small() bool { return b.span.Nested }

// Line is the timeline of the stream that allocated the block, or nil.
func (b Block) Line() *fence.Timeline { return b.cache.line }

// Heap is the device memory of one pool.
type Heap struct {
	memory       driver.Memory
	totalBytes   uint64
	pageBytes    uint64
	granularity  uint64
	addressBytes uint64
	limbo        limbo

	mu          sync.Mutex
	limit       uint64
	ceiling     uint64 // a second limit, which the heap may be over already
	pages       *pages.Table
	space       ranges.Space
	first       *ranges.Range // the lowest range; nil until the addresses are reserved
	unmapped    ranges.Bins
	clean       ranges.Bins
	owners      []*Cache // those that may have freed ranges
	hoarders    []*Cache // those that may have empty slabs
	caches      roster.Set[*Cache]
	vacated     []vacated
	stubs       []*ranges.Range // what is left of the addresses of each short page
	taken       uint64          // by large blocks and slabs
	peakTaken   uint64
	quotas      uint64 // of all open caches
	peakPending uint64
	pieces      []*ranges.Range // scratch for grow
}

// A vacated address has lost its page to a move, and is unmapped once its fence has passed.
type vacated struct {
	span  *ranges.Range
	fence fence.Fence
}

// PageBytesFor is the step in which a heap grows. The driver charges by the page, nearly whatever
// its size, and each hole between live blocks wastes up to a page or two. Under a small limit the
// waste matters more.
func PageBytesFor(info driver.Info, limit uint64) uint64 {
	const usualPage, pagesPerLimit = 16 << 20, 2048
	pageBytes := max(usualPage, info.Granularity)
	for pageBytes > info.Granularity && pageBytes*pagesPerLimit > limit {
		pageBytes /= 2
	}
	return pageBytes
}

// New returns a heap that holds nothing, and never more than limit.
func New(memory driver.Memory, info driver.Info, limit uint64) *Heap {
	const addressesPerByte = 8
	pageBytes := PageBytesFor(info, limit)
	return &Heap{
		memory:       memory,
		totalBytes:   info.TotalBytes,
		pageBytes:    pageBytes,
		granularity:  info.Granularity,
		addressBytes: ranges.AlignUp(addressesPerByte*info.TotalBytes, pageBytes),
		limit:        limit,
		ceiling:      math.MaxInt64,
		pages:        pages.New(memory, pageBytes),
	}
}

// PageBytes is the step in which the heap grows.
func (h *Heap) PageBytes() uint64 { return h.pageBytes }

// Limit is the most that the heap may hold: its limit in whole pages, or else its ceiling.
func (h *Heap) Limit() uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return min(ranges.AlignDown(h.limit, h.pageBytes), ranges.AlignDown(h.most(), h.granularity))
}

// most is what the heap may hold, without regard to pages.
func (h *Heap) most() uint64 { return min(h.limit, max(h.ceiling, h.pages.Bytes())) }

// SetCeiling keeps the heap from growing past a size. What it holds beyond that stays in use.
func (h *Heap) SetCeiling(bytes uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.ceiling = bytes
}

// Reserved is the physical memory that the heap holds.
func (h *Heap) Reserved() uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.pages.Bytes()
}

// SetLimit changes the limit, unless more than that is reserved.
func (h *Heap) SetLimit(limit uint64) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.pages.Bytes() > limit {
		return false
	}
	h.limit = limit
	return true
}

// Free takes back a block, for reuse after the given fences. It calls no driver.
func (h *Heap) Free(b Block, after fence.Set) {
	if b.span == nil {
		return
	}
	var stamp uint64
	for _, f := range after {
		if f.Passed() {
			continue
		}
		if f.Line != b.cache.line {
			h.FreeAfter(b, 0, after)
			return
		}
		stamp = f.Seq
	}
	h.FreeOnItsStream(b, stamp)
}

// FreeOnItsStream is Free after one fence, with the given number, on the block's own Line.
func (h *Heap) FreeOnItsStream(b Block, stamp uint64) {
	b.cache.taken.Add(-int64(b.span.Size))
	h.freeAt(b, stamp)
}

// FreeAfter is FreeOnItsStream once some other fences have passed.
func (h *Heap) FreeAfter(b Block, stamp uint64, others fence.Set) {
	b.cache.taken.Add(-int64(b.span.Size))
	h.limbo.add(b, fence.Fence{Line: b.cache.line, Seq: stamp}, others)
}

// freeAt takes back a block that only its allocator's stream uses, until stamp.
func (h *Heap) freeAt(b Block, stamp uint64) {
	if b.span.Nested {
		b.cache.freeSmall(b.span, stamp)
		return
	}
	h.mu.Lock()
	h.giveBack(b.span, b.cache, stamp)
	h.mu.Unlock()
}

// Shrink cuts a block down to size. The rest is reused after the given fences.
func (h *Heap) Shrink(b Block, size uint64, after fence.Set) {
	mu, space := &h.mu, &h.space
	if b.span.Nested {
		mu, space = &b.cache.mu, &b.cache.space
	}
	mu.Lock()
	rest := space.Split(b.span, size)
	mu.Unlock()
	h.Free(Block{rest, b.cache}, after)
}

// giveBack frees a taken range that owner's stream uses until stamp.
func (h *Heap) giveBack(r *ranges.Range, owner *Cache, stamp uint64) {
	h.taken -= r.Size
	r.Stamp = stamp
	h.shelve(r, owner)
}

// shelve files a mapped range as owner's, or as clean.
func (h *Heap) shelve(r *ranges.Range, owner *Cache) {
	if owner == nil || owner.fenceOf(r).Passed() || owner.fenceOf(r).Captured() {
		r.Stamp = 0
		h.space.Free(&h.clean, r)
		return
	}
	h.space.Free(&owner.freed, r)
	if !owner.owning {
		owner.owning = true
		h.owners = append(h.owners, owner)
	}
}

// fit takes the mapped range that suits the request best, of those that c may use at once.
func (h *Heap) fit(c *Cache, size, align uint64) *ranges.Range {
	best := c.freed.FindAligned(size, align)
	if clean := h.clean.FindAligned(size, align); clean != nil && (best == nil || clean.Size < best.Size) && !h.sated(c, size) {
		best = clean
	}
	if best == nil {
		return nil
	}
	h.count(c, size)
	return h.space.Carve(best, ranges.AlignUp(best.Offset, align), size)
}

func (h *Heap) allCaches() []*Cache {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.caches.All())
}

// Close gives everything back to the driver. The caller has waited for all work on the memory.
func (h *Heap) Close() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.pages.Close()
}

// Check reports a broken invariant. Nothing else may be using the heap.
func (h *Heap) Check() error {
	errs := []error{h.unmapped.Check(), h.clean.Check()}
	for _, c := range h.allCaches() {
		errs = append(errs, c.free.Check())
	}
	free := h.clean.Bytes()
	for _, c := range h.owners {
		errs = append(errs, c.freed.Check())
		free += c.freed.Bytes()
	}
	if reserved := h.pages.Bytes(); h.taken+free > reserved || reserved > h.limit {
		errs = append(errs, fmt.Errorf("%d bytes are taken and %d free, of %d reserved under a limit of %d",
			h.taken, free, reserved, h.limit))
	}
	for r := h.first; r != nil; r = r.Next() {
		if r.Stamp != 0 && (r.Bins() == &h.unmapped || r.Bins() == &h.clean) {
			errs = append(errs, fmt.Errorf("range %#x+%#x has a stamp and no stream", r.Offset, r.Size))
		}
		// A vacated address still has its old mapping, so only unmapped ranges lack one.
		for _, addr := range []uint64{r.Offset, r.End() - 1} {
			if h.pages.Mapped(ranges.AlignDown(addr, h.pageBytes)) == (r.Bins() == &h.unmapped) {
				errs = append(errs, fmt.Errorf("range %#x+%#x disagrees with the page table", r.Offset, r.Size))
			}
		}
	}
	return errors.Join(errs...)
}
