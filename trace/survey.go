package trace

import (
	"sync/atomic"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
)

// Layout is where a pool put a trace's blocks and pages. Times are indexes into Trace.Events.
type Layout struct {
	Result
	// Addresses has one for each of Trace.Blocks, and 0 for an empty block.
	Addresses []uint64
	Reserved  Series
	// PageBytes divides the address and the size of every mapping.
	PageBytes int
	// Mappings are in the order in which they were made.
	Mappings []Mapping
}

// Mapping is a page's stay at one address, from the event From until just before the event To.
// It ends when the page is mapped elsewhere, although the pool unmaps the old address later.
type Mapping struct {
	Address, Bytes uint64
	From, To       int
}

// Survey replays a trace with no limit, and notes where everything went. It needs no GPU, and no
// memory for the blocks. The function progress is as in [Options].
func Survey(t *Trace, progress func(events int)) (*Layout, error) {
	s := &surveyor{
		layout: Layout{Addresses: make([]uint64, len(t.Blocks))},
		events: len(t.Events), byAddress: map[uint64]int{}, byPage: map[driver.Page]int{},
	}
	device := newPaper()
	device.surveyor = s
	result, err := device.replay(0, t, Options{Progress: progress, played: func(i int, ptr core.Ptr) {
		if event := t.Events[i]; event.Op == Alloc {
			s.layout.Addresses[event.Block] = uint64(ptr)
		}
		s.now.Store(int64(i + 1))
	}})
	if err != nil {
		return nil, err
	}
	s.layout.Result, s.layout.PageBytes = result, int(device.Info().Granularity)
	return &s.layout, nil
}

// surveyor hears of a paper device's changes, under that device's lock. A nil one ignores them.
type surveyor struct {
	layout Layout
	events int
	now    atomic.Int64 // the event being played
	// The latest mappings, as indexes into layout.Mappings.
	byAddress map[uint64]int
	byPage    map[driver.Page]int
}

// playing is false while the replay cleans up.
func (s *surveyor) playing() bool { return s != nil && int(s.now.Load()) < s.events }

func (s *surveyor) reserved(bytes uint64) {
	if s.playing() {
		s.layout.Reserved = append(s.layout.Reserved, Step{Event: int(s.now.Load()), Bytes: int(bytes)})
	}
}

func (s *surveyor) mapped(addr, bytes uint64, page driver.Page) {
	if !s.playing() {
		return
	}
	if old, moved := s.byPage[page]; moved {
		s.end(old)
	}
	s.byAddress[addr], s.byPage[page] = len(s.layout.Mappings), len(s.layout.Mappings)
	s.layout.Mappings = append(s.layout.Mappings, Mapping{Address: addr, Bytes: bytes, From: int(s.now.Load()), To: s.events})
}

func (s *surveyor) unmapped(addr uint64) {
	if s.playing() {
		s.end(s.byAddress[addr])
	}
}

func (s *surveyor) end(mapping int) {
	m := &s.layout.Mappings[mapping]
	m.To = min(m.To, int(s.now.Load()))
}
