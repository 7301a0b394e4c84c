package heap

import (
	"container/heap"
	"slices"
	"sync"

	"github.com/gpupool/gpupool/core/internal/fence"
)

// limbo holds freed blocks until all their fences have passed. A block is looked at again only once
// the fence that held it up has, so those behind a slow stream cost nothing meanwhile.
//
// Its lock comes before a cache's.
type limbo struct {
	mu     sync.Mutex
	due    []*waiting // to be looked at
	queues []queue    // none is empty; those past the length keep their storage
	spare  []*waiting
	bytes  uint64
}

type waiting struct {
	block  Block
	after  fence.Set
	stamp  fence.Fence // that the block goes back to its cache with; limbo does not wait for it
	behind fence.Fence // the one of after that it is queued for
}

// A queue is a min-heap of the blocks that are behind one timeline.
type queue []*waiting

func (q queue) Len() int           { return len(q) }
func (q queue) Less(i, j int) bool { return q[i].behind.Seq < q[j].behind.Seq }
func (q queue) Swap(i, j int)      { q[i], q[j] = q[j], q[i] }
func (q *queue) Push(w any)        { *q = append(*q, w.(*waiting)) }
func (q *queue) Pop() any          { return pop((*[]*waiting)(q)) }

func pop(list *[]*waiting) *waiting {
	last := len(*list) - 1
	w := (*list)[last]
	*list = (*list)[:last]
	return w
}

func (l *limbo) add(b Block, stamp fence.Fence, after fence.Set) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.spare) == 0 {
		l.spare = append(l.spare, new(waiting))
	}
	w := pop(&l.spare)
	w.block, w.stamp, w.after = b, stamp, append(w.after, after...)
	l.due = append(l.due, w)
	l.bytes += b.span.Size
	b.cache.inLimbo += b.span.Size
}

// release hands free the blocks whose fences have passed, and reports whether there were any.
func (l *limbo) release(round fence.Round, free func(_ Block, stamp uint64)) (released bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	kept := 0
	for i := range l.queues {
		q := &l.queues[i]
		for len(*q) > 0 && round.Passed((*q)[0].behind) {
			l.due = append(l.due, heap.Pop(q).(*waiting))
		}
		if len(*q) > 0 {
			l.queues[kept], *q = *q, l.queues[kept]
			kept++
		}
	}
	l.queues = l.queues[:kept]

	for _, w := range l.due {
		if !round.AllPassed(w.after) {
			l.enqueue(w)
			continue
		}
		l.bytes -= w.block.span.Size
		w.block.cache.inLimbo -= w.block.span.Size
		free(w.block, w.stamp.Seq)
		*w, released = waiting{after: w.after.Emptied()}, true
		l.spare = append(l.spare, w)
	}
	l.due = l.due[:0]
	return released
}

func (l *limbo) enqueue(w *waiting) {
	w.behind = w.after.Laggard()
	i := slices.IndexFunc(l.queues, func(q queue) bool { return q[0].behind.Line == w.behind.Line })
	if i < 0 {
		i = len(l.queues)
		l.queues = slices.Grow(l.queues, 1)[:i+1]
	}
	heap.Push(&l.queues[i], w)
}

// all holds the lock while it yields.
func (l *limbo) all(yield func(*waiting) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, list := range append([]queue{l.due}, l.queues...) {
		for _, w := range list {
			if !yield(w) {
				return
			}
		}
	}
}

// fences is what to wait for to free the blocks that pick accepts.
func (l *limbo) fences(pick func(*waiting) bool) (all fence.Set) {
	for w := range l.all {
		if pick(w) {
			all = all.Union(w.after).With(w.stamp)
		}
	}
	return all
}

func (l *limbo) totalBytes() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.bytes
}

func (l *limbo) bytesOf(c *Cache) uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return c.inLimbo
}
