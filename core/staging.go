package core

import (
	"cmp"
	"errors"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/heap"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

const (
	defaultStagingLimit = 256 << 20
	minChunk, maxChunk  = 64 << 10, 4 << 20
	// Once chunks take up ampleBytes, a new one is no larger than its first use needs, and only the
	// streams that fill theirs get larger ones.
	ampleBytes = 16 << 20
)

// errStagingFull says that only another stream's work could make room for a transfer's chunk.
var errStagingFull = errors.New("staging is full")

// A chunk is pinned memory that is filled from the front. It is open while a transaction or a
// transfer has it, and parked on its stream between those.
type chunk struct {
	host heap.Block
	// twin is device memory of the same size, from the first copying transaction on.
	twin       heap.Block
	size, used uint64
	// opened is where the present transaction began, and flushed how far it has copied.
	opened, flushed uint64
	after           fence.Set
}

// staging divides a group of the pinned heap into chunks. Its limit is that group's.
type staging struct {
	pool            *pool
	limit           uint64
	largestChunk    uint64 // but for one that a single allocation needs; it leaves room under the limit for a few
	group           *heap.Group
	cache, overflow *heap.Cache
	// lent and returned count the chunks that transfers took, which come back unasked.
	lent, returned atomic.Uint64

	mu      sync.Mutex
	sweepAt uint64   // the bytes in chunks at which to look for idle streams' chunks
	spare   []*chunk // records with no memory
}

func (s *staging) init(p *pool, limit int) {
	s.pool, s.limit = p, ranges.AlignDown(uint64(cmp.Or(limit, defaultStagingLimit)), ranges.Unit)
	s.largestChunk = ranges.AlignDown(min(min(s.limit, p.pinned.Capacity())/4, maxChunk), ranges.Unit)
	s.group = p.pinned.NewGroup(s.limit)
	s.cache, s.overflow = s.group.NewCache(nil, heap.ForNone), s.group.NewOverflow()
}

// hostBytes views pinned memory, which Go's collector knows nothing of.
func hostBytes(addr, bytes uint64) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, addr)), bytes)
}

// take returns the offset of bytes more at a multiple of align, if they fit.
func (c *chunk) take(bytes, align uint64) (offset uint64, ok bool) {
	offset = ranges.AlignUp(c.used, align)
	if ok = offset+bytes <= c.size; ok {
		c.used = offset + bytes
	}
	return offset, ok
}

// open returns a chunk with room for bytes at any alignment: the one parked on the lane, or a new
// one. A transfer lends it. outgrown is how much the caller has staged in other chunks.
func (s *staging) open(l *lane, bytes, outgrown uint64, lend bool) (_ *chunk, err error) {
	if lend {
		s.lent.Add(1)
	}
	size := outgrown + bytes
	c := l.parked.Swap(nil)
	if c != nil {
		if c.after.Passed() {
			c.used = 0
		}
		if c.used = ranges.AlignUp(c.used, ranges.Unit); c.used+bytes <= c.size {
			c.flushed = c.used
			return c, nil
		}
		size = max(size, c.size, min(2*c.size, minChunk))
		s.retire(c)
	}
	if s.sweep() < min(ampleBytes, s.limit/8) {
		size = max(size, minChunk)
	}
	size = ranges.AlignUp(max(bytes, min(uint64(1)<<bits.Len64(size-1), s.largestChunk)), ranges.Unit)

	s.pool.gates[MemoryPinned].Pass(nil)
	var host heap.Block
	if !lend {
		host, err = s.forTransaction(l, size)
	} else if host, err = s.forTransfer(l, size); err != nil {
		s.returned.Add(1)
	}
	if err != nil {
		return nil, err
	}
	return s.newChunk(host, size), nil
}

// forTransfer returns memory for a transfer. At the limit it waits for the chunks of its own stream and no others.
func (s *staging) forTransfer(l *lane, size uint64) (heap.Block, error) {
	b, err := s.cache.Alloc(size, ranges.Unit)
	for backoff := (fence.Backoff{}); errors.Is(err, heap.ErrFull); time.Sleep(backoff.Next()) {
		s.evictAll()
		own := slices.DeleteFunc(s.group.Pending(), func(f fence.Fence) bool { return f.Line != l.line })
		waiting, pollErr := waitable(own)
		if pollErr != nil {
			return b, pollErr
		}
		if b, err = s.cache.Alloc(size, ranges.Unit); errors.Is(err, heap.ErrFull) && !waiting {
			return b, errStagingFull
		}
	}
	return b, err
}

// forTransaction returns memory for a transaction. At the limit it waits for the chunks that are not open.
func (s *staging) forTransaction(l *lane, size uint64) (heap.Block, error) {
	if size > s.limit {
		return heap.Block{}, hopeless("%s is more than the staging limit, %s", sized(size), sized(s.limit))
	}
	b, err := s.cache.Alloc(size, ranges.Unit)
	for backoff := (fence.Backoff{}); errors.Is(err, heap.ErrFull); time.Sleep(backoff.Next()) {
		returned := s.returned.Load()
		s.evictAll()
		waiting, pollErr := waitable(s.group.Pending())
		if pollErr != nil {
			return b, classify(pollErr)
		}
		if b, err = s.cache.Alloc(size, ranges.Unit); !errors.Is(err, heap.ErrFull) || waiting || s.lent.Load() != returned {
			continue
		}
		if s.group.Taken()+size > s.limit {
			return b, fail(ErrOutOfMemory, "open transactions leave no room for %s under the staging limit, %s",
				sized(size), sized(s.limit))
		}
		if b, err = s.overflow.Alloc(size, ranges.Unit); err != nil {
			return l.climb(request{size, size, ranges.Unit, MemoryPinned, s.overflow}, err)
		}
	}
	return b, classify(err)
}

// waitable reports whether time alone will pass one of the fences.
func waitable(pending fence.Set) (waiting bool, _ error) {
	for _, f := range pending {
		_, err := f.Poll()
		if errors.Is(err, fence.ErrOnlyWait) {
			err = f.Wait()
		}
		if err != nil && !errors.Is(err, driver.ErrCapturing) {
			return false, err
		}
		waiting = waiting || err == nil
	}
	return waiting, nil
}

func (s *staging) newChunk(host heap.Block, size uint64) *chunk {
	s.mu.Lock()
	defer s.mu.Unlock()
	last := len(s.spare) - 1
	if last < 0 {
		return &chunk{host: host, size: size}
	}
	c := s.spare[last]
	s.spare, c.host, c.size = s.spare[:last], host, size
	return c
}

// park leaves a chunk on its lane for the next user, if it is of the size that the lane needs.
func (s *staging) park(l *lane, c *chunk, lent bool) {
	if c.size <= maxChunk {
		c = l.parked.Swap(c)
	}
	if s.retire(c); lent {
		s.returned.Add(1)
	}
}

// retire gives the heaps a chunk's memory, for reuse after its fences. c may be nil.
func (s *staging) retire(c *chunk) {
	const maxSpare = 256
	if c == nil {
		return
	}
	s.pool.heap.Free(c.twin, c.after)
	s.pool.pinned.Free(c.host, c.after)
	s.mu.Lock()
	defer s.mu.Unlock()
	if *c = (chunk{after: c.after.Emptied()}); len(s.spare) < maxSpare {
		s.spare = append(s.spare, c)
	}
}

// sweep takes the parked chunks of all streams each time that staging has doubled. Busy streams
// soon have theirs again, and idle ones do not. It returns the size of all chunks.
func (s *staging) sweep() uint64 {
	taken := s.group.Taken()
	s.mu.Lock()
	due := taken > s.sweepAt
	if s.sweepAt = min(s.sweepAt, 2*taken+maxChunk/4); due {
		s.sweepAt = 2 * taken
	}
	s.mu.Unlock()
	if due {
		s.evictAll()
	}
	return taken
}

// parkedBytes is the size of the lane's chunk. Sizes change only under the lock.
func (s *staging) parkedBytes(l *lane) uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := l.parked.Load(); c != nil {
		return c.size
	}
	return 0
}

func (s *staging) evict(l *lane) { s.retire(l.parked.Swap(nil)) }

func (s *staging) evictAll() {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	for _, l := range s.pool.lanes.All() {
		s.evict(l)
	}
}
