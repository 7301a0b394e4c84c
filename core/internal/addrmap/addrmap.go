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
const groups, shardsPerGroup = 64, 16

// Map is keyed by addresses other than zero. The zero Map is empty.
type Map[V any] struct {
	used   atomic.Uint64 // a bit for each group that was ever put to
	_      [56]byte      // fills the cache line
	shards [groups * shardsPerGroup]shard[V]
}

type shard[V any] struct {
	mu sync.Mutex
	Table[V]
	_ [16]byte // fills the cache line
}

// Put adds an address that is not in the map.
func (m *Map[V]) Put(owner, addr uint64, value V) {
	if bit := uint64(1) << (owner % groups); m.used.Load()&bit == 0 {
		m.used.Or(bit)
	}
	s := m.lock(owner, addr)
	s.Put(addr, value)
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
		if i, ok := s.index(addr); ok {
			return s, i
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
		s.Each(visit)
		s.mu.Unlock()
	}
}

func (m *Map[V]) lock(owner, addr uint64) *shard[V] {
	s := &m.shards[owner%groups*shardsPerGroup+hash(addr)>>28%shardsPerGroup] // other bits than home's
	s.mu.Lock()
	return s
}
