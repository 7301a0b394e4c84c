package handle

import "sync"

// Shard keeps threads apart: those that name different ones share no lock. It is below Shards.
type Shard uint8

// Shards is how many there are.
const Shards = 32

// Slots pass between a table and its stocks in batches.
const batchSlots = 16

// A stock is the free slots of one shard: fewer than two batches.
type stock[T any] struct {
	_    [96]byte // keeps it out of its neighbours' cache lines
	mu   sync.Mutex
	free []*Slot[T]
}

// New returns a slot with a fresh handle that is not live yet, or nil if the table is full.
func (t *Table[T]) New(shard Shard) *Slot[T] {
	stock := &t.stocks[shard]
	stock.mu.Lock()
	if len(stock.free) == 0 && !t.restock(stock) {
		stock.mu.Unlock()
		return nil
	}
	last := len(stock.free) - 1
	s := stock.free[last]
	stock.free = stock.free[:last]
	stock.mu.Unlock()
	s.shard = shard
	s.issued.Add(1 << indexBits)
	return s
}

// restock reports whether any slot was to be had.
func (t *Table[T]) restock(stock *stock[T]) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(t.free) < batchSlots && t.slots < 1<<indexBits {
		if t.slots%chunkSlots == 0 {
			t.addChunk()
		}
		s := t.slot(t.slots)
		s.issued.Store(uint64(t.Kind)<<(generationBits+indexBits) | t.slots)
		t.free = append(t.free, s)
		t.slots++
	}
	moveBatch(&stock.free, &t.free)
	return len(stock.free) > 0
}

// Recycle takes back a slot whose handle is not live. One that has run out of generations is
// left out of use, so that no handle is ever issued twice.
func (t *Table[T]) Recycle(s *Slot[T]) {
	if generationOf(s.Handle()) == 1<<generationBits-1 {
		return
	}
	stock := &t.stocks[s.shard]
	stock.mu.Lock()
	if stock.free = append(stock.free, s); len(stock.free) == 2*batchSlots {
		t.mu.Lock()
		moveBatch(&t.free, &stock.free)
		t.mu.Unlock()
	}
	stock.mu.Unlock()
}

func moveBatch[T any](to, from *[]T) {
	kept := max(len(*from)-batchSlots, 0)
	*to, *from = append(*to, (*from)[kept:]...), (*from)[:kept]
}
