// Package roster has collections whose order, unlike a map's, depends only on the calls made. The pool
// walks them, and a seeded test must find it doing the same things in the same order.
package roster

import "slices"

// Set is empty as its zero value. It is not safe for concurrent use.
type Set[T comparable] struct {
	items []T
	index map[T]int
}

// Add puts in an item that is not there.
func (s *Set[T]) Add(item T) {
	if s.index == nil {
		s.index = map[T]int{}
	}
	s.index[item] = len(s.items)
	s.items = append(s.items, item)
}

// Remove takes an item out, if it is there.
func (s *Set[T]) Remove(item T) {
	if i, ok := s.index[item]; ok {
		last := len(s.items) - 1
		s.items[i], s.index[s.items[last]] = s.items[last], i
		s.items = slices.Delete(s.items, last, last+1)
		delete(s.index, item)
	}
}

// All is good until the next change.
func (s *Set[T]) All() []T { return s.items }
