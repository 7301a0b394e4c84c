package addrmap

import "math/bits"

const minSlots = 8

// Table is a Map for callers that have a lock of their own. The zero Table is empty.
type Table[V any] struct {
	slots []slot[V] // open addressing, at most half full
	used  int
	shift int
}

type slot[V any] struct {
	addr  uint64
	value V
}

// Put adds an address that is not in the table.
func (t *Table[V]) Put(addr uint64, value V) {
	if t.used++; 2*t.used > len(t.slots) {
		t.resize(max(2*len(t.slots), minSlots))
	}
	t.slots[t.find(addr)] = slot[V]{addr, value}
}

// Get returns an address's value, or nil. It is good until the table changes.
func (t *Table[V]) Get(addr uint64) *V {
	if i, ok := t.index(addr); ok {
		return &t.slots[i].value
	}
	return nil
}

// Remove takes out an address that is in the table.
func (t *Table[V]) Remove(addr uint64) { t.remove(t.find(addr)) }

// Each calls visit on every value.
func (t *Table[V]) Each(visit func(V)) {
	for _, slot := range t.slots {
		if slot.addr != 0 {
			visit(slot.value)
		}
	}
}

func (t *Table[V]) index(addr uint64) (int, bool) {
	if t.used == 0 {
		return 0, false
	}
	i := t.find(addr)
	return i, t.slots[i].addr != 0
}

func hash(addr uint64) uint64 {
	const golden = 0x9e3779b97f4a7c15
	return (addr >> 8) * golden
}

func (t *Table[V]) home(addr uint64) int { return int(hash(addr) >> t.shift) }

// find returns the address's slot, or the empty one where it belongs.
func (t *Table[V]) find(addr uint64) int {
	i := t.home(addr)
	for t.slots[i].addr != addr && t.slots[i].addr != 0 {
		i = (i + 1) & (len(t.slots) - 1)
	}
	return i
}

func (t *Table[V]) remove(gap int) {
	mask := len(t.slots) - 1
	for i := (gap + 1) & mask; t.slots[i].addr != 0; i = (i + 1) & mask {
		if (i-t.home(t.slots[i].addr))&mask >= (i-gap)&mask {
			t.slots[gap], gap = t.slots[i], i
		}
	}
	t.slots[gap] = slot[V]{}
	const shrinkAbove = 1024 // smaller tables stay, so that churn does not resize them
	if t.used--; len(t.slots) > shrinkAbove && 16*t.used < len(t.slots) {
		t.resize(len(t.slots) / 2)
	}
}

func (t *Table[V]) resize(slots int) {
	old := t.slots
	t.slots, t.shift = make([]slot[V], slots), 64-bits.TrailingZeros(uint(slots))
	for _, entry := range old {
		if entry.addr != 0 {
			t.slots[t.find(entry.addr)] = entry
		}
	}
}
