package core

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/gate"
	"github.com/gpupool/gpupool/core/internal/heap"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// allocDevice returns device memory that the lane's stream may use at once.
func (l *lane) allocDevice(bytes, align uint64) (heap.Block, error) {
	size := ranges.AlignUp(bytes, ranges.Unit)
	l.pool.gates[MemoryDevice].Pass(nil)
	if b, ok := l.cache.Reuse(size, align); ok {
		return b, nil
	}
	l.pool.settleFrameworks()
	b, err := l.cache.Alloc(size, align)
	if err == nil {
		return b, nil
	}
	return l.climb(request{bytes, size, align, MemoryDevice, l.cache}, err)
}

// allocPinned returns pinned memory that anyone may use at once.
func (l *lane) allocPinned(bytes, align uint64) (heap.Block, error) {
	size, cache := ranges.AlignUp(bytes, ranges.Unit), l.pool.pinnedCache
	l.pool.gates[MemoryPinned].Pass(nil)
	b, err := cache.Alloc(size, align)
	if err == nil {
		return b, nil
	}
	return l.climb(request{bytes, size, align, MemoryPinned, cache}, err)
}

type request struct {
	bytes, size, align uint64
	memory             Memory
	cache              *heap.Cache
}

// A ladder makes room for one request, by ever more costly means.
type ladder struct {
	request
	lane  *lane
	heap  *heap.Heap
	block heap.Block
	err   error // heap.ErrFull until the climb is over

	turn gate.Turn   // if it has shut other threads out
	seen observation // by the last try
	fits bool        // as fitsWith(0) said to the last try
	// waited says that the last round had something to wait for, and captured that a graph capture
	// kept it from waiting for something.
	waited, captured bool
}

// firstPatience bounds how long others wait for a request that turns out to be stuck.
const firstPatience = 10 * time.Millisecond

func (l *lane) climb(r request, err error) (heap.Block, error) {
	c := ladder{request: r, lane: l, heap: r.cache.Heap(), err: err}
	if c.over() {
		return heap.Block{}, classify(err)
	}
	if r.size > c.heap.Capacity() {
		return heap.Block{}, hopeless("%s", c.explain())
	}
	if c.reclaim() || l.pool.unparkAll() && c.reclaim() || c.relieve() {
		return c.block, classify(c.err)
	}
	// A handler may raise a framework's limit, so only now is a request above that known to be hopeless.
	if r.size > c.heap.Ceiling() {
		return heap.Block{}, hopeless("%s", c.explain())
	}
	if collectGarbage() && c.reclaim() {
		return c.block, classify(c.err)
	}
	_ = c.heap.ReleaseAtOnce() // what was gathered for the request, on a device that others need too
	return heap.Block{}, fail(ErrOutOfMemory, "%s", c.explain())
}

// refuseHopeless fails for blocks that could each fit, but never all at once.
func (p *pool) refuseHopeless(sizes []int) error {
	var total uint64
	for _, bytes := range sizes {
		if bytes < 0 || bytes > ranges.MaxSize {
			return nil // its allocation says why
		}
		total = min(total+uint64(bytes), heap.NoLimit)
	}
	if total <= p.heap.Capacity() {
		return nil
	}
	return hopeless("out of memory: asked for %s in %d blocks; %s", sized(total), len(sizes), p.describeUse(MemoryDevice))
}

func (c *ladder) explain() string {
	text := "out of memory"
	if c.memory == MemoryPinned {
		text = "out of pinned memory"
	}
	text += fmt.Sprintf(": asked for %s (%d bytes); %s", sized(c.bytes), c.bytes, c.lane.pool.describeUse(c.memory))
	if errors.Is(c.err, heap.ErrNoAddresses) {
		text += "; the system refuses the process more addresses, so raise its ulimit -v"
	}
	if c.captured {
		text += "; a graph capture keeps the pool from waiting for pending memory, so synchronize the pool's streams, or trim it, before it begins"
	}
	return text
}

func (c *ladder) over() bool { return !errors.Is(c.err, heap.ErrFull) }

// try takes back what is idle anywhere, allocates, and reports whether the climb is over.
func (c *ladder) try() bool {
	p := c.lane.pool
	p.gates[c.memory].Pass(c.turn)
	drainDiscards()
	p.settleFrameworks()
	p.staging.evictAll()
	c.seen = c.observe()
	if fault := p.device.Fault(); fault != nil {
		c.err = fault
	} else if c.fits = c.fitsWith(0); c.fits {
		c.heap.Gather(c.size)
		c.block, c.err = c.cache.Alloc(c.size, c.align)
	}
	return c.over()
}

// fitsWith reports whether the request might fit if the pool held only live memory, on a device that has so
// many more bytes free.
func (c *ladder) fitsWith(more uint64) bool { return c.heap.MayHold(c.liveBytes()+c.size, more) }

func (c *ladder) liveBytes() uint64 {
	gauge := &c.lane.pool.live
	if c.memory == MemoryPinned {
		gauge = &c.lane.pool.pinnedLive
	}
	live, _ := gauge.Read()
	return uint64(live)
}

// reclaim gets all that time alone can bring, from this pool and from those that are closing.
func (c *ladder) reclaim() bool {
	for {
		drainDiscards()
		leaving := c.lane.pool.departingBytes()
		if c.reclaimOwn() {
			return true
		}
		if leaving == 0 || c.memory == MemoryPinned || !c.fitsWith(leaving) {
			return false
		}
		for backoff := (fence.Backoff{}); c.lane.pool.departingBytes() == leaving && !c.changed(); {
			time.Sleep(backoff.Next())
		}
	}
}

// reclaimOwn takes idle memory, then what other streams have freed, then waits for pending frees.
//
// Other threads may take what it waited for. So after one round it shuts them out, for twice as
// long each time that they get in, and gives up only once a round had the pool to itself.
func (c *ladder) reclaimOwn() bool {
	if c.round() {
		return true
	}
	door := &c.lane.pool.gates[c.memory]
	defer func() { door.Open(c.turn) }()
	for patience := firstPatience; c.fits; {
		if !door.Holds(c.turn) {
			c.turn, patience = door.Shut(patience), 2*patience
		}
		if c.round() {
			return true
		}
		if !c.waited && door.Holds(c.turn) {
			break
		}
	}
	return false
}

// round tries what is idle and then the frees that are pending now, and reports whether the climb
// is over.
func (c *ladder) round() bool {
	if over := c.try(); over || !c.fits {
		return over
	}
	for range c.heap.Pending() {
		if c.cache.Adopt() && c.try() {
			return true
		}
	}
	if c.await(c.heap.Pending()) || c.try() {
		return true
	}
	if !c.fits {
		return false
	}
	_ = c.heap.Release() // idle pages, regions or segments of the wrong size may be all that stands in the way
	return c.try()
}

// await tries again whenever anything changes, so that a stream that is stuck does not keep the
// request from memory that others free.
func (c *ladder) await(pending fence.Set) bool {
	c.waited, c.captured = false, false
	var unpollable fence.Set
	// A capture may keep a fence from being recorded. An earlier one of its timeline may free enough.
	for _, f := range pending {
		if earlier := f.Line.LastRecorded(); !earlier.Passed() && earlier.Seq < f.Seq {
			pending = append(pending, earlier)
		}
	}
	for backoff := (fence.Backoff{}); len(pending) > 0; time.Sleep(backoff.Next()) {
		var failed error
		fence.NewRound().AllPassed(c.heap.Pending()) // those freed since the round began too
		pending = slices.DeleteFunc(pending, func(f fence.Fence) bool {
			passed, err := f.Poll()
			switch {
			case errors.Is(err, driver.ErrCapturing):
				c.captured = true
			case errors.Is(err, fence.ErrOnlyWait):
				unpollable = unpollable.With(f)
			case err != nil:
				failed = err
			default:
				c.waited = true
			}
			return passed || err != nil
		})
		if c.changed() && c.try() {
			return true
		}
		if failed != nil {
			c.err = failed
			return true
		}
	}
	return c.sleepOn(unpollable)
}

// sleepOn waits for the fences that an old driver can pass only by a wait for the whole context, and reports
// whether that failed.
func (c *ladder) sleepOn(unpollable fence.Set) bool {
	switch err := unpollable.Wait(); {
	case errors.Is(err, driver.ErrCapturing):
		c.captured = true
	case err != nil:
		c.err = err
	case len(unpollable) > 0:
		c.waited = true
	}
	return c.over()
}

// An observation changes whenever memory is allocated or freed, or stops being pending.
type observation struct {
	// A block stops being live before its heap has it back, and a try may come between the two.
	live          uint64
	progress      heap.Progress
	deviceFree    uint64
	pendingFences int
}

// changed reports whether another try could end differently.
func (c *ladder) changed() bool {
	drainDiscards()
	c.lane.pool.settleFrameworks()
	return c.observe() != c.seen
}

func (c *ladder) observe() observation {
	free, _ := c.lane.pool.device.FreeBytes()
	return observation{c.liveBytes(), c.heap.Progress(), free, len(c.heap.Pending())}
}
