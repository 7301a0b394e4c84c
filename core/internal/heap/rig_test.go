package heap

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// A rig is a heap on a paper device, with a plain list of what is live.
type rig struct {
	*require.Assertions
	setting
	device *paperDevice
	lines  *fence.Registry
	heap   *Heap
	group  *Group
	caches map[int]*Cache

	live        map[Block]uint64
	bytes, peak uint64 // of live
}

type setting struct {
	capacity, limit uint64 // 140 GiB, and none
	lag             int
	whole           bool
	framework       bool // frees wait for all work in the context
}

func newRig(t *testing.T, s setting) *rig {
	d := newPaperDevice(cmp.Or(s.capacity, 140*gib))
	d.lag = s.lag
	r := &rig{Assertions: require.New(t), setting: s, device: d, lines: fence.NewRegistry(d), caches: map[int]*Cache{}, live: map[Block]uint64{}}
	if s.whole {
		r.heap = NewWhole(d.regions(), cmp.Or(s.limit, NoLimit))
	} else {
		r.heap = NewPaged(d, d.Info(), cmp.Or(s.limit, NoLimit))
	}
	r.group = r.heap.NewGroup(NoLimit)
	t.Cleanup(func() {
		r.check()
		r.NoError(r.heap.Close())
		r.Zero(d.used, "memory is left after Close")
		r.Zero(d.addresses, "addresses are left after Close")
	})
	return r
}

func (r *rig) cache(stream int) *Cache {
	if r.caches[stream] == nil {
		line := r.lines.Context()
		if !r.framework {
			line = r.lines.New(driver.Stream(10 + stream))
			line.SetLasting()
		}
		r.caches[stream] = r.group.NewCache(line, ForTinyBlocks)
	}
	return r.caches[stream]
}

// finishWork gathers all that is free, and lets the streams catch up with it.
func (r *rig) finishWork(size uint64) {
	lag := r.device.lag
	r.device.lag = 0
	r.heap.Gather(size)
	r.True(fence.NewRound().AllPassed(r.heap.Pending()))
	r.device.lag = lag
}

// try allocates as a pool would, waiting and trimming if it must.
func (r *rig) try(size uint64, stream int) (Block, error) {
	r.device.now++
	size = ranges.AlignUp(size, ranges.Unit)
	c := r.cache(stream)
	b, err := c.Alloc(size, ranges.Unit)
	if errors.Is(err, ErrFull) {
		r.finishWork(size)
		b, err = c.Alloc(size, ranges.Unit)
	}
	if errors.Is(err, ErrFull) {
		r.NoError(r.heap.Release())
		b, err = c.Alloc(size, ranges.Unit)
	}
	if err != nil {
		return b, err
	}
	r.live[b], r.bytes = size, r.bytes+size
	r.peak = max(r.peak, r.bytes)
	return b, nil
}

func (r *rig) alloc(size uint64, stream int) Block {
	b, err := r.try(size, stream)
	if err != nil {
		r.NoError(err, "asking for %d MiB with %d live and %d reserved", size/mib, r.bytes/mib, r.device.used/mib)
	}
	return b
}

func (r *rig) free(blocks ...Block) {
	for _, b := range blocks {
		if size, ok := r.live[b]; ok {
			r.device.now++
			r.bytes -= size
			delete(r.live, b)
			r.heap.FreeOnItsStream(b, b.Line().Next().Seq)
		}
	}
}

func (r *rig) trim() {
	r.finishWork(ranges.MaxSize)
	r.NoError(r.heap.Trim())
}

// underLive is the size of the physical pages that live blocks lie on. It checks that no two blocks share a
// byte, at one address or through two.
func (r *rig) underLive() (bytes uint64) {
	starts := map[*paperFrame]uint64{}
	var end uint64
	for _, b := range slices.SortedFunc(maps.Keys(r.live), func(a, b Block) int { return cmp.Compare(a.Addr(), b.Addr()) }) {
		demand(b.Addr() >= end, "the block at %#x overlaps the one below", b.Addr())
		end = b.Addr() + r.live[b]
		for at := ranges.AlignDown(b.Addr(), granule); at < end; at += granule {
			m, mapped := r.device.mappings[at]
			demand(mapped, "the block at %#x has no page at %#x", b.Addr(), at)
			if start, seen := starts[m.frame]; seen {
				demand(start == m.start, "the block at %#x shares its page with a block at another address", b.Addr())
			} else {
				starts[m.frame], bytes = m.start, bytes+m.frame.bytes
			}
		}
	}
	return bytes
}

func (r *rig) check() {
	r.NoError(r.heap.Check())
	r.Equal(r.device.used, r.heap.Reserved())
	r.LessOrEqual(r.underLive(), r.device.used)
}

func (r *rig) peakReserved() uint64 { return r.heap.Usage().PeakReserved }
