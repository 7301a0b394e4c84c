// Package addrmap maps device addresses to values, for many threads at once.
//
// Go's own map leaves tombstones and now and then reallocates to be rid of them, which a steady
// churn of blocks must not do. This one closes the gap on removal.
package addrmap

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

// Each address lies in the group that its owner names, so that threads with different owners share
// no lock, and a steady owner's tables keep their size. A group is several tables, so that growing
// one takes little time.
const groups, shardsPerGroup, minSlots = 64, 16, 8

// Map is keyed by addresses other than zero. The zero Map is empty.
type Map[V any] struct {
	used   atomic.Uint64 // a bit for each group that was ever put to
	_      [56]byte      // fills the cache line
	shards [groups * shardsPerGroup]shard[V]
}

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
func (m *Map[V]) Put(owner, addr uint64, value V) {
	if bit := uint64(1) << (owner % groups); m.used.Load()&bit == 0 {
		m.used.Or(bit)
	}
	s := m.lock(owner, addr)
	if s.used++; 2*s.used > len(s.slots) {
		s.resize(max(2*len(s.slots), minSlots))
	}
	s.slots[s.find(addr)] = slot[V]{addr, value}
	s.mu.Unlock()
}

// Take removes an address and returns its value. It is quickest if it is told the right owner.
func (m *Map[V]) Take(likelyOwner, addr uint64) (value V, ok bool) {
	if s, i := m.search(likelyOwner, addr); s != nil {
		value, ok = s.slots[i].value, true
		s.remove(i)
		s.mu.Unlock()
	}
	return value, ok
}

// Update calls edit on an address's value, under a lock, and reports whether there was one.
func (m *Map[V]) Update(addr uint64, edit func(*V)) bool {
	s, i := m.search(0, addr)
	if s != nil {
		defer s.mu.Unlock()
		edit(&s.slots[i].value)
	}
	return s != nil
}

// search returns the address's shard, locked, and its slot; or nil.
func (m *Map[V]) search(owner, addr uint64) (*shard[V], int) {
	for left := m.used.Load(); left != 0; owner = uint64(bits.TrailingZeros64(left)) {
		s := m.lock(owner, addr)
		if s.used > 0 {
			if i := s.find(addr); s.slots[i].addr != 0 {
				return s, i
			}
		}
		s.mu.Unlock()
		left &^= 1 << (owner % groups)
	}
	return nil, 0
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

func (m *Map[V]) lock(owner, addr uint64) *shard[V] {
	s := &m.shards[owner%groups*shardsPerGroup+hash(addr)>>28%shardsPerGroup] // other bits than home's
	s.mu.Lock()
	return s
}

func hash(addr uint64) uint64 {
	const golden = 0x9e3779b97f4a7c15
	return (addr >> 8) * golden
}

func (s *shard[V]) home(addr uint64) int { return int(hash(addr) >> s.shift) }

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
