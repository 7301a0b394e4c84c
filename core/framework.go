package core

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/internal/addrmap"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/heap"
	"github.com/gpupool/gpupool/core/internal/watch"
)

// Framework stands in for the allocator of a library such as PyTorch or CuPy, and keeps the rule
// that programs for those rely on. A freed block is reused at once on the stream that allocated
// it. It reaches any other stream or library, or the driver, only after all work in the context
// that was queued when it was freed.
//
// To learn that, the pool records a context-wide event when it would otherwise grow. Such an event
// breaks a graph capture, so tell the pool of each with [Framework.BeginCapture].
type Framework Handle

var frameworks = newDirectory[Framework, framework](frameworkKind)

type framework struct {
	owned
	name    string
	closed  atomic.Bool // set under mu
	limit   atomic.Int64
	streams streamTable
	dropped watch.Inbox // taken from under mu

	// mu comes before the locks of internal/heap and internal/fence.
	mu         sync.Mutex
	blocks     addrmap.Table[frameworkBlock]
	announced  int           // captures, by BeginCapture
	capturing  []openCapture // until they are found to have ended
	parked     []parkedBlock
	graphsSeen uint64 // the pool's graphsEnded, when parked was last looked at
	backlog    backlog
	pinned     pinnedBlocks
}

// A frameworkList has those of a pool. Reading it takes no lock; changing it takes the pool's.
type frameworkList struct{ all atomic.Pointer[[]*framework] }

func (l *frameworkList) load() []*framework {
	if all := l.all.Load(); all != nil {
		return *all
	}
	return nil
}

func (p *pool) addFramework(f *framework) {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := slices.Concat(p.frameworks.load(), []*framework{f})
	p.frameworks.all.Store(&all)
}

func (p *pool) removeFramework(f *framework) {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := slices.DeleteFunc(slices.Clone(p.frameworks.load()), func(other *framework) bool { return other == f })
	p.frameworks.all.Store(&all)
}

// settleFrameworks frees what they have left for later.
func (p *pool) settleFrameworks() {
	for _, f := range p.frameworks.load() {
		f.mu.Lock()
		f.settle(nil, 0)
		f.unparkForEndedGraphs()
		f.mu.Unlock()
	}
}

// NewFramework returns the pool's side of one library's allocator. Reports give its blocks the name.
// Keep it open while they are in use, since closing it frees them.
//
//gpupool:parent p
func (p Pool) NewFramework(name string) (Framework, error) {
	l, err := p.enter()
	if err != nil {
		return 0, err
	}
	defer l.leave()
	if name == "" {
		return 0, fail(ErrInvalidArgument, "a framework needs a name")
	}
	watch.Teach(l.pool.info.AskCapture, l.pool.info.AskID)
	f := &framework{owned: owned{l.pool}, name: name}
	slot := f.dropped.Init()
	l.pool.addFramework(f)
	h, err := frameworks.putWatched(f, slot)
	if err != nil {
		l.pool.removeFramework(f)
		return 0, err
	}
	f.dropped.SetOwner(uint64(h))
	if l.pool.closed.Load() { // Close may have passed this handle by
		_ = h.Close()
		return 0, pools.refuse(p)
	}
	return h, nil
}

// enter holds the framework's pool for one call. The caller leaves the lane.
func (f Framework) enter() (*framework, *lane, error) {
	state, err := frameworks.get(f)
	if err != nil {
		return nil, nil, err
	}
	l, err := state.pool.handle.enter()
	return state, l, err
}

// SetLimit keeps the pool from growing past a size, whichever library asks; zero means no limit. The
// pool obeys the least of its own limit and its frameworks'. As with those libraries' allocators,
// memory that it holds already stays in use, so this neither waits nor fails for it.
func (f Framework) SetLimit(bytes int) error {
	state, err := frameworks.get(f)
	if err != nil {
		return err
	}
	if bytes < 0 {
		return fail(ErrInvalidArgument, "the limit %d is negative", bytes)
	}
	state.limit.Store(int64(bytes))
	state.pool.obeyFrameworks()
	return nil
}

// obeyFrameworks gives the heap the least of their limits.
func (p *pool) obeyFrameworks() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.heap.SetCeiling(uint64(cmp.Or(p.frameworksLimit(), heap.NoLimit)))
}

// frameworksLimit is the least of their limits, or zero.
func (p *pool) frameworksLimit() (least int64) {
	for _, f := range p.frameworks.load() {
		least = leastLimit(least, f.limit.Load())
	}
	return least
}

// leastLimit takes zero for no limit.
func leastLimit(a, b int64) int64 { return min(cmp.Or(a, b), cmp.Or(b, a)) }

// everything is the fence after all the work that is queued in the context.
func (f *framework) everything() fence.Fence { return f.pool.timelines.Context().Next() }

// Close frees the blocks that are still live, and ends the captures. It does not wait.
//
//gpupool:destructor
func (f Framework) Close() error {
	state, err := frameworks.remove(f)
	if state == nil {
		return err
	}
	state.dropped.SetOwner(0)
	state.mu.Lock()
	state.closed.Store(true)
	state.blocks.Each(state.end)
	state.unpark(func(b *parkedBlock) bool {
		b.addUser(b.capture.line)
		return true
	})
	state.blocks = addrmap.Table[frameworkBlock]{}
	state.pinned.live.Each(state.endPinned)
	state.pinned = pinnedBlocks{}
	state.mu.Unlock()
	// Another pool's block may be waiting for this context, by RecordUse, when this pool closes.
	state.everything().Owe()
	for state.endCapture() {
	}
	state.streams.close()
	state.pool.removeFramework(state)
	state.pool.obeyFrameworks()
	return nil
}
