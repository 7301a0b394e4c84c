// Package sim is the driver for tests: a machine that runs queued work in any order that CUDA
// allows, chosen by a seed, and reports every call that CUDA would punish.
//
// It has no goroutines. Work advances inside calls to the machine, so a host function runs on the
// goroutine of some caller and must not block. Use Device.Stall to hold a stream back, and
// Machine.Drain to let everything finish.
//
// Order is checked when work is queued, not when it runs, so a race is found whether or not the
// schedule lets it do harm. Two accesses to the same physical bytes are ordered if waits connect
// them, or if the host knew that the first had finished before it queued the second. The host
// learns that from Passed, from synchronizing, and from a host function having run.
package sim

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"

	"github.com/gpupool/gpupool/core/driver"
)

// Config describes a machine. Zero means the default.
type Config struct {
	Seed uint64
	// Lazy makes work advance only when the host polls or waits for it. Otherwise the seed decides
	// how closely the devices follow the host.
	Lazy bool
	// IdlePolls is how often an event is polled before that makes any work advance. With Lazy, it
	// keeps fences pending for as long as a busy device would.
	IdlePolls     int
	Devices       int    // 2
	Granularity   uint64 // 64 KiB; a power of two
	CapacityBytes uint64 // 256 MiB on each device
	PinnedBytes   uint64 // 256 MiB in all

	// NoVirtualMemory leaves the devices with whole allocations only.
	NoVirtualMemory bool
	// NoContextEvents takes RecordContext away, as drivers before CUDA 12.5 do.
	NoContextEvents bool
	// UnreportedBytes is how much less than the truth FreeBytes says, down to zero.
	UnreportedBytes uint64
	// AddressBytes bounds all reservations together, as ulimit -v does, and ReservationBytes each
	// one, as WSL2 does. Beyond them Reserve fails with driver.ErrOutOfMemory. Zero is no bound.
	AddressBytes, ReservationBytes uint64
}

// Machine is a host with its devices. It is safe for concurrent use, and deterministic for one caller.
type Machine struct {
	config Config

	mu sync.Mutex
	scheduler
	injector
	addressSpace
	handles
	primaries  []*context
	live       Resources
	violations []*Violation
	call       string // the call in progress, for reports
}

// Resources counts what was made through driver.Device and is still there. Once everything is
// closed it should be zero.
type Resources struct {
	Devices, Streams, Events                          int
	Reservations, Pages, Mappings, Wholes, Pinned     int
	ReservedBytes, PageBytes, WholeBytes, PinnedBytes uint64
}

// New returns an idle machine.
func New(config Config) *Machine {
	config.Devices = cmp.Or(config.Devices, 2)
	config.Granularity = cmp.Or(config.Granularity, 64<<10)
	config.CapacityBytes = cmp.Or(config.CapacityBytes, 256<<20)
	config.PinnedBytes = cmp.Or(config.PinnedBytes, 256<<20)
	config.AddressBytes = cmp.Or(config.AddressBytes, lastAddress)
	config.ReservationBytes = cmp.Or(config.ReservationBytes, lastAddress)
	m := &Machine{config: config}
	m.changed.L = &m.mu
	m.random = rand.New(rand.NewPCG(config.Seed, 0))
	if !config.Lazy {
		m.eagerness = eagernesses[m.random.IntN(len(eagernesses))]
	}
	m.calls = map[string]int{}
	m.pages = map[driver.Page]*storage{}
	m.usedBytes = make([]uint64, config.Devices)
	m.streams = map[driver.Stream]*stream{}
	m.events = map[driver.Event]*event{}
	for ordinal := range config.Devices {
		m.primaries = append(m.primaries, m.newContext(ordinal))
	}
	return m
}

// Open returns a device in its primary context.
func (m *Machine) Open(ordinal int) (*Device, error) {
	return m.open(ordinal, func() *context { return m.primaries[ordinal] })
}

// OpenInNewContext returns a device in a context of its own.
func (m *Machine) OpenInNewContext(ordinal int) (*Device, error) {
	return m.open(ordinal, func() *context { return m.newContext(ordinal) })
}

func (m *Machine) open(ordinal int, context func() *context) (*Device, error) {
	if ordinal < 0 || ordinal >= m.config.Devices {
		return nil, fmt.Errorf("there is no simulated device %d: the machine has %d", ordinal, m.config.Devices)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.live.Devices++
	return &Device{m: m, context: context()}, nil
}

// Live returns what has not been destroyed.
func (m *Machine) Live() Resources {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.live
}

// Close returns the memory that is left to the system. The machine must not be used afterwards.
func (m *Machine) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	var err error
	for _, r := range m.regions {
		err = errors.Join(err, r.storage.free())
	}
	for _, page := range m.pages {
		err = errors.Join(err, page.free())
	}
	m.regions, m.pages = nil, nil
	return err
}
