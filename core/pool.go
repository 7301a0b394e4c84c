package core

import (
	"cmp"
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/addrmap"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/gate"
	"github.com/gpupool/gpupool/core/internal/gauge"
	"github.com/gpupool/gpupool/core/internal/handle"
	"github.com/gpupool/gpupool/core/internal/heap"
	"github.com/gpupool/gpupool/core/internal/ranges"
	"github.com/gpupool/gpupool/core/internal/record"
	"github.com/gpupool/gpupool/core/internal/roster"
)

// Pool is the memory of one device in one context, with its streams. Any thread may use it.
type Pool Handle

var pools = newDirectory[Pool, pool](poolKind)

type pool struct {
	handle    Pool
	device    driver.Device
	info      driver.Info
	timelines *fence.Registry
	// streamless serves the calls that name no stream.
	streamless *lane
	likelyUser atomic.Pointer[lane] // of the next buffer that has no stream (unnamed.go)

	heap, pinned *heap.Heap
	group        *heap.Group // of the device memory
	pinnedCache  *heap.Cache
	pinnedLimit  int // as the user gave it
	staging      staging
	gates        [MemoryPinned + 1]gate.Gate // that every request passes

	limit  atomic.Int64 // as the user gave it
	shared atomic.Bool  // it is a default pool
	closed atomic.Bool
	// users counts lanes. Whatever touches the device holds a lane, so at zero the pool can go.
	users atomic.Int64

	blocks           addrmap.Map[rawBlock]
	live, pinnedLive gauge.Gauge
	holdingShares    [handle.Shards]gauge.Share
	pinnedShare      gauge.Share

	frameworks  frameworkList
	graphsEnded atomic.Uint64
	recording   atomic.Pointer[record.Writer]

	modules sync.Map // the set of *module that are loaded

	mu         sync.Mutex
	lanes      roster.Set[*lane]
	byKey      map[laneKey]*lane // the latest lane under each
	transfer   *lane             // for downloads; made on first use
	handlers   []*subscription
	peakCached int
	numbered   uint64 // lanes so far
	waits      waitTally
	untallied  roster.Queue[lane] // those that have counted waits since
}

// enter holds the pool for one call. The caller leaves the lane.
func (p Pool) enter() (*lane, error) {
	drainDiscards()
	state, err := pools.get(p)
	if err != nil {
		return nil, err
	}
	state.settleFrameworks()
	return state.enter()
}

func (p *pool) enter() (*lane, error) {
	if err := p.device.Fault(); err != nil {
		return nil, classify(err)
	}
	if !p.streamless.hold() {
		return nil, pools.refuse(p.handle)
	}
	return p.streamless, nil
}

// enterOn is enter for a call that names one of the pool's streams, or optionally none.
func (p Pool) enterOn(s Stream) (*lane, error) {
	if s == 0 {
		return p.enter()
	}
	l, err := s.enter()
	if err == nil && l.pool.handle == p {
		return l, nil
	}
	if err == nil {
		l.leave()
		err = fail(ErrInvalidArgument, "the stream belongs to another pool: wrap its handle in this one")
	}
	_, poolErr := pools.get(p)
	return nil, cmp.Or(poolErr, err)
}

// enterStream is enterOn where the stream is required.
func (p Pool) enterStream(s Stream) (*lane, error) {
	if s == 0 {
		return nil, streams.refuse(s)
	}
	return p.enterOn(s)
}

// Info describes the pool's device and settings.
func (p Pool) Info() (DeviceInfo, error) {
	l, err := p.enter()
	if err != nil {
		return DeviceInfo{}, err
	}
	defer l.leave()
	info, err := describeDevice(l.pool.device)
	info.Limit, info.PinnedLimit = l.pool.leastLimit(), l.pool.pinnedLimit
	return info, err
}

// leastLimit is the one that the pool obeys, or zero.
func (p *pool) leastLimit() int { return int(leastLimit(p.limit.Load(), p.frameworksLimit())) }

func describeDevice(device driver.Device) (DeviceInfo, error) {
	info := device.Info()
	free, err := device.FreeBytes()
	if err != nil {
		return DeviceInfo{}, classify(err)
	}
	return DeviceInfo{
		Device: deviceName(info), Driver: info.Driver, Name: info.Name, Ordinal: info.Ordinal,
		TotalBytes: int(info.TotalBytes), FreeBytes: int(free), PageBytes: int(info.Granularity),
		VirtualMemory: info.VirtualMemory,
	}, nil
}

// SetLimit changes the most device memory that the pool may hold; zero means no limit. If the
// pool holds more, it trims, and fails if that is not enough.
//
//gpupool:blocking
func (p Pool) SetLimit(bytes int) error {
	l, err := p.enter()
	if err != nil {
		return err
	}
	defer l.leave()
	limit, err := checkLimit(bytes, l.pool.info)
	if err != nil {
		return err
	}
	if !l.pool.heap.SetLimit(limit) {
		if err := l.pool.trim(); err != nil {
			return err
		}
		if !l.pool.heap.SetLimit(limit) {
			return fail(ErrOutOfMemory, "cannot lower the limit to %s: %s", sized(limit), l.pool.describeUse(MemoryDevice))
		}
	}
	if was := l.pool.limit.Swap(int64(bytes)); bytes != 0 && (was == 0 || int64(bytes) < was) {
		_ = l.pool.heap.ReleaseAtOnce() // idle pages that are too large for the new limit; Trim reports a failure
	}
	return nil
}

// Trim waits for the work on freed memory, then gives the driver all memory that is not in use.
//
//gpupool:blocking
func (p Pool) Trim() error {
	l, err := p.enter()
	if err != nil {
		return err
	}
	defer l.leave()
	return l.pool.trim()
}

func (p *pool) trim() error {
	p.stats() // for the peaks of what is about to go
	p.unparkAll()
	p.staging.evictAll()
	var waitErr error
	for range 2 { // what leaves limbo may join a cached range whose own fence is still pending
		p.heap.Gather(ranges.MaxSize)
		waitErr = cmp.Or(waitErr, waitOutsideCaptures(p.heap.Pending().Union(p.pinned.Pending())))
	}
	return classify(cmp.Or(p.heap.Trim(), p.pinned.Trim(), p.unloadIdleModules(), waitErr))
}

// Check reports a broken invariant. Nothing else may be using the pool. It is for tests.
//
//gpupool:go-only
func (p Pool) Check() error {
	state, err := pools.get(p)
	if err != nil {
		return err
	}
	if err := cmp.Or(state.heap.Check(), state.pinned.Check()); err != nil {
		return fail(ErrInternal, "%v", err)
	}
	live, _ := state.live.Read()
	if reserved := state.heap.Reserved(); uint64(live) > reserved {
		return fail(ErrInternal, "%d bytes are live and only %d reserved", live, reserved)
	}
	return nil
}
