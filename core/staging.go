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
	minStagingLimit     = 64 << 10
	minChunk, maxChunk  = 64 << 10, 4 << 20
)

// A chunk is pinned memory that is filled from the front. It is open while a transaction or a
// transfer has it, parked on its stream between those, and spent once it waits for its fences.
type chunk struct {
	host heap.Block
	// twin is device memory of the same size, from the first copying transaction on.
	twin       heap.Block
	size, used uint64
	// opened is where the present transaction began, and flushed how far it has copied.
	opened, flushed uint64
	after           fence.Set
}

// staging keeps the pinned memory in chunks under its limit.
type staging struct {
	pool  *pool
	limit uint64
	// lent and returned count the chunks that transfers took, which come back unasked.
	lent, returned atomic.Uint64

	mu      sync.Mutex
	bytes   uint64 // in all chunks
	sweepAt uint64 // the bytes at which to look for idle streams' chunks
	spent   []*chunk
	spare   []*chunk // records with no memory
}

func (s *staging) init(p *pool, limit int) {
	s.pool, s.limit = p, ranges.AlignDown(uint64(cmp.Or(limit, defaultStagingLimit)), ranges.Unit)
}

// largestChunk leaves room under the limit for a few.
func (s *staging) largestChunk() uint64 {
	return ranges.AlignDown(min(s.limit/4, maxChunk), ranges.Unit)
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
func (s *staging) open(l *lane, bytes, outgrown uint64, lend bool) (*chunk, error) {
	if lend {
		s.lent.Add(1)
	}
	size := uint64(minChunk) // a stream that needs more has a larger chunk parked
	if c := l.parked.Swap(nil); c != nil {
		if c.after.Passed() {
			c.used = 0
		}
		if c.used = ranges.AlignUp(c.used, ranges.Unit); c.used+bytes <= c.size {
			c.flushed = c.used
			return c, nil
		}
		size = max(size, c.size)
		s.retire(c)
	}
	if lend {
		s.returned.Add(1)
	}
	if need := outgrown + bytes; need > size && bytes <= maxChunk {
		size = min(uint64(1)<<bits.Len64(need-1), maxChunk)
	}
	return s.acquire(l, max(bytes, min(size, s.largestChunk())), lend)
}

// acquire returns a new chunk. At the limit it waits for the spent ones.
func (s *staging) acquire(l *lane, size uint64, lend bool) (*chunk, error) {
	size = ranges.AlignUp(size, ranges.Unit)
	if size > s.limit {
		return nil, fail(ErrOutOfMemory, "%s is more than the staging limit, %s", sized(size), sized(s.limit))
	}
	s.sweep()
	c := s.admit(size, lend)
	for backoff := (fence.Backoff{}); c == nil; time.Sleep(backoff.Next()) {
		returned := s.returned.Load()
		s.evictAll()
		waiting, err := s.waitable()
		if err != nil {
			return nil, classify(err)
		}
		if c = s.admit(size, lend); c == nil && !waiting && s.lent.Load() == returned {
			return nil, fail(ErrOutOfMemory, "open transactions leave no room for %s under the staging limit, %s",
				sized(size), sized(s.limit))
		}
	}
	var err error
	if c.host, err = l.allocPinned(size); err != nil {
		s.giveBack(c, lend)
		return nil, err
	}
	return c, nil
}

// admit counts a new chunk against the limit, or returns nil.
func (s *staging) admit(size uint64, lend bool) *chunk {
	s.reclaim()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.bytes+size > s.limit {
		return nil
	}
	if s.bytes += size; lend {
		s.lent.Add(1)
	}
	if last := len(s.spare) - 1; last >= 0 {
		c := s.spare[last]
		s.spare, c.size = s.spare[:last], size
		return c
	}
	return &chunk{size: size}
}

// park leaves a chunk on its lane for the next user, if it is of the size that the lane needs.
func (s *staging) park(l *lane, c *chunk, lent bool) {
	if c.size <= maxChunk {
		c = l.parked.Swap(c)
	}
	s.giveBack(c, lent)
}

// giveBack retires a chunk, if there is one, and ends a loan.
func (s *staging) giveBack(c *chunk, lent bool) {
	if c != nil {
		s.retire(c)
	}
	if lent {
		s.returned.Add(1)
	}
}

func (s *staging) retire(c *chunk) {
	s.pool.heap.Free(c.twin, c.after)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.spent = append(s.spent, c)
}

// reclaim gives the pinned heap the spent chunks whose fences have passed.
func (s *staging) reclaim() {
	s.mu.Lock()
	defer s.mu.Unlock()
	round := fence.NewRound()
	s.spent = slices.DeleteFunc(s.spent, func(c *chunk) bool {
		if !round.AllPassed(c.after) {
			return false
		}
		s.pool.pinned.Free(c.host, nil)
		s.bytes -= c.size
		s.sweepAt = min(s.sweepAt, 2*s.bytes+maxChunk/4)
		*c = chunk{after: c.after.Emptied()}
		s.spare = append(s.spare, c)
		return true
	})
}

// pending is what the spent chunks wait for, except those that a graph holds.
func (s *staging) pending() (all fence.Set) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.spent {
		if !c.after.Captured() {
			all = all.Union(c.after)
		}
	}
	return all
}

// waitable reports whether time alone will free a spent chunk.
func (s *staging) waitable() (waiting bool, _ error) {
	for _, f := range s.pending() {
		_, err := f.Poll()
		if err != nil && !errors.Is(err, driver.ErrCapturing) {
			return false, err
		}
		waiting = waiting || err == nil
	}
	return waiting, nil
}

// sweep takes the parked chunks of all streams each time that staging has doubled. Busy streams
// soon have theirs again, and idle ones do not.
func (s *staging) sweep() {
	s.mu.Lock()
	due := s.bytes > s.sweepAt
	if due {
		s.sweepAt = 2 * s.bytes
	}
	s.mu.Unlock()
	if due {
		s.evictAll()
	}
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

func (s *staging) evict(l *lane) { s.giveBack(l.parked.Swap(nil), false) }

func (s *staging) evictAll() {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	for _, l := range s.pool.lanes.All() {
		s.evict(l)
	}
}
