// Package heap decides where memory comes from, and when it may be reused. A pool has one heap for
// its device, and one for pinned memory.
//
// # Words
//
//   - A segment is a run of addresses. It is reserved when needed, and given back when empty.
//   - A page is physical memory in a segment, of any size. An idle one has no live block on it.
//   - A [Group] is memory with segments of its own.
//   - A class is a span of block sizes. Blocks of different classes keep to different pages (class.go).
//   - A [Cache] is one stream's way into a group. It divides slabs into small blocks under its own lock.
//   - A backing supplies pages: by mapping and moving them (paged.go), or as whole allocations that
//     are each a segment and cannot move (whole.go).
//
// Each free range of a segment is of one of three kinds:
//
//   - unmapped: no page is behind it;
//   - clean: all work on it is known to be over, so any stream may take it;
//   - freed: last used by one stream, which may take it again at once. Its stamp is the fence on that
//     stream after which it is clean.
//
// A framework's stream has a Cache that stamps with the context's timeline. It too may take its freed
// memory again at once, and the memory is clean only after all work in the context.
//
// A block that any stream but its allocator's may still be using waits in limbo, with its own
// fences. Were it joined to its neighbours, a consumer that is always busy would keep renewing
// their stamp, and the producer would never get them back.
//
// # Allocating
//
//  1. A small block comes from a slab, and any other block, or a new slab, from the best fit among
//     the free ranges of its class.
//  2. Failing that, idle pages of other classes are converted where they lie (obtain.go).
//  3. The heap takes back what the caches hoard, and asks the driver which fences have passed.
//  4. The backing supplies pages. The budget says whether they are new ones or idle ones (budget.go).
//  5. If it cannot, the block may lie on any page.
//
// # Locks
//
// In order: tallying, or limbo's; a Cache's; the whole backing's; the Heap's; a timeline's. Two Caches' locks
// are never held together. The Heap's is not held while the driver allocates or frees a region.
package heap

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/pages"
	"github.com/gpupool/gpupool/core/internal/ranges"
	"github.com/gpupool/gpupool/core/internal/roster"
)

// NoLimit is a limit that is never reached.
const NoLimit = math.MaxInt64

var (
	// ErrFull means that the request cannot be met without waiting or making room.
	ErrFull = errors.New("the heap is full")
	// ErrNoAddresses is an ErrFull for which the system has refused addresses.
	ErrNoAddresses = fmt.Errorf("%w: the process has run out of addresses", ErrFull)
)

// A backing supplies a heap's pages. Its callers have the heap's lock, which it may let go of meanwhile.
type backing interface {
	newTable(*pages.Total) *pages.Table
	// grow returns a taken range for a request that no free range fits.
	grow(request, fence.Round) (*ranges.Range, error)
	// release gives the driver the group's clean idle pages.
	release(*Group, fence.Round) error
	// releasesAtOnce reports whether the driver would take pages back with no wait. It takes no lock.
	releasesAtOnce() bool
	// wastes reports whether to grow would be better than to put a block in a free range.
	wastes(request, *ranges.Range) bool
	// mayGrant reports whether the driver might supply so many bytes more.
	mayGrant(bytes uint64) bool
	close(*Group) error
}

// Heap is one kind of memory of one pool.
type Heap struct {
	backing  backing
	granule  uint64 // divides the size of every page
	capacity uint64 // the most that the driver could ever supply
	// largestPage is, for each class, the largest page that its blocks may lie on while there is a choice.
	largestPage [classes]uint64
	// ordinaryPage is the largest that a small block is ever put on by choice.
	ordinaryPage   uint64
	largestMovable uint64 // zero if no page can move
	giantFrom      uint64 // the least size of a block that may use the giant class
	limbo          limbo

	hoarders roster.Queue[Cache] // may have free ranges in their slabs
	unpassed roster.Queue[Cache] // may have ranges whose stamps have not passed
	tallying sync.Mutex          // held by whoever drains unpassed

	mu           sync.Mutex
	limit        uint64
	ceiling      uint64 // a second limit, which the heap may be over already
	held         pages.Total
	space        ranges.Space
	groups       []*Group
	caches       roster.Set[*Cache]
	owners       []*Cache // those that may have freed ranges
	taken        uint64   // by slabs, and by the blocks that lie in none
	budget       budget
	fewAddresses bool   // the system is short of them
	quotas       uint64 // of all open caches
	peakPending  uint64
}

// Capacity is the most that the heap could ever hold under its limit.
func (h *Heap) Capacity() uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return ranges.AlignDown(min(h.limit, h.capacity), h.granule)
}

// Ceiling is the most that the heap may hold now: its Capacity, unless SetCeiling has said less.
func (h *Heap) Ceiling() uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.most()
}

func (h *Heap) most() uint64 {
	return ranges.AlignDown(min(h.limit, max(h.ceiling, h.held.Bytes), h.capacity), h.granule)
}

// SetCeiling keeps the heap from growing past a size. What it holds beyond that stays in use.
func (h *Heap) SetCeiling(bytes uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.ceiling = bytes
}

// SetLimit changes the limit, unless more than that is reserved.
func (h *Heap) SetLimit(limit uint64) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.held.Bytes > limit {
		return false
	}
	h.limit = limit
	return true
}

// Reserved is the physical memory that the heap holds.
func (h *Heap) Reserved() uint64 {
	bytes, _ := h.ReservedAndPeak()
	return bytes
}

// ReservedAndPeak is the part of Usage that takes no call to the driver.
func (h *Heap) ReservedAndPeak() (bytes, peak uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.held.Bytes, h.held.PeakBytes
}

// MayHold reports whether the heap might come to hold so many bytes, once others have given the driver more.
func (h *Heap) MayHold(bytes, more uint64) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return bytes <= h.most() && (bytes <= h.held.Bytes+more || h.backing.mayGrant(bytes-h.held.Bytes-more))
}

func (h *Heap) allCaches() []*Cache {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.caches.All())
}

// Close gives back all that it can, and may be called again after an error. The caller has waited for
// all work on the memory.
func (h *Heap) Close() (first error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, g := range h.groups {
		first = cmp.Or(first, h.backing.close(g))
	}
	return first
}
