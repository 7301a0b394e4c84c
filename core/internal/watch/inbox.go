package watch

import (
	"sync"
	"sync/atomic"
)

// An Inbox holds the addresses that finalizers have left for one handle. C leaves them in a tray of
// the table, with no call into Go, which would cost as much as the rest of a free. Go puts the
// others in a list. Neither waits for whoever takes them out.
type Inbox struct {
	tray    *tray
	spilled atomic.Bool

	mu   sync.Mutex
	list []uint64
}

// tray is struct tray of capi/watch.h.
type tray struct {
	owner atomic.Uint64 // the handle, while it is open
	addrs [7]atomic.Uint64
}

// traysUsed counts up, since C may still be writing to the tray of a handle that has ended.
var traysUsed atomic.Int64

// Init returns the slot that the handle must carry for C to find the tray, or none.
func (in *Inbox) Init() Slot {
	slot := traysUsed.Add(1)
	if slot >= int64(len(table.trays)) {
		in.tray = new(tray)
		return 0
	}
	in.tray = &table.trays[slot]
	return Slot(slot)
}

// SetOwner lets C use the tray for that handle, or with zero, for none.
func (in *Inbox) SetOwner(handle uint64) { in.tray.owner.Store(handle) }

// Put leaves an address other than zero.
func (in *Inbox) Put(addr uint64) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.list = append(in.list, addr)
	in.spilled.Store(true)
}

// Take returns one of the addresses, or zero if there is none. One caller at a time may take.
func (in *Inbox) Take() uint64 {
	for i := range in.tray.addrs {
		if place := &in.tray.addrs[i]; place.Load() != 0 {
			return place.Swap(0)
		}
	}
	if !in.spilled.Load() {
		return 0
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	last := len(in.list) - 1
	addr := in.list[last]
	if in.list = in.list[:last]; last == 0 {
		in.spilled.Store(false)
	}
	return addr
}
