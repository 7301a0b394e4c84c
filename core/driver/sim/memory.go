package sim

import (
	"cmp"
	"fmt"
	"slices"
	"unsafe"

	"github.com/gpupool/gpupool/core/driver"
)

// Device addresses are made up, and lie below those that the system gives to pinned memory.
const firstAddress, lastAddress = 1 << 40, 1 << 46

var errNoVirtualMemory = fmt.Errorf("the simulated device has no virtual memory management: %w", driver.ErrUnsupported)

type addressSpace struct {
	reservations []span    // sorted; a whole allocation has one too
	regions      []*region // sorted
	pages        map[driver.Page]*storage
	usedBytes    []uint64 // by ordinal
}

// span is a range of addresses.
type span struct{ addr, bytes uint64 }

func (s span) end() uint64 { return s.addr + s.bytes }

func (s span) contains(other span) bool {
	return s.addr <= other.addr && other.addr <= s.end() && other.bytes <= s.end()-other.addr
}

func (s span) overlaps(other span) bool { return s.addr < other.end() && other.addr < s.end() }

func (s span) String() string { return fmt.Sprintf("%d bytes at %#x", s.bytes, s.addr) }

// region is a mapping of a page, or a whole or pinned allocation.
type region struct {
	span
	storage *storage
	// uses holds each stream's last access through these addresses.
	uses []Position
}

// search returns the index of the first region that ends after addr.
func (a *addressSpace) search(addr uint64) int {
	i, _ := slices.BinarySearchFunc(a.regions, addr, func(r *region, addr uint64) int {
		return cmp.Compare(r.end()-1, addr)
	})
	return i
}

func (a *addressSpace) occupied(s span) bool {
	i := a.search(s.addr)
	return i < len(a.regions) && a.regions[i].overlaps(s)
}

func (a *addressSpace) addRegion(addr uint64, st *storage) {
	a.regions = slices.Insert(a.regions, a.search(addr), &region{span: span{addr, st.bytes}, storage: st})
}

// removeRegion removes the region that begins at addr, and returns its storage, if that matches.
func (m *Machine) removeRegion(addr uint64, matches func(*storage) bool) (*storage, error) {
	i := m.search(addr)
	if i == len(m.regions) || m.regions[i].addr != addr || !matches(m.regions[i].storage) {
		return nil, m.report(BadArgument, "no such memory begins at %#x", addr)
	}
	r := m.regions[i]
	if use := slices.IndexFunc(r.uses, func(p Position) bool { return !p.known() }); use >= 0 {
		m.note(InUse, "%v, which %v uses", r.span, r.uses[use])
	}
	m.regions = slices.Delete(m.regions, i, i+1)
	return r.storage, nil
}

// checkGranules begins every call that needs virtual memory.
func (m *Machine) checkGranules(s span) error {
	if m.config.NoVirtualMemory {
		return errNoVirtualMemory
	}
	if s.bytes == 0 || (s.addr|s.bytes)%m.config.Granularity != 0 {
		return m.report(BadArgument, "%v are not whole granules of %d", s, m.config.Granularity)
	}
	return nil
}

// FreeBytes implements driver.Memory.
func (d *Device) FreeBytes() (uint64, error) {
	return get(d.do, "FreeBytes", func() (uint64, error) {
		return d.freeBytes() - min(d.freeBytes(), d.m.config.UnreportedBytes), nil
	})
}

func (d *Device) freeBytes() uint64 {
	return d.m.config.CapacityBytes - d.m.usedBytes[d.context.ordinal]
}

// Reserve implements driver.Memory.
func (d *Device) Reserve(bytes, align uint64) (uint64, error) {
	m := d.m
	return get(d.do, "Reserve", func() (uint64, error) {
		if err := m.checkGranules(span{0, bytes}); err != nil {
			return 0, err
		}
		if align&(align-1) != 0 {
			return 0, m.report(BadArgument, "alignment %d is not a power of two", align)
		}
		if bytes > min(m.config.ReservationBytes, m.config.AddressBytes-m.live.ReservedBytes) {
			return 0, driver.ErrOutOfMemory
		}
		addr, err := m.takeAddresses(bytes, max(align, m.config.Granularity))
		if err == nil {
			m.live.Reservations++
			m.live.ReservedBytes += bytes
		}
		return addr, err
	})
}

// takeAddresses lists the lowest free run among the reservations.
func (a *addressSpace) takeAddresses(bytes, align uint64) (uint64, error) {
	mask := align - 1
	s, i := span{(firstAddress + mask) &^ mask, bytes}, 0
	for ; i < len(a.reservations) && s.end() > a.reservations[i].addr; i++ {
		s.addr = (a.reservations[i].end() + mask) &^ mask
	}
	if !(span{0, lastAddress}).contains(s) {
		return 0, driver.ErrOutOfMemory
	}
	a.reservations = slices.Insert(a.reservations, i, s)
	return s.addr, nil
}

// Unreserve implements driver.Memory.
func (d *Device) Unreserve(addr, bytes uint64) error {
	m, s := d.m, span{addr, bytes}
	return d.do("Unreserve", func() error {
		i := slices.Index(m.reservations, s)
		if i < 0 || m.occupied(s) {
			return m.report(BadArgument, "%v are not an empty reservation", s)
		}
		m.reservations = slices.Delete(m.reservations, i, i+1)
		m.live.Reservations--
		m.live.ReservedBytes -= bytes
		return nil
	})
}

// CreatePage implements driver.Memory.
func (d *Device) CreatePage(bytes uint64) (driver.Page, error) {
	m := d.m
	return get(d.do, "CreatePage", func() (driver.Page, error) {
		if err := m.checkGranules(span{0, bytes}); err != nil {
			return 0, err
		}
		if bytes > d.freeBytes() {
			return 0, driver.ErrOutOfMemory
		}
		page := driver.Page(m.newID())
		m.pages[page] = &storage{bytes: bytes, ordinal: d.context.ordinal, refs: 1}
		m.usedBytes[d.context.ordinal] += bytes
		m.live.Pages++
		m.live.PageBytes += bytes
		return page, nil
	})
}

// ReleasePage implements driver.Memory. The page's memory stays taken while it is mapped.
func (d *Device) ReleasePage(page driver.Page) error {
	m := d.m
	return d.do("ReleasePage", func() error {
		st := m.pages[page]
		if st == nil {
			return m.report(BadHandle, "page %#x", page)
		}
		if i := slices.IndexFunc(st.history, func(a access) bool { return !a.at.known() }); i >= 0 {
			m.note(InUse, "page %#x, which %v uses", page, st.history[i].at)
		}
		delete(m.pages, page)
		m.live.Pages--
		return m.unref(st)
	})
}

func (m *Machine) unref(page *storage) error {
	if page.refs--; page.refs > 0 {
		return nil
	}
	m.usedBytes[page.ordinal] -= page.bytes
	m.live.PageBytes -= page.bytes
	return page.free()
}

// Map implements driver.Memory.
func (d *Device) Map(addr, bytes uint64, page driver.Page) error {
	m, s := d.m, span{addr, bytes}
	return d.do("Map", func() error {
		if err := m.checkGranules(s); err != nil {
			return err
		}
		st := m.pages[page]
		switch {
		case st == nil:
			return m.report(BadHandle, "page %#x", page)
		case st.bytes != bytes:
			return m.report(BadArgument, "page %#x has %d bytes, not %d", page, st.bytes, bytes)
		case !slices.ContainsFunc(m.reservations, func(r span) bool { return r.contains(s) }):
			return m.report(BadArgument, "%v are not reserved", s)
		case m.occupied(s):
			return m.report(BadArgument, "%v are already mapped", s)
		}
		st.refs++
		m.addRegion(addr, st)
		m.live.Mappings++
		return nil
	})
}

// Unmap implements driver.Memory.
func (d *Device) Unmap(addr, bytes uint64) error {
	m := d.m
	return d.do("Unmap", func() error {
		st, err := m.removeRegion(addr, func(st *storage) bool { return !st.pinned && !st.whole && st.bytes == bytes })
		if err != nil {
			return err
		}
		m.live.Mappings--
		return m.unref(st)
	})
}

// AllocWhole implements driver.Memory. Allocations lie side by side, aligned to no more than promised.
func (d *Device) AllocWhole(bytes uint64) (uint64, error) {
	m := d.m
	return get(d.do, "AllocWhole", func() (uint64, error) {
		if bytes == 0 {
			return 0, m.report(BadArgument, "no bytes")
		}
		if bytes > d.freeBytes() {
			return 0, driver.ErrOutOfMemory
		}
		addr, err := m.takeAddresses(bytes, 512)
		if err != nil {
			return 0, err
		}
		m.addRegion(addr, &storage{bytes: bytes, ordinal: d.context.ordinal, whole: true})
		m.usedBytes[d.context.ordinal] += bytes
		m.live.Wholes++
		m.live.WholeBytes += bytes
		return addr, nil
	})
}

// FreeWhole implements driver.Memory. It does not wait, since a caller cannot count on that.
func (d *Device) FreeWhole(addr uint64) error {
	m := d.m
	return d.do("FreeWhole", func() error {
		d.noteFree()
		st, err := m.removeRegion(addr, func(st *storage) bool { return st.whole })
		if err != nil {
			return err
		}
		m.reservations = slices.DeleteFunc(m.reservations, func(s span) bool { return s.addr == addr })
		m.usedBytes[st.ordinal] -= st.bytes
		m.live.Wholes--
		m.live.WholeBytes -= st.bytes
		return st.free()
	})
}

// noteFree counts a call in which CUDA would wait for the context's work.
func (d *Device) noteFree() {
	for s := range d.context.streams {
		if s.finished < s.queued {
			d.m.calls[BusyFree]++
			return
		}
	}
}

// AllocPinned implements driver.Memory.
func (d *Device) AllocPinned(bytes uint64) (uint64, error) {
	m := d.m
	return get(d.do, "AllocPinned", func() (uint64, error) {
		if bytes == 0 {
			return 0, m.report(BadArgument, "no bytes")
		}
		if bytes > m.config.PinnedBytes-m.live.PinnedBytes {
			return 0, driver.ErrOutOfMemory
		}
		st := &storage{bytes: bytes, pinned: true}
		if err := st.allocate(); err != nil {
			return 0, err
		}
		addr := uint64(uintptr(unsafe.Pointer(&st.data[0])))
		m.addRegion(addr, st)
		m.live.Pinned++
		m.live.PinnedBytes += bytes
		return addr, nil
	})
}

// FreePinned implements driver.Memory. It does not wait, since a caller cannot count on that.
func (d *Device) FreePinned(addr uint64) error {
	m := d.m
	return d.do("FreePinned", func() error {
		d.noteFree()
		st, err := m.removeRegion(addr, func(st *storage) bool { return st.pinned })
		if err != nil {
			return err
		}
		m.live.Pinned--
		m.live.PinnedBytes -= st.bytes
		return st.free()
	})
}
