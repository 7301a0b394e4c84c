// Package watch lets the C library ask the driver about graph captures before it enters Go.
//
// Every call on a stream whose handle the user has must find out whether it is being captured.
// The driver answers in 20 ns, but to ask it from Go inside a call from C takes ten times that.
// So a stream may have a slot in a table that C reads (capi/watch.h), and its handles carry the
// slot's number. C asks, and if there is no capture it sets the Vouched bit in the handle that it
// passes on. Without that bit, Go asks as usual.
package watch

import (
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"
)

// Vouched is the top bit of a handle. The slot's number is in the seven below it.
const Vouched = 1 << 63

// Slot is an index into the table. Zero is none, and all its methods do nothing.
type Slot uint8

// entry is struct watch of capi/watch.h.
type entry struct {
	stream  atomic.Uintptr // zero while it must not be asked about
	ask     atomic.Uintptr // the driver's function
	readers atomic.Int64
	_       [40]byte // fills the cache line
}

var (
	table [128]entry
	mu    sync.Mutex
	taken [len(table)]bool

	shared atomic.Bool
)

// Share returns the table, which never moves, and from then on the Vouched bit counts.
func Share() unsafe.Pointer {
	shared.Store(true)
	return unsafe.Pointer(&table)
}

// Strip takes the Vouched bit off a handle, and reports whether it was there.
func Strip[H ~uint64](h H) (_ H, vouched bool) {
	if h&Vouched != 0 && shared.Load() {
		return h &^ Vouched, true
	}
	return h, false
}

// Claim returns a free slot, or none.
func Claim() Slot {
	if !shared.Load() {
		return 0
	}
	mu.Lock()
	defer mu.Unlock()
	for s := 1; s < len(table); s++ {
		if !taken[s] {
			taken[s] = true
			return Slot(s)
		}
	}
	return 0
}

// Start lets C call ask about the stream at any time.
func (s Slot) Start(ask, stream uintptr) {
	if s != 0 && ask != 0 {
		table[s].ask.Store(ask)
		table[s].stream.Store(stream)
	}
}

// Stop returns once C will not touch the stream again.
func (s Slot) Stop() {
	table[s].stream.Store(0)
	for table[s].readers.Load() != 0 {
		runtime.Gosched()
	}
}

// Release frees a slot that has been stopped, and that no live handle carries.
func (s Slot) Release() {
	mu.Lock()
	defer mu.Unlock()
	taken[s] = false
}
