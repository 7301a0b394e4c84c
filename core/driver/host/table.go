package host

import (
	"sync"
	"sync/atomic"
)

// table numbers objects and recycles them with their numbers. Looking one up takes no lock.
type table[T any] struct {
	objects atomic.Pointer[[]*T]
	mu      sync.Mutex
	idle    []int
}

// take returns a recycled object, or else the one that create makes for a new index.
func (t *table[T]) take(create func(index int) *T) *T {
	t.mu.Lock()
	defer t.mu.Unlock()
	all := t.all()
	if last := len(t.idle) - 1; last >= 0 {
		index := t.idle[last]
		t.idle = t.idle[:last]
		return all[index]
	}
	grown := append(all, create(len(all))) //nolint:gocritic // Readers keep the shorter slice.
	t.objects.Store(&grown)
	return grown[len(all)]
}

func (t *table[T]) recycle(index int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.idle = append(t.idle, index)
}

// all includes the idle objects.
func (t *table[T]) all() []*T {
	if objects := t.objects.Load(); objects != nil {
		return *objects
	}
	return nil
}
