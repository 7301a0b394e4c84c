package core

import (
	"errors"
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
	closed  atomic.Bool
	streams streamTable
	blocks  addrmap.Map[frameworkBlock]

	mu       sync.Mutex
	captures int // begun and not ended
	backlog  backlog
}

// NewFramework returns the pool's side of one library's allocator. Reports give its blocks the name.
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
	h, err := frameworks.put(f)
	if err == nil && l.pool.closed.Load() { // Close may have passed this handle by
		_ = h.Close()
		return 0, pools.refuse(p)
	}
	return h, err
}

// enter holds the framework's pool for one call. The caller leaves the lane.
func (f Framework) enter() (*framework, *lane, error) {
	drainDiscards()
	state, err := frameworks.get(f)
	if err != nil {
		return nil, nil, err
	}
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
	state.closed.Store(true)
	state.everything().Owe() // for a block that another thread is freeing as the pool closes
	var live []Ptr
	state.blocks.Each(func(b frameworkBlock) { live = append(live, Ptr(b.Addr())) })
	for _, ptr := range live {
		if b, ok := state.take(ptr); ok {
			b.release()
		}
	}
	for state.endCapture() {
	}
	state.streams.close()
	return nil
}
