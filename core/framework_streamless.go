package core

import (
	"errors"
	"slices"

	"github.com/gpupool/gpupool/core/internal/fence"
)

// AllocStreamless is [Framework.Alloc] for a library that names no streams, such as Numba. Any work
// may use the block, and nothing reuses it before all work in the context.
//
// So that a host that runs ahead does not fill the device, it waits rather than grow, for work since
// which more than ten such blocks, or a fifth of the device, have been freed.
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
		// With no events, only the wait below frees blocks. Unless the frees that follow it are
		// counted from the start, each wait comes later than the last, and the pool keeps growing.
		if !l.pool.info.ContextEvents {
			state.mu.Lock()
			state.backlog.mark(state.everything())
			state.mu.Unlock()
		}
		return ptr, nil
	}
	state.mu.Lock()
	overdue := state.backlog.overdue(l.pool.info.TotalBytes)
	state.backlog.mark(state.everything())
	state.mu.Unlock()
	_ = overdue.Wait() // the allocation reports a fault
	return f.allocOn(state, l, size)
}

// A backlog knows how far the frees of streamless blocks have run ahead of the device. Its bounds are
// those at which Numba's own allocator waits for all work, so it waits for nothing that that would not.
type backlog struct {
	freed  freedSoFar
	marked freedSoFar // at the last of marks
	marks  []backlogMark
}

type freedSoFar struct{ blocks, bytes uint64 }

type backlogMark struct {
	freedSoFar
	recorded fence.Fence
}

func (b *backlog) add(bytes uint64) {
	b.freed.blocks++
	b.freed.bytes += bytes
}

// mark records the fence, if anything has been freed since the last. One that the driver has no event
// for serves too: the wait for it is then for all work, as Numba's own is.
func (b *backlog) mark(now fence.Fence) {
	b.marks = slices.DeleteFunc(b.marks, func(m backlogMark) bool { return m.recorded.Passed() })
	if last := len(b.marks) - 1; b.freed == b.marked || last >= 0 && b.marks[last].recorded == now {
		return
	}
	if _, err := now.Poll(); err == nil || errors.Is(err, fence.ErrOnlyWait) {
		b.marked, b.marks = b.freed, append(b.marks, backlogMark{b.freed, now})
	}
}

// overdue takes out the marks that are too far behind, and returns the latest of them.
func (b *backlog) overdue(deviceBytes uint64) (latest fence.Fence) {
	const mostBlocks, deviceShare = 10, 5
	b.marks = slices.DeleteFunc(b.marks, func(m backlogMark) bool {
		behind := b.freed.blocks-m.blocks > mostBlocks || b.freed.bytes-m.bytes > deviceBytes/deviceShare
		if behind {
			latest = m.recorded
		}
		return behind
	})
	return latest
}
