package core

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/gauge"
	"github.com/gpupool/gpupool/core/internal/handle"
	"github.com/gpupool/gpupool/core/internal/heap"
	"github.com/gpupool/gpupool/core/internal/watch"
)

// A lane is what the pool keeps for one stream. The part of a stream that lies in a capture has a
// lane of its own, which lasts as long as the graph.
//
// Handles, calls in progress, guards and transactions each hold the lane, and the lane holds its
// pool. That is why things may be closed in any order.
type lane struct {
	laneKey
	pool   *pool
	line   *fence.Timeline // nil for the streamless lane
	cache  *heap.Cache
	own    bool   // the pool made the stream, and destroys it
	id     uint64 // the driver's; zero if it was not asked, or could not be
	number uint64 // in traces, and among the owners of blocks
	watch  watch.Slot
	// outside is the stream's own lane, if this one lies in a capture.
	outside *lane
	// graphEnded drops the graph's hold on such a lane. It calls no driver.
	graphEnded func()

	holds    atomic.Int64
	live     gauge.Share
	captured atomic.Pointer[lane] // the lane of the stream's latest capture
	parked   atomic.Pointer[chunk]
	waits    waitCounts

	promises atomic.Int64 // open handles that declare the stream lasting

	_ [64]byte // keeps the next lane's counters out of this one's cache lines
}

// A laneKey is what a lane is found by. Only the driver's id tells its stream from an earlier one.
type laneKey struct {
	stream driver.Stream // zero for the streamless lane
	thread int           // the system's id, for a per-thread stream
	// framework is nil for the pool's own callers. A framework has lanes of its own on every stream.
	framework *framework
}

// ended marks holds for good, however many late callers add to it.
const ended = math.MinInt64 / 2

// newLane returns a lane with one hold. The caller has the pool's lock, or the only reference.
func (p *pool) newLane(key laneKey, line *fence.Timeline) *lane {
	stamps := line
	if key.framework != nil {
		stamps = p.timelines.Context()
	}
	slabs := heap.ForTinyBlocks
	if line != nil && line.Capture() != 0 {
		slabs = heap.ForAll
	}
	l := &lane{laneKey: key, pool: p, line: line, cache: p.group.NewCache(stamps, slabs), number: p.numbered}
	p.numbered++
	l.holds.Store(1)
	p.lanes.Add(l)
	p.users.Add(1)
	return l
}

// newOwnLane creates a stream. The caller holds some lane of the pool.
func (p *pool) newOwnLane() (*lane, error) {
	stream, err := p.device.CreateStream()
	if err != nil {
		return nil, classify(err)
	}
	line := p.timelines.New(stream)
	line.SetLasting()
	p.mu.Lock()
	defer p.mu.Unlock()
	l := p.newLane(laneKey{stream: stream}, line)
	l.own, l.watch = true, watch.Claim()
	p.byKey[l.laneKey] = l
	return l, nil
}

// shard spreads the lanes over what would otherwise be one lock, or one counter, for all.
func (l *lane) shard() handle.Shard { return handle.Shard(l.number % handle.Shards) }

// hold reports whether the lane is still there. If so, the caller must leave it.
func (l *lane) hold() bool { return l.holds.Add(1) > 0 }

func (l *lane) leave() {
	if l.holds.Add(-1) == 0 && l.holds.CompareAndSwap(0, ended) {
		l.end()
	}
}

func (l *lane) end() {
	p := l.pool
	p.mu.Lock()
	p.lanes.Remove(l)
	p.tallyWaits(l)
	p.untallied.Remove(&l.waits.untallied)
	p.likelyUser.CompareAndSwap(l, nil)
	if p.byKey[l.laneKey] == l {
		delete(p.byKey, l.laneKey)
	}
	p.mu.Unlock()

	l.watch.Stop()
	l.watch.Release()
	p.staging.evict(l)
	if l.line != nil {
		p.timelines.Retire(l.line)
		p.live.Merge(&p.streamless.live, &l.live)
	}
	l.cache.Close()
	if l.own && p.device.DestroyStream(l.stream) != nil {
		_ = p.device.DestroyStream(l.stream) // there is no later chance
	}
	if l.outside != nil {
		l.outside.leave()
	}
	p.leave()
}

// expose notes that the user has the stream's handle. The caller has the pool's lock.
func (l *lane) expose() {
	l.line.SetCapturable()
	if l.own || l.promises.Load() > 0 {
		l.watch.Start(l.pool.info.AskCapture, uintptr(l.stream))
	}
}

// base is the stream's own lane.
func (l *lane) base() *lane {
	if l.outside != nil {
		return l.outside
	}
	return l
}

func (l *lane) mayCapture() bool { return l.line.Capturable() && l.stream != driver.Legacy }

// inCapture returns the lane of the capture that l's stream is in, held, or nil if it is in none.
// The caller holds l, and vouches for the stream.
func (l *lane) inCapture() (*lane, error) {
	if !l.mayCapture() {
		return nil, nil
	}
	id, err := l.pool.device.Capture(l.stream)
	if err != nil {
		return nil, classify(err)
	}
	if id == 0 {
		return nil, nil
	}
	return l.captureLane(id)
}

func (l *lane) captureLane(id uint64) (*lane, error) {
	p := l.pool
	p.mu.Lock()
	if c := l.captured.Load(); c != nil && c.line.Capture() == id && c.hold() {
		p.mu.Unlock()
		return c, nil
	}
	c := p.newLane(l.laneKey, p.timelines.NewCaptured(l.line, id))
	c.outside = l
	l.hold()
	c.graphEnded = sync.OnceFunc(func() {
		c.line.End()
		p.graphsEnded.Add(1)
		discardLane(c)
	})
	err := p.device.OnGraphEnd(l.stream, c.graphEnded)
	if err == nil {
		c.hold()
		err = c.line.Witness()
	}
	if err == nil {
		l.captured.Store(c)
	}
	p.mu.Unlock()
	if err != nil {
		c.leave()
		return nil, classify(err)
	}
	return c, nil
}

// capture is the id of the capture that the lane lies in, or zero.
func (l *lane) capture() uint64 {
	if l.outside == nil {
		return 0
	}
	return l.line.Capture()
}

// refuseCapture fails if the lane lies in a capture.
func (l *lane) refuseCapture(what string) error {
	if l.outside != nil {
		return fail(ErrCapture, "%s is not possible while the stream is being captured into a graph", what)
	}
	return nil
}

// A fencing is a way to take a stream's position at the end of a guard or transaction.
type fencing uint8

const (
	exact fencing = 0 // record now
	// lazy records on a lasting stream only when someone needs it.
	lazy fencing = 1 << iota
	// sameCall says that the lane was entered in this call, so no capture has begun or ended.
	sameCall
	// uncaptured says that the stream is known to be in no capture.
	uncaptured
	// unattended leaves the stream untouched.
	unattended
)

// vouchedFor strips a handle of what the C library says of its stream, and adds that to how.
func vouchedFor[H ~uint64](h H, how fencing) (H, fencing) {
	h, vouched := watch.Strip(h)
	if vouched {
		how |= uncaptured
	}
	return h, how
}

// identified reports whether the handle is known to name the lane's stream still. One that was
// entered in a capture could not be asked.
func (l *lane) identified() bool {
	if l.outside != nil || l.line.Lasting() {
		return true
	}
	id, err := l.pool.device.StreamID(l.stream)
	return err == nil && id == l.id
}

// fenceOff adds to after the fences that cover the work queued since the lane was entered. A
// capture may have begun or ended since then; moved reports that it may have. The fences are
// good even with an error.
func (l *lane) fenceOff(after fence.Set, how fencing) (_ fence.Set, moved bool, err error) {
	now := l.base()
	if how&sameCall != 0 {
		now = l
	} else if how&(uncaptured|unattended) == 0 {
		var c *lane
		if c, err = now.inCapture(); c != nil {
			defer c.leave()
			now = c
		}
	}
	if how&unattended != 0 || err != nil {
		return after.With(l.line.Cover()).With(now.line.Cover()), true, err
	}
	if now != l {
		after = after.With(l.line.Cover())
		if !now.identified() {
			return after.With(l.pool.timelines.Context().Next()), true, nil
		}
	}
	var f fence.Fence
	if how&lazy != 0 {
		f, err = now.line.Position()
	} else {
		f, err = now.line.Record()
	}
	return after.With(f), now != l, err
}
