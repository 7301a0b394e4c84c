package core

import (
	"cmp"
	"slices"
	"sync"

	"github.com/gpupool/gpupool/core/internal/handle"
	"github.com/gpupool/gpupool/core/internal/watch"
)

// Scope hands out temporaries on one stream, and frees those that are left when it ends.
type Scope Handle

var scopes = newTable[Scope, scope](scopeKind)

type scope struct {
	sync.Mutex
	scopeSettings
	temporaries []allocationRef
	inner       []Scope
}

// scopeSettings are what a scope passes on to its temporaries and inner scopes.
type scopeSettings struct {
	pool   Pool
	stream Stream
	shard  handle.Shard
	label  string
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
	stream, _ = watch.Strip(stream) // what was true of this call says nothing of later ones
	return scopeSettings{pool: p, stream: stream, shard: l.shard()}.open()
}

func (settings scopeSettings) open() (Scope, error) {
	slot, err := scopes.add(settings.shard)
	if err != nil {
		return 0, err
	}
	slot.Value.scopeSettings = settings
	return Scope(slot.Publish()), nil
}

func (s Scope) settings() (scopeSettings, error) {
	state, err := lock(scopes, s)
	if err != nil {
		return scopeSettings{}, err
	}
	defer state.Unlock()
	return state.scopeSettings, nil
}

// SetLabel names the scope's later temporaries, and those of its later inner scopes, where they
// have no label of their own.
func (s Scope) SetLabel(label string) error {
	state, err := lock(scopes, s)
	if err != nil {
		return err
	}
	defer state.Unlock()
	state.label = label
	return nil
}

// Scope opens a scope inside this one, which ends with it at the latest.
//
//gpupool:parent s
func (s Scope) Scope() (Scope, error) {
	state, err := lock(scopes, s)
	if err != nil {
		return 0, err
	}
	defer state.Unlock()
	inner, err := state.open()
	if err == nil {
		state.inner = appendPruned(state.inner, inner, func(h Scope) bool { return scopes.Get(uint64(h)) == nil })
	}
	return inner, err
}

// Alloc returns a temporary buffer. Close it early to let later temporaries have its memory.
//
//gpupool:parent s
func (s Scope) Alloc(count, elementBytes int, options BufferOptions) (Buffer, error) {
	settings, err := s.settings()
	if err != nil {
		return 0, err
	}
	options.Label = cmp.Or(options.Label, settings.label)
	b, ref, err := settings.pool.alloc(count, elementBytes, settings.stream, options) // it may wait, so with no lock
	if err != nil {
		return 0, err
	}
	state, err := lock(scopes, s)
	if err != nil {
		ref.close()
		return 0, err
	}
	defer state.Unlock()
	state.temporaries = appendPruned(state.temporaries, ref, allocationRef.freed)
	return b, nil
}

// End closes the inner scopes and the temporaries, with any parts that those were split into. It
// does not wait.
//
//gpupool:destructor
func (s Scope) End() error {
	slot := scopes.Get(uint64(s))
	if slot == nil {
		return scopes.refuseClose(s)
	}
	state := &slot.Value
	state.Lock()
	defer state.Unlock()
	if !slot.End(uint64(s)) {
		return nil
	}
	for _, inner := range state.inner {
		_ = inner.End()
	}
	for _, temporary := range state.temporaries {
		temporary.close()
	}
	clear(state.temporaries)
	state.temporaries, state.inner = state.temporaries[:0], state.inner[:0]
	scopes.Recycle(slot)
	return nil
}

func (p *pool) closeScopes() {
	for h := range scopes.Live() {
		if settings, _ := Scope(h).settings(); settings.pool == p.handle {
			_ = Scope(h).End()
		}
	}
}

// appendPruned drops the dead before it grows the list, which so stays in step with the living.
func appendPruned[T any](list []T, item T, dead func(T) bool) []T {
	if len(list) == cap(list) {
		list = slices.DeleteFunc(list, dead)
		list = slices.Grow(list, max(len(list), 8))
	}
	return append(list, item)
}
