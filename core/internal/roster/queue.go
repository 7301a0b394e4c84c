package roster

import (
	"sync"
	"sync/atomic"
)

// Queue holds the few items, of many, that need attention. Adding one that is there already costs
// one load, and nothing allocates. Its lock is a leaf. The zero Queue is empty.
type Queue[T any] struct {
	mu          sync.Mutex
	first, last *Place[T]
	length      int
}

// Place is an item's link in one Queue.
type Place[T any] struct {
	queued     atomic.Bool
	item       *T
	prev, next *Place[T]
}

// Add puts an item at the back, unless it is in the queue.
func (q *Queue[T]) Add(p *Place[T], item *T) {
	if !p.queued.Load() {
		q.add(p, item)
	}
}

func (q *Queue[T]) add(p *Place[T], item *T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if p.queued.Swap(true) {
		return
	}
	if p.item, p.prev = item, q.last; q.last == nil {
		q.first = p
	} else {
		q.last.next = p
	}
	q.last = p
	q.length++
}

// Remove takes an item out, if it is in the queue.
func (q *Queue[T]) Remove(p *Place[T]) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.remove(p)
}

func (q *Queue[T]) remove(p *Place[T]) {
	if !p.queued.Swap(false) {
		return
	}
	if p.prev == nil {
		q.first = p.next
	} else {
		p.prev.next = p.next
	}
	if p.next == nil {
		q.last = p.prev
	} else {
		p.next.prev = p.prev
	}
	p.prev, p.next = nil, nil
	q.length--
}

// Len is the number of items.
func (q *Queue[T]) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.length
}

// Drain takes out and yields as many items as there are when it starts. The loop's body may add them again.
func (q *Queue[T]) Drain(yield func(*T) bool) {
	for range q.Len() {
		if item := q.pop(); item == nil || !yield(item) {
			return
		}
	}
}

func (q *Queue[T]) pop() *T {
	q.mu.Lock()
	defer q.mu.Unlock()
	p := q.first
	if p == nil {
		return nil
	}
	q.remove(p)
	return p.item
}
