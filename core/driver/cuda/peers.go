package cuda

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/driver"
)

// opened lists the devices that are open in this process. Only they are let into each other's
// memory: a process that uses one GPU of eight should neither touch nor pay for the other seven.
var opened struct {
	// apart says that some device has been kept out of another's memory.
	apart atomic.Bool

	mu      sync.Mutex
	devices []*device
}

func (d *device) joinPeers() error {
	d.mappings.bytes, d.mappings.reserved = map[uint64]uint64{}, map[uint64]uint64{}
	d.mappings.access = []accessDesc{d.readWrite()}

	opened.mu.Lock()
	defer opened.mu.Unlock()
	for _, peer := range opened.devices {
		if err := cmp.Or(d.admit(peer), peer.admit(d)); err != nil {
			return err
		}
	}
	opened.devices = append(opened.devices, d)
	return nil
}

func (d *device) leavePeers() {
	opened.mu.Lock()
	defer opened.mu.Unlock()
	opened.devices = slices.DeleteFunc(opened.devices, func(other *device) bool { return other == d })
}

func (d *device) readWrite() accessDesc {
	return accessDesc{location: d.location(), flags: accessReadWrite}
}

// admit opens the present and future mappings of d to a peer, if the hardware connects the two.
func (d *device) admit(peer *device) error {
	m := &d.mappings
	m.mu.Lock()
	defer m.mu.Unlock()
	if slices.Contains(m.access, peer.readWrite()) {
		return nil
	}
	reaches, err := d.getInt(cuDeviceCanAccessPeer, uintptr(peer.handle), uintptr(d.handle))
	if err != nil || reaches == 0 {
		opened.apart.Store(true)
		return err
	}
	last := len(m.access)
	m.access = append(m.access, peer.readWrite())
	for addr, bytes := range m.bytes {
		if err := d.setAccess(addr, bytes, m.access[last:]); err != nil {
			d.keepOut(last)
			break
		}
	}
	return nil
}

// letIn opens a new mapping to d and its peers. A device can have only so many peers, which it may
// tell only now. The caller has the lock of the mappings.
func (d *device) letIn(addr, bytes uint64) error {
	m := &d.mappings
	err := d.setAccess(addr, bytes, m.access)
	if err == nil || len(m.access) == 1 {
		return err
	}
	for i := 0; i < len(m.access); {
		switch err := d.setAccess(addr, bytes, m.access[i:i+1]); {
		case err == nil:
			i++
		case i == 0 || errors.Is(err, driver.ErrOutOfMemory):
			return err
		default:
			d.keepOut(i)
		}
	}
	return nil
}

// keepOut gives up on the peer at an index of d.mappings.access. Copies still reach it.
func (d *device) keepOut(index int) {
	d.mappings.access = slices.Delete(d.mappings.access, index, index+1)
	opened.apart.Store(true)
}

// peerCopyContexts returns the contexts of a copy's two ends, and whether d is kept out of either.
// Only a peer copy works on mapped memory then.
func (d *device) peerCopyContexts(dst, src uint64) (to, from uintptr, needed bool) {
	if !opened.apart.Load() || pinned.holds(dst) || pinned.holds(src) {
		return 0, 0, false
	}
	to, reachesDst := d.contextOf(dst)
	from, reachesSrc := d.contextOf(src)
	return to, from, !reachesDst || !reachesSrc
}

// contextOf takes an address that no open device has reserved to be d's.
func (d *device) contextOf(addr uint64) (context uintptr, reaches bool) {
	opened.mu.Lock()
	defer opened.mu.Unlock()
	for _, owner := range opened.devices {
		if holds, admits := owner.mappings.find(addr, d.readWrite()); holds {
			return owner.context, admits
		}
	}
	return d.context, true
}

func (m *mappings) find(addr uint64, visitor accessDesc) (holds, admits bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for base, bytes := range m.reserved {
		if addr-base < bytes {
			return true, slices.Contains(m.access, visitor)
		}
	}
	return false, false
}
