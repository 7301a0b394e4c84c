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
	d.mappings.whole = map[uint64]uint64{}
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
	if len(m.whole) > 0 && peer.context != d.context {
		opened.apart.Store(true)
	}
	if !d.info.VirtualMemory || slices.Contains(m.access, peer.readWrite()) {
		return nil
	}
	reaches, err := d.getInt(cuDeviceCanAccessPeer, uintptr(peer.handle), uintptr(d.handle))
	if err != nil || reaches == 0 || !peer.canCreatePages {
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

// copyApart makes a copy if d is kept out of either end, where a plain copy of mapped memory fails.
// It reports whether that was so.
func (d *device) copyApart(dst, src, bytes uint64, s driver.Stream) (bool, error) {
	to, reachesDst := d.ownerOf(dst)
	from, reachesSrc := d.ownerOf(src)
	switch {
	case reachesDst && reachesSrc:
		return false, nil
	case pinned.holds(src):
		return true, d.relayCopy(to, dst, src, bytes, s)
	case pinned.holds(dst):
		return true, d.relayCopy(from, dst, src, bytes, s)
	}
	return true, d.call(cuMemcpyPeerAsync, uintptr(dst), to.context, uintptr(src), from.context, uintptr(bytes), uintptr(s))
}

// relayCopy has another device make a copy in the order of one of d's streams.
func (d *device) relayCopy(other *device, dst, src, bytes uint64, s driver.Stream) error {
	relay, err := other.CreateStream()
	if err != nil {
		return err
	}
	if err = d.passOn(s, other, relay); err == nil {
		err = other.Copy(dst, src, bytes, relay)
	}
	if err == nil && other.passOn(relay, d, s) != nil {
		err = other.SynchronizeStream(relay) // nothing else would keep the copy in order
	}
	return errors.Join(err, other.DestroyStream(relay))
}

// passOn makes a stream of another device wait for one of d's.
func (d *device) passOn(s driver.Stream, other *device, waiter driver.Stream) error {
	e, err := d.CreateEvent()
	if err != nil {
		return err
	}
	if err = d.Record(e, s); err == nil {
		err = other.Wait(waiter, e)
	}
	return errors.Join(err, d.DestroyEvent(e))
}

// ownerOf takes an address that no open device has reserved or allocated to be d's.
func (d *device) ownerOf(addr uint64) (_ *device, reaches bool) {
	opened.mu.Lock()
	defer opened.mu.Unlock()
	for _, owner := range opened.devices {
		if holds, admits := owner.find(addr, d); holds {
			return owner, admits
		}
	}
	return d, true
}

func (d *device) find(addr uint64, visitor *device) (holds, admits bool) {
	m := &d.mappings
	m.mu.Lock()
	defer m.mu.Unlock()
	for base, bytes := range m.reserved {
		if addr-base < bytes {
			return true, slices.Contains(m.access, visitor.readWrite())
		}
	}
	for base, bytes := range m.whole {
		if addr-base < bytes {
			return true, visitor.context == d.context
		}
	}
	return false, false
}
