package core

import (
	"errors"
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
	l.pool.gate.Pass(nil)
	if b, ok := l.cache.Reuse(size, align); ok {
		return b, nil
	}
	l.pool.settleFrameworks()
	b, err := l.cache.Alloc(size, align)
	if err == nil {
		return b, nil
	}
	return l.climb(request{bytes: bytes, size: size, align: align}, err)
}

// allocPinned returns pinned memory that anyone may use at once.
func (l *lane) allocPinned(bytes uint64) (heap.Block, error) {
	size := ranges.AlignUp(bytes, ranges.Unit)
	b, err := l.pool.pinned.Alloc(size)
	if err == nil {
		return b, nil
	}
	return l.climb(request{bytes: bytes, size: size, pinned: true}, err)
}

type request struct {
	bytes, size, align uint64
	pinned             bool
}

// A ladder makes room for one request, by ever more costly means.
type ladder struct {
	request
	lane  *lane
	block heap.Block
	err   error // heap.ErrFull until the climb is over

	turn gate.Turn   // if it has shut other threads out
	seen observation // by the last try
	// waited says that the last round had something to wait for, and captured that a graph capture
	// kept it from waiting for something.
	waited, captured bool
}

// firstPatience bounds how long others wait for a request that turns out to be stuck.
const firstPatience = 10 * time.Millisecond

func (l *lane) climb(r request, err error) (heap.Block, error) {
	if errors.Is(err, heap.ErrFull) && !r.pinned && r.size > min(l.pool.heap.Limit(), l.pool.info.TotalBytes) {
		return heap.Block{}, hopeless("out of memory: asked for %s (%d bytes); %s", sized(r.bytes), r.bytes, l.pool.describeUse())
	}
	c := ladder{request: r, lane: l, err: err}
	if c.over() || c.reclaim() || l.pool.unparkAll() && c.reclaim() || c.relieve() || collectGarbage() && c.reclaim() {
		return c.block, classify(c.err)
	}
	if r.pinned {
		return heap.Block{}, fail(ErrOutOfMemory, "out of memory: the system would not pin %s more", sized(r.bytes))
	}
	_ = l.pool.heap.Trim() // the pages that were gathered for it, on a device that others need too
	use := l.pool.describeUse()
	if c.captured {
		use += "; a graph capture keeps the pool from waiting for pending memory, so synchronize the pool's streams before it begins"
	}
	return heap.Block{}, fail(ErrOutOfMemory, "out of memory: asked for %s (%d bytes); %s", sized(r.bytes), r.bytes, use)
}

func (c *ladder) over() bool { return !errors.Is(c.err, heap.ErrFull) }

// try takes back what is idle anywhere, allocates, and reports whether the climb is over.
func (c *ladder) try() bool {
	p := c.lane.pool
	if !c.pinned {
		p.gate.Pass(c.turn)
	}
	drainDiscards()
	p.settleFrameworks()
	p.staging.evictAll()
	p.staging.reclaim()
	c.seen = c.observe()
	switch fault := p.device.Fault(); {
	case fault != nil:
		c.err = fault
	case c.pinned:
		_ = p.pinned.Trim() // regions that are too small may be all that stands in the way
		c.block, c.err = p.pinned.Alloc(c.size)
	case c.fits():
		p.heap.Gather()
		c.block, c.err = c.lane.cache.Alloc(c.size, c.align)
	}
	return c.over()
}

// fits reports whether the request might fit if the pool held only live memory.
func (c *ladder) fits() bool { return c.pinned || c.fitsWith(0) }

// fitsWith is fits on a device that has so many more bytes free.
func (c *ladder) fitsWith(more uint64) bool {
	p := c.lane.pool
	live, _ := p.live.Read()
	needed := uint64(live) + c.size
	free, err := p.device.FreeBytes()
	return needed <= p.heap.Limit() && (err != nil || needed <= p.heap.Reserved()+free+more)
}

// reclaim gets all that time alone can bring, from this pool and from those that are closing.
func (c *ladder) reclaim() bool {
	for {
		drainDiscards()
		leaving := c.lane.pool.departingBytes()
		if c.reclaimOwn() {
			return true
		}
		if leaving == 0 || c.pinned || !c.fitsWith(leaving) {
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
// long each time that they get in, and gives up only once a round had the pool to itself. Not so
// for pinned memory, of which nothing tells whether a request is hopeless.
func (c *ladder) reclaimOwn() bool {
	if c.round() {
		return true
	}
	door := &c.lane.pool.gate
	defer func() { door.Open(c.turn) }()
	for patience := firstPatience; !c.pinned && c.fits(); {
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
	if over := c.try(); over || !c.fits() {
		return over
	}
	if !c.pinned {
		for range c.pending() {
			if c.lane.cache.Adopt() && c.try() {
				return true
			}
		}
	}
	return c.await(c.pending()) || c.try()
}

func (c *ladder) pending() fence.Set {
	p := c.lane.pool
	if c.pinned {
		return p.staging.pending().Union(p.pinned.Pending())
	}
	return p.heap.Pending()
}

// await tries again whenever anything changes, so that a stream that is stuck does not keep the
// request from memory that others free.
func (c *ladder) await(pending fence.Set) bool {
	c.waited, c.captured = false, false
	// A capture may keep a fence from being recorded. An earlier one of its timeline may free enough.
	for _, f := range pending {
		if earlier := f.Line.LastRecorded(); !earlier.Passed() && earlier.Seq < f.Seq {
			pending = append(pending, earlier)
		}
	}
	for backoff := (fence.Backoff{}); len(pending) > 0; time.Sleep(backoff.Next()) {
		var failed error
		fence.NewRound().AllPassed(c.pending()) // those freed since the round began too
		pending = slices.DeleteFunc(pending, func(f fence.Fence) bool {
			passed, err := f.Poll()
			switch {
			case errors.Is(err, driver.ErrCapturing):
				c.captured = true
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
	return false
}

// An observation changes whenever memory is allocated or freed, or stops being pending.
type observation struct {
	live int64
	// A block stops being live before its heap has it back, and a try may come between the two.
	lent, pinnedLent         uint64
	pendingBytes, deviceFree uint64
	pendingFences            int
}

// changed reports whether another try could end differently.
func (c *ladder) changed() bool {
	drainDiscards()
	c.lane.pool.settleFrameworks()
	return c.observe() != c.seen
}

func (c *ladder) observe() (o observation) {
	p := c.lane.pool
	o.live, _ = p.live.Read()
	o.lent, o.pinnedLent = p.heap.Lent(), p.pinned.Lent()
	o.deviceFree, _ = p.device.FreeBytes()
	o.pendingBytes, o.pendingFences = p.heap.Usage().Pending+p.pinned.PendingBytes(), len(c.pending())
	return o
}
