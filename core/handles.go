package core

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gpupool/gpupool/core/internal/handle"
	"github.com/gpupool/gpupool/core/internal/watch"
)

// Handle is a handle of any kind. Zero is none.
type Handle uint64

// Ptr is an address in device or pinned memory.
type Ptr uint64

// The kinds are part of the ABI: a new one goes last.
const (
	poolKind handle.Kind = iota + 1
	streamKind
	fenceKind
	bufferKind
	guardKind
	partitionedKind
	transactionKind
	scopeKind
	arenaKind
	moduleKind
	kernelKind
	subscriptionKind
	exportKind
	frameworkKind
)

var kindNames = map[handle.Kind]string{
	poolKind: "pool", streamKind: "stream", fenceKind: "fence", bufferKind: "buffer",
	guardKind: "guard", partitionedKind: "partitioned buffer", transactionKind: "transaction",
	scopeKind: "scope", arenaKind: "arena", moduleKind: "module", kernelKind: "kernel",
	subscriptionKind: "subscription", exportKind: "export", frameworkKind: "framework",
}

// ShareWatches is for the C library alone. It returns the table by which its entry points learn of
// graph captures before they enter Go.
//
//gpupool:go-only
func ShareWatches() unsafe.Pointer { return watch.Share() }

// A table holds objects that come and go often, and are reused in place.
type table[H ~uint64, T any] struct{ handle.Table[T] }

func newTable[H ~uint64, T any](kind handle.Kind) *table[H, T] {
	t := new(table[H, T])
	t.Kind, t.Tagged = kind, kind == streamKind || kind == guardKind || kind == transactionKind || kind == frameworkKind
	return t
}

func (t *table[H, T]) add(shard handle.Shard) (*handle.Slot[T], error) {
	if s := t.New(shard); s != nil {
		return s, nil
	}
	return nil, fail(ErrOutOfMemory, "too many %s handles are open", kindNames[t.Kind])
}

// lock returns the object of a live handle, locked.
func lock[H ~uint64, T any, P interface {
	*T
	sync.Locker
}](t *table[H, T], h H) (P, error) {
	if slot := t.Get(uint64(h)); slot != nil {
		object := P(&slot.Value)
		object.Lock()
		if slot.Is(uint64(h)) {
			return object, nil
		}
		object.Unlock()
	}
	return nil, t.refuse(h)
}

// refuse says why h is not live.
func (t *table[H, T]) refuse(h H) error {
	name, kind := kindNames[t.Kind], handle.KindOf(uint64(h))
	switch {
	case h == 0:
		return fail(ErrInvalidHandle, "no %s was given", name)
	case t.Issued(uint64(h)):
		return fail(ErrInvalidHandle, "the %s is closed: it was closed, released or consumed, or its pool was", name)
	case kind != t.Kind && kindNames[kind] != "":
		return fail(ErrInvalidHandle, "wrong kind of handle: expected %s, got %s", name, kindNames[kind])
	}
	return fail(ErrInvalidHandle, "%#x is not a handle of any %s", uint64(h), name)
}

// refuseClose is refuse for destructors, to which a closed handle, or none, is no error.
func (t *table[H, T]) refuseClose(h H) error {
	if h == 0 || t.Issued(uint64(h)) {
		return nil
	}
	return t.refuse(h)
}

// A directory holds objects that are never reused, so a look-up is good without a lock.
type directory[H ~uint64, T any] struct{ *table[H, atomic.Pointer[T]] }

func newDirectory[H ~uint64, T any](kind handle.Kind) directory[H, T] {
	return directory[H, T]{newTable[H, atomic.Pointer[T]](kind)}
}

func (d directory[H, T]) put(object *T) (H, error) { return d.putWatched(object, 0) }

func (d directory[H, T]) putWatched(object *T, watched watch.Slot) (H, error) {
	s, err := d.add(0)
	if err != nil {
		return 0, err
	}
	s.Value.Store(object)
	s.Tag(uint8(watched))
	return H(s.Publish()), nil
}

func (d directory[H, T]) get(h H) (*T, error) {
	if s := d.Get(uint64(h)); s != nil {
		if object := s.Value.Load(); s.Is(uint64(h)) {
			return object, nil
		}
	}
	return nil, d.refuse(h)
}

// remove ends h. Of any number of calls, one gets the object.
func (d directory[H, T]) remove(h H) (*T, error) {
	s := d.Get(uint64(h))
	if s == nil || !s.End(uint64(h)) {
		return nil, d.refuseClose(h)
	}
	object := s.Value.Swap(nil)
	d.Recycle(s)
	return object, nil
}

// each visits the objects that are open as it reaches them.
func (d directory[H, T]) each(visit func(H, *T)) {
	for h := range d.Live() {
		if object, err := d.get(H(h)); err == nil {
			visit(H(h), object)
		}
	}
}
