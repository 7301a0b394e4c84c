package core

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/handle"
)

// An access is claims on some buffers, from one stream or the host. It is the inside of a Guard,
// and of every call that guards for itself. Its life is begin, claim each, await, then release or
// finish; or cancel, at any point before the work is queued.
type access struct {
	slot *handle.Slot[access]
	// lane is held. It is the streamless one for the host.
	lane   *lane
	claims []claim
	// awaited is what the claims had to follow, and so what a fence taken later also covers.
	awaited  fence.Set
	followed int       // how many fences went into awaited
	after    fence.Set // scratch for release
	params   []byte    // scratch for a launch

	// A Guard's getters read these without owning the access.
	ptr, bytes atomic.Uint64
	hostView   atomic.Bool

	// The lock guards what exports share with the guard.
	sync.Mutex
	exports  int
	released bool      // and waiting for the exports
	late     fence.Set // what the exports, and a release before theirs, leave
}

// An intent is what a claim is for.
type intent struct {
	write bool
	// alone rules out other readers.
	alone bool
	// transfer marks the pool's own copies, which access flags do not restrict.
	transfer bool
	// onlyWait follows what a write would, and keeps nobody from the buffer.
	onlyWait bool
}

type claim struct {
	slot       *bufferSlot
	allocation *allocation
	write      bool
	// other is held if the buffer is of another pool than the lane.
	other *lane
}

// A region is a claimed buffer's memory.
type region struct {
	addr                uint64
	count, elementBytes int
	memory              Memory
}

func (r region) bytes() int { return r.count * r.elementBytes }

var accesses = newTable[Guard, access](guardKind)

// begin takes over the caller's hold on l.
func (l *lane) begin() (*access, error) {
	slot, err := accesses.add(l.shard())
	if err != nil {
		l.leave()
		return nil, err
	}
	g := &slot.Value
	g.slot, g.lane = slot, l
	return g, nil
}

// begin starts an access on the stream.
func (s Stream) begin() (*access, error) {
	l, err := s.enter()
	if err != nil {
		return nil, err
	}
	return l.begin()
}

// claim adds a buffer. To claim one twice is to claim it once, for writing if either was.
func (g *access) claim(h Buffer, want intent) (region, error) {
	slot, a, err := h.lock()
	if err != nil {
		return region{}, err
	}
	defer a.mu.Unlock()
	if a.unnamed {
		a.meetFirstUser(g.lane)
	}
	b := &slot.Value
	found := region{count: b.count, elementBytes: b.elementBytes, memory: a.memory}
	if b.count > 0 {
		found.addr = a.addr + uint64(b.offset*b.elementBytes)
	}
	if unusual := a.pool != g.lane.pool || g.lane.line == nil || a.access != AccessReadWrite || a.lost != nil; unusual {
		if err := g.permitted(a, want); err != nil {
			return region{}, err
		}
	}

	var mine *claim
	if b.guarded() && b.claimant == g.slot.Handle() {
		if i := slices.IndexFunc(g.claims, func(c claim) bool { return c.slot == slot }); i >= 0 {
			mine = &g.claims[i]
		}
	}
	switch {
	case mine != nil && (mine.write || !want.write):
		return found, nil
	case mine != nil && b.readers == 1:
		mine.write, b.readers = true, 0
	case b.writing:
		return region{}, fail(ErrConflict, "%s has a live write guard", a.describe())
	case b.readers > 0 && (want.write || want.alone):
		return region{}, fail(ErrConflict, "%s has a live read guard", a.describe())
	case want.onlyWait:
	default:
		var other *lane
		if a.pool != g.lane.pool {
			if other, err = a.pool.enter(); err != nil {
				return region{}, err
			}
		}
		g.claims = append(g.claims, claim{slot, a, want.write, other})
		a.guards++
		b.claimant = g.slot.Handle()
	}

	g.follow(a.placed)
	g.follow(b.writes)
	if want.write {
		g.follow(b.reads)
		b.writing = !want.onlyWait
	} else {
		b.readers++
	}
	return found, nil
}

func (g *access) permitted(a *allocation, want intent) error {
	onHost := g.lane.line == nil
	switch {
	case a.lost != nil:
		return a.lost
	case onHost && slices.ContainsFunc(a.used, beingCaptured):
		return fail(ErrCapture, "%s is in use in a graph capture, so the host cannot wait for it", a.describe())
	case a.pool != g.lane.pool && g.lane.outside != nil:
		return fail(ErrCapture, "in a graph capture, a buffer and its stream must be of one pool")
	case a.pool != g.lane.pool:
		if err := g.lane.pool.sameDriver(a.pool, "buffer"); err != nil {
			return err
		}
	}
	switch {
	case onHost || want.transfer:
	case a.access == AccessRead && want.write:
		return fail(ErrConflict, "%s is read-only for kernels", a.describe())
	case a.access == AccessWrite && !want.write:
		return fail(ErrConflict, "%s is write-only for kernels", a.describe())
	}
	return nil
}

func beingCaptured(f fence.Fence) bool { return f.Captured() && f.Line.StillCapturing() }

func (a *allocation) describe() string {
	if a.label != "" {
		return fmt.Sprintf("the buffer %q", a.label)
	}
	return "the buffer"
}

func (g *access) follow(earlier fence.Set) {
	for _, f := range earlier {
		if !f.Passed() && g.lane.line.Sees(f) {
			if g.followed++; len(g.awaited) != 1 || g.awaited[0] != f {
				g.awaited = g.awaited.With(f)
			}
		}
	}
}

// await orders the stream, or the host, after the earlier uses of every claimed buffer.
func (g *access) await() error {
	if g.lane.line == nil {
		return classify(g.awaited.Wait())
	}
	made, err := g.lane.line.AwaitAll(g.awaited)
	g.lane.countWaits(made, g.followed-made)
	return classify(err)
}

// awaitOrCancel is await if the claims went without error. After any error the access is over.
func (g *access) awaitOrCancel(err error) error {
	if err == nil {
		err = g.await()
	}
	if err != nil {
		g.cancel()
	}
	return err
}

// onHost starts an access from the host to a buffer of b's pool.
func (b Buffer) onHost() (*access, error) {
	drainDiscards()
	_, a, err := b.lock()
	if err != nil {
		return nil, err
	}
	p := a.pool
	a.mu.Unlock()
	l, err := p.enter()
	if err != nil {
		return nil, err
	}
	return l.begin()
}

// release ends the access at its stream's position, in a capture or out of one. On the host, the
// work is over already.
func (g *access) release(how fencing) error {
	if g.lane.line == nil {
		g.finish(nil)
		return nil
	}
	var (
		moved bool
		err   error
	)
	if g.after, moved, err = g.lane.fenceOff(g.after, how); moved {
		g.awaited = g.awaited.Emptied()
		for _, f := range g.after {
			f.Owe()
		}
	}
	g.conclude(g.after)
	return classifyRelease(err)
}

// finish ends the access with fences that cover its work, and that need not follow its waits.
func (g *access) finish(after fence.Set) {
	g.awaited = g.awaited.Emptied()
	g.conclude(after)
}

// cancel ends an access under which no work was queued.
func (g *access) cancel() { g.finish(nil) }

// settle gives up the claims. The fences in after take the place of those awaited.
func (g *access) settle(after fence.Set) {
	for _, c := range g.claims {
		a, b := c.allocation, &c.slot.Value
		a.mu.Lock()
		if c.write {
			b.writing = false
			b.writes = b.writes.Replace(g.awaited, after)
			b.reads = b.reads.Minus(g.awaited)
			if len(a.buffers) == 1 {
				a.placed = a.placed.Minus(g.awaited)
			}
		} else {
			b.readers--
			b.reads = b.reads.Union(after)
		}
		a.used = a.used.Replace(g.awaited, after)
		a.guards--
		a.dropIfUnused(c.slot)
		a.unlock()
		if c.other != nil {
			c.other.leave()
		}
	}
	l := g.lane
	clear(g.claims)
	g.lane, g.claims = nil, g.claims[:0]
	g.awaited, g.after, g.late = g.awaited.Emptied(), g.after.Emptied(), g.late.Emptied()
	g.followed, g.released = 0, false
	accesses.Recycle(g.slot)
	l.leave()
}
