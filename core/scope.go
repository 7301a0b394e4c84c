package core

import (
	"cmp"
	"slices"
	"sync"
)

// Scope hands out temporaries on one stream, and frees those that are left when it ends.
type Scope Handle

var scopes = newDirectory[Scope, scope](scopeKind)

type scope struct {
	owned
	stream Stream

	mu          sync.Mutex
	ended       bool
	label       string
	temporaries []allocationRef
	inner       []Scope
}

// Scope opens a scope on the stream.
//
//gpupool:parent p stream
func (p Pool) Scope(stream Stream) (Scope, error) {
	l, err := p.enterStream(stream)
	if err != nil {
		return 0, err
	}
	defer l.leave()
	return scopes.put(&scope{owned: owned{l.pool}, stream: stream})
}

// SetLabel names the scope's later temporaries, and those of its later inner scopes, where they
// have no label of their own.
func (s Scope) SetLabel(label string) error {
	state, err := scopes.get(s)
	if err != nil {
		return err
	}
	state.mu.Lock()
	defer state.mu.Unlock()
	state.label = label
	return nil
}

func (s *scope) currentLabel() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.label
}

// Scope opens a scope inside this one, which ends with it at the latest.
//
//gpupool:parent s
func (s Scope) Scope() (Scope, error) {
	state, err := scopes.get(s)
	if err != nil {
		return 0, err
	}
	inner, err := state.pool.handle.Scope(state.stream)
	if err == nil {
		err = inner.SetLabel(state.currentLabel())
	}
	if err != nil {
		return 0, err
	}
	state.mu.Lock()
	defer state.mu.Unlock()
	if state.ended {
		_ = inner.End()
		return 0, scopes.refuse(s)
	}
	state.inner = appendPruned(state.inner, inner, func(h Scope) bool { return scopes.Get(uint64(h)) == nil })
	return inner, nil
}

// Alloc returns a temporary buffer. Close it early to let later temporaries have its memory.
//
//gpupool:parent s
func (s Scope) Alloc(count, elementBytes int, options BufferOptions) (Buffer, error) {
	state, err := scopes.get(s)
	if err != nil {
		return 0, err
	}
	options.Label = cmp.Or(options.Label, state.currentLabel())
	b, ref, err := state.pool.handle.alloc(count, elementBytes, state.stream, options)
	if err != nil {
		return 0, err
	}
	state.mu.Lock()
	defer state.mu.Unlock()
	if state.ended {
		ref.close()
		return 0, scopes.refuse(s)
	}
	state.temporaries = appendPruned(state.temporaries, ref, allocationRef.freed)
	return b, nil
}

// End closes the inner scopes and the temporaries, with any parts that those were split into. It
// does not wait.
//
//gpupool:destructor
func (s Scope) End() error {
	state, err := scopes.remove(s)
	if state == nil {
		return err
	}
	state.mu.Lock()
	defer state.mu.Unlock()
	state.ended = true
	for _, inner := range state.inner {
		_ = inner.End()
	}
	for _, temporary := range state.temporaries {
		temporary.close()
	}
	return nil
}

// appendPruned drops the dead before it grows the list, which so stays in step with the living.
func appendPruned[T any](list []T, item T, dead func(T) bool) []T {
	if len(list) == cap(list) {
		list = slices.DeleteFunc(list, dead)
		list = slices.Grow(list, max(len(list), 8))
	}
	return append(list, item)
}
