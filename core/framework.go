package core

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/internal/addrmap"
	"github.com/gpupool/gpupool/core/internal/fence"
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
	streams streamTable
	dropped watch.Inbox // taken from under mu

	// mu comes before the locks of internal/heap and internal/fence.
	mu       sync.Mutex
	blocks   addrmap.Table[frameworkBlock]
	captures int // begun and not ended
	backlog  backlog
}

// A frameworkList has those of a pool. Reading it takes no lock; changing it takes the pool's.
type frameworkList struct{ all atomic.Pointer[[]*framework] }

func (l *frameworkList) load() []*framework {
	if all := l.all.Load(); all != nil {
		return *all
	}
	return nil
}

// list adds a framework to the pool's, or takes it out.
func (p *pool) list(f *framework, listed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := slices.DeleteFunc(slices.Clone(p.frameworks.load()), func(other *framework) bool { return other == f })
	if listed {
		all = append(all, f)
	}
	p.frameworks.all.Store(&all)
}

// settleFrameworks frees what they have left for later.
func (p *pool) settleFrameworks() {
	for _, f := range p.frameworks.load() {
		f.mu.Lock()
		f.settle(nil, 0)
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
	l.pool.list(f, true)
	h, err := frameworks.putWatched(f, slot)
	if err != nil {
		l.pool.list(f, false)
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
	drainDiscards()
	state, err := frameworks.get(f)
	if err != nil {
		return nil, nil, err
	}
	state.pool.settleFrameworks()
	l, err := state.pool.enter()
	return state, l, err
}

// BeginCapture says that a graph capture is about to begin, on any stream of the context. Until
// [Framework.EndCapture], memory that is freed stays with its stream. Captures may overlap.
func (f Framework) BeginCapture() error {
	state, l, err := f.enter()
	if err != nil {
		return err
	}
	defer l.leave()
	// This is the last chance for an event, without which the capture could not have what is free now.
	if _, err := state.everything().Poll(); errors.Is(classify(err), ErrDevice) {
		return classify(err)
	}
	state.mu.Lock()
	defer state.mu.Unlock()
	if state.closed.Load() {
		return frameworks.refuse(f)
	}
	state.captures++
	state.pool.timelines.Announce()
	return nil
}

// EndCapture says that a capture has ended, or has failed to begin.
func (f Framework) EndCapture() error {
	state, err := frameworks.get(f)
	if err != nil {
		return err
	}
	state.pool.settleFrameworks() // while it is still known which streams were capturing
	if !state.endCapture() {
		return fail(ErrInvalidArgument, "no capture has begun")
	}
	return nil
}

func (f *framework) endCapture() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.captures == 0 {
		return false
	}
	f.captures--
	f.pool.timelines.Withdraw()
	return true
}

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
	state.blocks.Each(state.release)
	state.blocks = addrmap.Table[frameworkBlock]{}
	state.mu.Unlock()
	state.everything().Owe() // for its streams that other pools' blocks wait for
	for state.endCapture() {
	}
	state.streams.close()
	state.pool.list(state, false)
	return nil
}
