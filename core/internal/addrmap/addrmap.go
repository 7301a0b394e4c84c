// Package addrmap maps device addresses to values, for many threads at once.
//
// Go's own map leaves tombstones and now and then reallocates to be rid of them, which a steady
// churn of blocks must not do. This one closes the gap on removal.
package addrmap

import (
	"math/bits"
	"sync"
)

const (
	shards = 2048
	// shardShift keeps a stream's slabs in few shards, so that threads seldom share a lock.
	shardShift = 22
	minSlots   = 8
)

// Map is keyed by addresses other than zero. The zero Map is empty.
type Map[V any] struct{ shards [shards]shard[V] }

type shard[V any] struct {
	mu    sync.Mutex
	slots []slot[V] // open addressing, at most half full
	used  int
	shift int
	_     [16]byte // fills the cache line
}

type slot[V any] struct {
	addr  uint64
	value V
}

// Put adds an address that is not in the map.
func (m *Map[V]) Put(addr uint64, value V) {
	s := m.lock(addr)
	if s.used++; 2*s.used > len(s.slots) {
		s.resize(max(2*len(s.slots), minSlots))
	}
	s.slots[s.find(addr)] = slot[V]{addr, value}
	s.mu.Unlock()
}

// Take removes an address and returns its value.
func (m *Map[V]) Take(addr uint64) (value V, ok bool) {
	s := m.lock(addr)
	if s.used > 0 {
		if i := s.find(addr); s.slots[i].addr != 0 {
			value, ok = s.slots[i].value, true
			s.remove(i)
		}
	}
	s.mu.Unlock()
	return value, ok
}

// Update calls edit on an address's value, under a lock, and reports whether there was one.
func (m *Map[V]) Update(addr uint64, edit func(*V)) bool {
	s := m.lock(addr)
	defer s.mu.Unlock()
	if s.used == 0 {
		return false
	}
	found := &s.slots[s.find(addr)]
	if found.addr != 0 {
		edit(&found.value)
	}
	return found.addr != 0
}

// Each calls visit on every value, under a lock.
func (m *Map[V]) Each(visit func(V)) {
	for i := range m.shards {
		s := &m.shards[i]
		s.mu.Lock()
		for _, slot := range s.slots {
			if slot.addr != 0 {
				visit(slot.value)
			}
		}
		s.mu.Unlock()
	}
}

func (m *Map[V]) lock(addr uint64) *shard[V] {
	s := &m.shards[addr>>shardShift%shards]
	s.mu.Lock()
	return s
}

func (s *shard[V]) home(addr uint64) int {
	const golden = 0x9e3779b97f4a7c15
	return int((addr >> 8) * golden >> s.shift)
}

// find returns the address's slot, or the empty one where it belongs.
func (s *shard[V]) find(addr uint64) int {
	i := s.home(addr)
	for s.slots[i].addr != addr && s.slots[i].addr != 0 {
		i = (i + 1) & (len(s.slots) - 1)
	}
	return i
}

func (s *shard[V]) remove(gap int) {
	mask := len(s.slots) - 1
	for i := (gap + 1) & mask; s.slots[i].addr != 0; i = (i + 1) & mask {
		if (i-s.home(s.slots[i].addr))&mask >= (i-gap)&mask {
			s.slots[gap], gap = s.slots[i], i
		}
	}
	s.slots[gap] = slot[V]{}
	const shrinkAbove = 1024 // smaller tables stay, so that churn does not resize them
	if s.used--; len(s.slots) > shrinkAbove && 16*s.used < len(s.slots) {
		s.resize(len(s.slots) / 2)
	}
}

func (s *shard[V]) resize(slots int) {
	old := s.slots
	s.slots, s.shift = make([]slot[V], slots), 64-bits.TrailingZeros(uint(slots))
	for _, entry := range old {
		if entry.addr != 0 {
			s.slots[s.find(entry.addr)] = entry
		}
	}
}
