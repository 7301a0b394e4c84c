package cuda

import (
	"fmt"
	"slices"
	"sync"
)

// opened lists the devices that are open in this process. Only they are let into each other's
// memory: a process that uses one GPU of eight should neither touch nor pay for the other seven.
var opened struct {
	mu      sync.Mutex
	devices []*device
}

func (d *device) joinPeers() error {
	d.mappings.bytes = map[uint64]uint64{}
	d.mappings.access = []accessDesc{{location: d.location(), flags: accessReadWrite}}

	opened.mu.Lock()
	defer opened.mu.Unlock()
	for _, peer := range opened.devices {
		if err := d.admit(peer); err != nil {
			return err
		}
		if err := peer.admit(d); err != nil {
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

// admit opens the present and future mappings of d to a peer, if the hardware connects the two.
func (d *device) admit(peer *device) error {
	m := &d.mappings
	m.mu.Lock()
	defer m.mu.Unlock()
	entry := accessDesc{location: peer.location(), flags: accessReadWrite}
	if slices.Contains(m.access, entry) {
		return nil
	}
	reaches, err := d.getInt(cuDeviceCanAccessPeer, uintptr(peer.handle), uintptr(d.handle))
	if err != nil || reaches == 0 {
		return err
	}
	known := len(m.access)
	m.access = append(m.access, entry)
	for addr, bytes := range m.bytes {
		if err := d.setAccess(addr, bytes, m.access[known:]); err != nil {
			m.access = m.access[:known]
			return fmt.Errorf("cannot let device %d into the memory of device %d: %w", peer.handle, d.handle, err)
		}
	}
	return nil
}
