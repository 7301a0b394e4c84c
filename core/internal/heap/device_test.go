package heap

import (
	"cmp"
	"fmt"
	"time"

	"github.com/gpupool/gpupool/core/driver"
)

const (
	kib = 1 << 10
	mib = 1 << 20
	gib = 1 << 30

	granule = 2 * mib
)

// A paperDevice is the plain model of a GPU: its memory is only bookkeeping, so it can be of any size, and
// its streams all run a fixed number of ticks behind the host. It panics at a call that CUDA would refuse.
type paperDevice struct {
	driver.Device

	capacity     uint64
	addressLimit uint64 // on all reservations together, if not zero
	unreported   uint64 // by FreeBytes
	descending   bool   // each reservation lies below the last, as on Linux
	now, lag     int

	used, addresses uint64
	calls           int // that create, map, unmap or release
	nextAddr        uint64
	reservations    map[uint64]uint64
	frames          map[driver.Page]*paperFrame
	mappings        map[uint64]paperMapping // by the address of each granule
	events          []int                   // the tick at which each was recorded
}

type paperFrame struct {
	bytes uint64
	refs  int
}

type paperMapping struct {
	frame *paperFrame
	start uint64
}

func newPaperDevice(capacity uint64) *paperDevice {
	return &paperDevice{
		capacity: capacity, nextAddr: 1 << 50, reservations: map[uint64]uint64{},
		frames: map[driver.Page]*paperFrame{}, mappings: map[uint64]paperMapping{},
	}
}

func demand(ok bool, format string, args ...any) {
	if !ok {
		panic(fmt.Sprintf(format, args...))
	}
}

func (d *paperDevice) Info() driver.Info {
	return driver.Info{TotalBytes: d.capacity, Granularity: granule, VirtualMemory: true, ContextEvents: true}
}

func (d *paperDevice) FreeBytes() (uint64, error) {
	free := d.capacity - d.used
	return free - min(free, d.unreported), nil
}

func (d *paperDevice) Reserve(bytes, _ uint64) (uint64, error) {
	demand(bytes > 0 && bytes%granule == 0, "cannot reserve %d bytes", bytes)
	if d.addresses+bytes > cmp.Or(d.addressLimit, 128<<40) {
		return 0, driver.ErrOutOfMemory
	}
	addr := d.nextAddr
	if d.nextAddr += bytes; d.descending {
		addr -= bytes
		d.nextAddr = addr
	}
	d.addresses, d.reservations[addr] = d.addresses+bytes, bytes
	return addr, nil
}

func (d *paperDevice) Unreserve(addr, bytes uint64) error {
	demand(d.reservations[addr] == bytes, "%#x is no reservation", addr)
	for mapped := range d.mappings {
		demand(mapped-addr >= bytes, "%#x is still mapped", mapped)
	}
	delete(d.reservations, addr)
	d.addresses -= bytes
	return nil
}

func (d *paperDevice) CreatePage(bytes uint64) (driver.Page, error) {
	demand(bytes > 0 && bytes%granule == 0, "cannot create %d bytes", bytes)
	if d.calls++; d.used+bytes > d.capacity {
		return 0, driver.ErrOutOfMemory
	}
	d.used += bytes
	d.frames[driver.Page(d.calls)] = &paperFrame{bytes, 1}
	return driver.Page(d.calls), nil
}

func (d *paperDevice) ReleasePage(page driver.Page) error {
	d.unref(d.frames[page])
	delete(d.frames, page)
	return nil
}

func (d *paperDevice) unref(f *paperFrame) {
	if d.calls++; f.refs == 1 {
		d.used -= f.bytes
	}
	f.refs--
}

func (d *paperDevice) Map(addr, bytes uint64, page driver.Page) error {
	f := d.frames[page]
	demand(f.bytes == bytes && addr%granule == 0, "cannot map %d bytes at %#x", bytes, addr)
	reserved := d.reservations[addr] >= bytes
	for base, size := range d.reservations {
		if reserved = reserved || base <= addr && addr+bytes <= base+size; reserved {
			break
		}
	}
	demand(reserved, "%#x+%#x is not in one reservation", addr, bytes)
	for at := addr; at < addr+bytes; at += granule {
		demand(d.mappings[at].frame == nil, "%#x is mapped already", at)
		d.mappings[at] = paperMapping{f, addr}
	}
	f.refs++
	d.calls++
	return nil
}

func (d *paperDevice) Unmap(addr, bytes uint64) error {
	f := d.mappings[addr].frame
	demand(d.mappings[addr].start == addr && f.bytes == bytes, "there is no mapping of %d bytes at %#x", bytes, addr)
	for at := addr; at < addr+bytes; at += granule {
		delete(d.mappings, at)
	}
	d.unref(f)
	return nil
}

// regions are whole allocations of the same memory.
func (d *paperDevice) regions() Regions {
	return Regions{
		Align: 512, Granule: granule, Capacity: d.capacity,
		Idle: func(time.Duration) bool { return d.lag == 0 },
		Alloc: func(bytes uint64) (uint64, error) {
			page, err := d.CreatePage(bytes)
			if err != nil {
				return 0, err
			}
			addr, _ := d.Reserve(bytes, granule)
			return addr, cmp.Or(d.Map(addr, bytes, page), d.ReleasePage(page))
		},
		Free: func(addr uint64) error {
			bytes := d.reservations[addr]
			delete(d.reservations, addr)
			d.addresses -= bytes
			return d.Unmap(addr, bytes)
		},
	}
}

func (d *paperDevice) CreateEvent() (driver.Event, error) {
	d.events = append(d.events, 0)
	return driver.Event(len(d.events)), nil
}

func (d *paperDevice) Record(e driver.Event, _ driver.Stream) error { return d.RecordContext(e) }

func (d *paperDevice) RecordContext(e driver.Event) error {
	d.events[e-1] = d.now
	return nil
}

func (d *paperDevice) Passed(e driver.Event) (bool, error) { return d.events[e-1]+d.lag <= d.now, nil }

func (*paperDevice) Capture(driver.Stream) (uint64, error) { return 0, nil }
