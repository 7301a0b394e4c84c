package cuda

import (
	"runtime"
	"sync"
	"unsafe"
)

// Arguments cross to C as integers, which Go neither keeps alive nor adjusts when a stack moves.
// So each address among them points into a scratch, a pinned object or a device.

// scratch is reusable heap memory for the length of a call.
type scratch struct {
	cells [3]cell
	words []uintptr
	bytes []byte
}

// cell holds one out-parameter.
type cell struct{ value uint64 }

var scratches = sync.Pool{New: func() any { return new(scratch) }}

func borrow() *scratch { return scratches.Get().(*scratch) }

func (s *scratch) release() {
	s.cells = [len(s.cells)]cell{}
	scratches.Put(s)
}

func (c *cell) addr() uintptr { return uintptr(unsafe.Pointer(c)) }

// int32 views the cell as a C int, whatever the byte order.
func (c *cell) int32() *int32 { return (*int32)(unsafe.Pointer(c)) }

// addressOf is for memory that is on the heap already, and that the caller keeps alive.
func addressOf[T any](v *T) uintptr { return uintptr(unsafe.Pointer(v)) }

// pin moves v to the heap, and keeps it there until the pinner lets go.
func pin[T any](pinner *runtime.Pinner, v *T) uintptr {
	pinner.Pin(v)
	return addressOf(v)
}

// foreignBytes views memory that the library owns.
func foreignBytes(addr uint64) *byte { return (*byte)(unsafe.Add(nil, addr)) }
