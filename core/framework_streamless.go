package core

import "github.com/gpupool/gpupool/core/internal/fence"

// AllocStreamless is [Framework.Alloc] for a library that names no streams, such as Numba. Any work
// may use the block, and nothing reuses it before all work in the context.
//
// So that a host that runs ahead does not fill the device, it waits for that work, rather than
// grow, once more than ten such blocks or a fifth of the device are pending.
//
//gpupool:blocking
func (f Framework) AllocStreamless(bytes int) (Ptr, error) {
	state, l, err := f.enter()
	if err != nil {
		return 0, err
	}
	defer l.leave()
	size, err := frameworkSize(bytes)
	if size == 0 {
		return 0, err
	}
	if ptr := state.reuse(l, size); ptr != 0 {
		return ptr, nil
	}
	state.mu.Lock()
	overdue := state.backlog.overdue(l.pool.info.TotalBytes)
	state.mu.Unlock()
	_ = overdue.Wait() // a capture rules that out, and the allocation reports a fault
	return f.allocOn(state, l, size)
}

// A backlog is the streamless blocks that have been freed since all were last known to be idle.
type backlog struct {
	blocks int
	bytes  uint64
	last   fence.Fence
}

func (b *backlog) add(bytes uint64, after fence.Fence) {
	if b.last.Passed() {
		*b = backlog{}
	}
	*b = backlog{b.blocks + 1, b.bytes + bytes, after}
}

// overdue is what to wait for before growing. The bounds are those of Numba's own allocator.
func (b *backlog) overdue(deviceBytes uint64) fence.Fence {
	const mostBlocks, deviceShare = 10, 5
	if b.blocks > mostBlocks || b.bytes > deviceBytes/deviceShare {
		return b.last
	}
	return fence.Fence{}
}
