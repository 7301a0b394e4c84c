package heap

import (
	"sync"

	"github.com/gpupool/gpupool/core/internal/fence"
)

// limbo holds freed blocks until all their fences have passed. Its lock comes before a cache's.
type limbo struct {
	mu      sync.Mutex
	waiting []waiting // those past the length keep their sets' storage for the next block
}

type waiting struct {
	block Block
	after fence.Set
}

func (l *limbo) add(b Block, after fence.Set) {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := len(l.waiting)
	if n < cap(l.waiting) {
		l.waiting = l.waiting[:n+1]
	} else {
		l.waiting = append(l.waiting, waiting{})
	}
	l.waiting[n].block = b
	l.waiting[n].after = append(l.waiting[n].after[:0], after...)
}

// release hands free the blocks whose fences have passed, and reports whether there were any.
func (l *limbo) release(round fence.Round, free func(Block)) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	all, kept := l.waiting, 0
	for i := range all {
		if round.AllPassed(all[i].after) {
			free(all[i].block)
			all[i].block = Block{}
			clear(all[i].after)
		} else {
			all[kept], all[i] = all[i], all[kept]
			kept++
		}
	}
	l.waiting = all[:kept]
	return kept < len(all)
}

// fences is what to wait for to free the blocks that graphs hold, or else the others.
func (l *limbo) fences(held bool) (all fence.Set) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, w := range l.waiting {
		if w.after.Captured() == held {
			all = all.Union(w.after)
		}
	}
	return all
}

// pendingBytes counts the blocks that one cache allocated, or with nil, all.
func (l *limbo) pendingBytes(of *Cache) (bytes uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, w := range l.waiting {
		if !w.after.Passed() && (of == nil || of == w.block.cache) {
			bytes += w.block.span.Size
		}
	}
	return bytes
}
