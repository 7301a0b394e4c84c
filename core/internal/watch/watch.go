// Package watch is the memory that Go shares with the C library's entry points. Through it they ask
// the driver about graph captures before they enter Go, and leave frees without entering it (inbox.go).
//
// Every call on a stream whose handle the user has must find out whether it is being captured.
// The driver answers in 20 ns, but to ask it from Go inside a call from C takes ten times that.
// So a stream may have a slot in a table that C reads (capi/watch.h), and its handles carry the
// slot's number. C asks, and if there is no capture it sets the Vouched bit in the handle that it
// passes on. Without that bit, Go asks as usual.
//
// A call that takes the driver's own handle needs no slot, since it vouches that the stream exists.
// C then also asks for the stream's id, and leaves that in the table.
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

// table is struct watch_table of capi/watch.h.
var table struct {
	slots [128]entry
	trays [128]tray
	// ids has what C last found for a handle. Handles share places, but no two streams an id.
	ids               [1 << idBits]atomic.Uint64
	askCapture, askID atomic.Uintptr
}

const idBits = 8

var (
	mu    sync.Mutex
	taken [len(table.slots)]bool

	shared atomic.Bool
)

// Share returns the table, which never moves, and from then on the Vouched bit counts.
func Share() unsafe.Pointer {
	shared.Store(true)
	return unsafe.Pointer(&table)
}

// Strip takes the Vouched bit off a handle, and reports whether it was there.
func Strip[H ~uint64 | ~uintptr](h H) (_ H, vouched bool) {
	if h&Vouched != 0 && shared.Load() {
		return h &^ Vouched, true
	}
	return h, false
}

// Teach gives C the driver's functions with which to ask about the driver's own handles.
func Teach(askCapture, askID uintptr) {
	if askCapture != 0 {
		table.askID.Store(askID)
		table.askCapture.Store(askCapture)
	}
}

// FoundID reports whether C, in vouching for one of the driver's handles, found that id. It may
// say no in error, if another thread has asked since.
func FoundID(handle uintptr, id uint64) bool {
	const golden = 0x9e3779b97f4a7c15
	return table.ids[uint64(handle)*golden>>(64-idBits)].Load() == id
}

// Claim returns a free slot, or none.
func Claim() Slot {
	if !shared.Load() {
		return 0
	}
	mu.Lock()
	defer mu.Unlock()
	for s := 1; s < len(taken); s++ {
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
		table.slots[s].ask.Store(ask)
		table.slots[s].stream.Store(stream)
	}
}

// Stop returns once C will not touch the stream again.
func (s Slot) Stop() {
	table.slots[s].stream.Store(0)
	for table.slots[s].readers.Load() != 0 {
		runtime.Gosched()
	}
}

// Release frees a slot that has been stopped, and that no live handle carries.
func (s Slot) Release() {
	mu.Lock()
	defer mu.Unlock()
	taken[s] = false
}
