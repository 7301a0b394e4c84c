package core

import (
	"reflect"
	"sync"
	"unsafe"
)

// Array is a Buffer whose elements are of a Go type, which must hold no pointers.
//
//gpupool:go-only
type Array[T any] struct{ Buffer }

// Alloc is [Pool.Alloc] of count elements of T, on the device.
//
//gpupool:go-only
func Alloc[T any](p Pool, count int, stream Stream) (Array[T], error) {
	return AllocWith[T](p, count, stream, BufferOptions{})
}

// AllocWith is [Alloc] with options.
//
//gpupool:go-only
func AllocWith[T any](p Pool, count int, stream Stream, options BufferOptions) (Array[T], error) {
	if err := checkElement[T](); err != nil {
		return Array[T]{}, err
	}
	b, err := p.Alloc(count, sizeOf[T](), stream, options)
	return Array[T]{b}, err
}

// As gives a type to a buffer from a scope, an arena or a partition. It takes the error beside the
// buffer, so that it can wrap the call: As[float32](scope.Alloc(n, 4, BufferOptions{})).
//
//gpupool:go-only
func As[T any](b Buffer, err error) (Array[T], error) {
	if err != nil {
		return Array[T]{}, err
	}
	info, err := b.Info()
	if err == nil && info.ElementBytes != sizeOf[T]() {
		err = fail(ErrInvalidArgument, "the buffer's elements have %d bytes, and %v has %d",
			info.ElementBytes, reflect.TypeFor[T](), sizeOf[T]())
	}
	if err == nil {
		err = checkElement[T]()
	}
	return Array[T]{b}, err
}

// Upload is [Buffer.Upload] from the first element on.
func (a Array[T]) Upload(data []T, stream Stream) error { return a.UploadAt(data, stream, 0) }

// UploadAt is [Buffer.Upload].
func (a Array[T]) UploadAt(data []T, stream Stream, offset int) error {
	return a.Buffer.Upload(bytesOf(data), stream, offset)
}

// Download waits for the last write and returns every element.
func (a Array[T]) Download() ([]T, error) {
	info, err := a.Info()
	if err != nil {
		return nil, err
	}
	out := make([]T, info.Count)
	if err := a.DownloadTo(out, 0); err != nil {
		return nil, err
	}
	return out, nil
}

// DownloadTo is [Buffer.Download].
func (a Array[T]) DownloadTo(out []T, offset int) error {
	if err := checkElement[T](); err != nil {
		return err
	}
	return a.Buffer.Download(bytesOf(out), offset)
}

// Fill sets every element to value, in the stream's order.
func (a Array[T]) Fill(value T, stream Stream) error {
	return a.Buffer.Fill(bytesOf([]T{value}), stream)
}

// HostSlice views a pinned buffer under a blocking guard. The slice is good until the release.
//
//gpupool:go-only
func HostSlice[T any](g Guard) ([]T, error) {
	ptr, err := g.HostPtr()
	if err != nil {
		return nil, err
	}
	bytes, err := g.Bytes()
	if err != nil {
		return nil, err
	}
	return viewAs[T](ptr, bytes)
}

// StageSlice is [Transaction.Alloc] of count elements of T. It returns the host side to fill,
// which is good until the transaction ends, and the device address.
//
//gpupool:go-only
func StageSlice[T any](t Transaction, count int) ([]T, Ptr, error) {
	bytes, err := byteSize(count, sizeOf[T]())
	if err != nil {
		return nil, 0, err
	}
	pair, err := t.Alloc(int(bytes), 0)
	if err != nil {
		return nil, 0, err
	}
	host, err := viewAs[T](pair.Host, int(bytes))
	return host, pair.Device, err
}

func viewAs[T any](ptr Ptr, bytes int) ([]T, error) {
	if err := checkElement[T](); err != nil {
		return nil, err
	}
	return unsafe.Slice((*T)(unsafe.Add(nil, ptr)), bytes/sizeOf[T]()), nil
}

func sizeOf[T any]() int { return int(reflect.TypeFor[T]().Size()) }

func bytesOf[T any](s []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*sizeOf[T]())
}

var plainTypes sync.Map // those found to hold no pointers

func checkElement[T any]() error {
	t := reflect.TypeFor[T]()
	if _, known := plainTypes.Load(t); known {
		return nil
	}
	if t.Size() == 0 || !plain(t) {
		return fail(ErrInvalidArgument, "%v cannot be an element: it must be made of numbers alone", t)
	}
	plainTypes.Store(t, nil)
	return nil
}

func plain(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Array:
		return plain(t.Elem())
	case reflect.Struct:
		for field := range t.Fields() {
			if !plain(field.Type) {
				return false
			}
		}
		return true
	default:
		return t.Kind() >= reflect.Bool && t.Kind() <= reflect.Complex128
	}
}

// Guardable is a Buffer, or an Array of any type.
//
//gpupool:go-only
type Guardable interface{ untyped() Buffer }

func (b Buffer) untyped() Buffer { return b }

// Read is a kernel argument that the kernel reads.
//
//gpupool:go-only
func Read[B Guardable](b B) Arg { return Arg{Kind: ArgRead, Buffer: b.untyped()} }

// Write is a kernel argument that the kernel writes, and may read.
//
//gpupool:go-only
func Write[B Guardable](b B) Arg { return Arg{Kind: ArgWrite, Buffer: b.untyped()} }

// Launch is [Kernel.LaunchWith] with no dynamic shared memory. Each argument is [Read] or [Write]
// of a buffer, a [Ptr], an integer or a floating-point number.
//
//gpupool:go-only
func (k Kernel) Launch(stream Stream, grid, block Dim, args ...any) error {
	converted := make([]Arg, 0, 16)
	for i, arg := range args {
		value := reflect.ValueOf(arg)
		ready, isArg := arg.(Arg)
		_, isBuffer := arg.(Guardable)
		switch {
		case isArg:
		case isBuffer:
			return fail(ErrInvalidArgument, "argument %d is a bare buffer: pass Read or Write of it", i+1)
		case value.CanInt():
			ready = Arg{Kind: ArgInt, Int: value.Int()}
		case value.CanUint():
			ready = Arg{Kind: ArgInt, Int: int64(value.Uint())}
		case value.CanFloat():
			ready = Arg{Kind: ArgFloat, Float: value.Float()}
		default:
			return fail(ErrInvalidArgument, "argument %d, of type %v, cannot be passed to a kernel", i+1, reflect.TypeOf(arg))
		}
		converted = append(converted, ready)
	}
	return k.LaunchWith(stream, grid, block, 0, converted)
}
