package core

import (
	"errors"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/heap"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// PressureHandler is told that a request for this many bytes is about to fail. It runs on the
// thread that made the request, and may free memory.
type PressureHandler func(bytes int)

// Subscription keeps a pressure handler registered.
type Subscription Handle

var subscriptions = newDirectory[Subscription, subscription](subscriptionKind)

type subscription struct {
	owned
	handler PressureHandler
}

// OnPressure registers a handler to call before an allocation fails for want of memory. Handlers
// are called oldest first, until the request fits.
//
//gpupool:parent p
func (p Pool) OnPressure(handler PressureHandler) (Subscription, error) {
	if handler == nil {
		return 0, fail(ErrInvalidArgument, "no function was given")
	}
	l, err := p.enter()
	if err != nil {
		return 0, err
	}
	defer l.leave()
	s := &subscription{owned{l.pool}, handler}
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	h, err := subscriptions.put(s)
	if err == nil {
		l.pool.handlers = append(l.pool.handlers, s)
	}
	return h, err
}

// Close removes the handler. A request that is already short of memory may still call it.
//
//gpupool:destructor
func (s Subscription) Close() error {
	state, err := subscriptions.remove(s)
	if state == nil {
		return err
	}
	p := state.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	p.handlers = slices.DeleteFunc(p.handlers, func(other *subscription) bool { return other == state })
	return nil
}

// allocDevice returns device memory that the lane's stream may use at once.
func (l *lane) allocDevice(bytes, align uint64) (heap.Block, error) {
	size := ranges.AlignUp(bytes, ranges.Unit)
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
}

func (l *lane) climb(r request, err error) (heap.Block, error) {
	c := ladder{request: r, lane: l, err: err}
	if c.over() || c.reclaim() || c.relieve() || collectGarbage() && c.reclaim() {
		return c.block, classify(c.err)
	}
	if r.pinned {
		return heap.Block{}, fail(ErrOutOfMemory, "out of memory: the system would not pin %s more", sized(r.bytes))
	}
	_ = l.pool.heap.Trim() // the pages that were gathered for it, on a device that others need too
	return heap.Block{}, fail(ErrOutOfMemory, "out of memory: asked for %s (%d bytes); %s",
		sized(r.bytes), r.bytes, l.pool.describeUse())
}

func (c *ladder) over() bool { return !errors.Is(c.err, heap.ErrFull) }

// try takes back what is idle anywhere, allocates, and reports whether the climb is over.
func (c *ladder) try() bool {
	p := c.lane.pool
	drainDiscards()
	p.staging.evictAll()
	p.staging.reclaim()
	switch fault := p.device.Fault(); {
	case fault != nil:
		c.err = fault
	case c.pinned:
		_ = p.pinned.Trim() // regions that are too small may be all that stands in the way
		c.block, c.err = p.pinned.Alloc(c.size)
	case c.fitsDevice():
		p.heap.Gather()
		c.block, c.err = c.lane.cache.Alloc(c.size, c.align)
	}
	return c.over()
}

// fitsDevice reports whether the request would fit if the pool held only live memory.
func (c *ladder) fitsDevice() bool {
	p := c.lane.pool
	live, _ := p.live.Read()
	needed := uint64(live) + c.size
	free, err := p.device.FreeBytes()
	return needed <= p.heap.Limit() && (err != nil || needed <= p.heap.Reserved()+free)
}

// reclaim takes idle memory, then what other streams have freed, then waits for pending frees.
func (c *ladder) reclaim() bool {
	// Other threads may take what was waited for, so this many rounds are tried.
	const rounds = 16
	p := c.lane.pool
	if c.try() {
		return true
	}
	for range rounds {
		pending := p.staging.pending().Union(p.pinned.Pending())
		if !c.pinned {
			if !c.fitsDevice() {
				return false
			}
			pending = p.heap.Pending()
			for range pending {
				if c.lane.cache.Adopt() && c.try() {
					return true
				}
			}
			pending = p.heap.Pending()
		}
		if len(pending) == 0 {
			return c.try()
		}
		if c.await(pending) {
			return true
		}
	}
	return false
}

// await tries again whenever one of the fences passes, so that a stream that is stuck does not
// keep the request from memory that others free.
func (c *ladder) await(pending fence.Set) bool {
	var backoff fence.Backoff
	for len(pending) > 0 {
		var failed error
		before := c.lane.pool.heap.Usage().Pending
		round := fence.NewRound()
		left := slices.DeleteFunc(pending, func(f fence.Fence) bool {
			round.Passed(f)
			passed, err := f.Poll()
			if err != nil && !errors.Is(err, driver.ErrCapturing) {
				failed = err
			}
			return passed || err != nil
		})
		progress := len(left) < len(pending) || c.lane.pool.heap.Usage().Pending < before
		if progress && c.try() {
			return true
		}
		if failed != nil {
			c.err = failed
			return true
		}
		pending = left
		time.Sleep(backoff.Next())
	}
	return false
}

// inHandler holds the threads that are in a pressure handler, whose own requests call none.
var inHandler sync.Map

// relieve calls the pressure handlers until the request fits.
func (c *ladder) relieve() bool {
	p := c.lane.pool
	p.mu.Lock()
	handlers := slices.Clone(p.handlers)
	p.mu.Unlock()

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if _, nested := inHandler.LoadOrStore(unix.Gettid(), nil); nested {
		return false
	}
	defer inHandler.Delete(unix.Gettid())
	for _, s := range handlers {
		if s.handler(int(c.bytes)); c.reclaim() {
			return true
		}
	}
	return false
}
