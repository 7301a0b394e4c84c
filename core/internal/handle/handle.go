// Package handle names objects by 64-bit values that are safe to forge, keep too long or misuse.
//
// From the top, a handle is a bit left to its users, a tag, a kind, a generation and an index.
// The objects live in their table and are reused in place, so a look-up takes no lock and steady
// use allocates nothing. The price is that an object may be ended and reused right after a
// look-up: its users take the object's own lock, then confirm the handle with Slot.Is.
package handle

import (
	"iter"
	"slices"
	"sync"
	"sync/atomic"
)

const (
	indexBits      = 24
	generationBits = 27
	kindBits       = 5
	tagShift       = indexBits + generationBits + kindBits
	chunkSlots     = 256
)

// Kind tells tables apart. It is between 1 and 31.
type Kind uint8

// KindOf is the kind that a handle claims to be.
func KindOf(h uint64) Kind { return Kind(h >> (indexBits + generationBits) & (1<<kindBits - 1)) }

func indexOf(h uint64) uint64      { return h & (1<<indexBits - 1) }
func generationOf(h uint64) uint32 { return uint32(h >> indexBits & (1<<generationBits - 1)) }

// Slot holds one object at a time. Value keeps what its last user left in it.
type Slot[T any] struct {
	live   atomic.Uint64 // the handle, or zero
	issued atomic.Uint64 // the latest handle, live or not
	shard  Shard
	Value  T
}

// Handle is the handle that the slot has, or last had.
func (s *Slot[T]) Handle() uint64 { return s.issued.Load() }

// Tag sets the seven bits that a handle of a Tagged table carries for its users, before Publish.
func (s *Slot[T]) Tag(tag uint8) {
	if h := s.issued.Load(); uint8(h>>tagShift) != tag {
		s.issued.Store(h&(1<<tagShift-1) | uint64(tag)<<tagShift)
	}
}

// Publish makes the handle live, once Value is ready, and returns it.
func (s *Slot[T]) Publish() uint64 {
	h := s.issued.Load()
	s.live.Store(h)
	return h
}

// Is reports whether h is live and names this slot.
func (s *Slot[T]) Is(h uint64) bool { return s.live.Load() == h }

// End makes h stale, and reports whether this call did so. The object stays until Recycle.
func (s *Slot[T]) End(h uint64) bool { return s.live.CompareAndSwap(h, 0) }

// Table holds the objects of one kind.
type Table[T any] struct {
	Kind   Kind
	Tagged bool

	chunks atomic.Pointer[chunkList[T]]
	stocks [Shards]stock[T]

	mu    sync.Mutex // comes after a stock's
	free  []*Slot[T]
	slots uint64
}

// Every look-up reads the chunkList and its array. Smaller than a cache line, either would share one
// with objects that other threads write.
type chunkList[T any] struct {
	all []*[chunkSlots]Slot[T]
	_   [40]byte
}

func (t *Table[T]) addChunk() {
	const pointersPerLine = 8
	all := append(slices.Grow(t.loadChunks(), pointersPerLine), new([chunkSlots]Slot[T]))
	t.chunks.Store(&chunkList[T]{all: all})
}

// Get returns the slot of a live handle, or nil.
func (t *Table[T]) Get(h uint64) *Slot[T] {
	if s := t.slot(indexOf(h)); s != nil && h != 0 && s.Is(h) {
		return s
	}
	return nil
}

// Issued reports whether the table ever gave out h.
func (t *Table[T]) Issued(h uint64) bool {
	s := t.slot(indexOf(h))
	if s == nil || KindOf(h) != t.Kind || generationOf(h) == 0 {
		return false
	}
	tagBits := uint64(0)
	if t.Tagged { // earlier tags are forgotten
		tagBits = 7
	}
	return h == s.Handle() || generationOf(h) < generationOf(s.Handle()) && h>>(tagShift+tagBits) == 0
}

// All yields every slot, whether or not it is in use.
func (t *Table[T]) All() iter.Seq[*Slot[T]] {
	return func(yield func(*Slot[T]) bool) {
		for _, chunk := range t.loadChunks() {
			for i := range chunk {
				if !yield(&chunk[i]) {
					return
				}
			}
		}
	}
}

// Live yields the handles that are live as it reaches them.
func (t *Table[T]) Live() iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		for s := range t.All() {
			if h := s.live.Load(); h != 0 && !yield(h) {
				return
			}
		}
	}
}

func (t *Table[T]) slot(index uint64) *Slot[T] {
	if chunks := t.loadChunks(); index/chunkSlots < uint64(len(chunks)) {
		return &chunks[index/chunkSlots][index%chunkSlots]
	}
	return nil
}

func (t *Table[T]) loadChunks() []*[chunkSlots]Slot[T] {
	if chunks := t.chunks.Load(); chunks != nil {
		return chunks.all
	}
	return nil
}
