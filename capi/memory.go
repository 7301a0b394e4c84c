package main

// #include <stdlib.h>
import "C"

import (
	"math"
	"slices"
	"unicode/utf8"
	"unsafe"
)

// Lengths beyond these are taken for mistakes, such as a negative number or an unset variable.
const (
	maxBytes       = 1 << 47 // all of a process's address space
	maxElements    = math.MaxInt32
	maxStructBytes = 1 << 14
)

// sizeBytes is the width of struct_size. Every struct that has one is a multiple of it.
const sizeBytes = unsafe.Sizeof(uintptr(0))

// Arrays and plain structs are shared with C as they are, which needs Go's int to be an int64_t.
var _ [8]byte = [unsafe.Sizeof(int(0))]byte{}

// viewSlice points view at the caller's array.
func viewSlice[T any](view *[]T, data unsafe.Pointer, length uintptr, name string) error {
	var element T
	switch {
	case length == 0:
		return nil
	case data == nil:
		return invalid("%s is NULL, but %s_len is %d", name, name, length)
	case length > maxBytes || length > maxElements && unsafe.Sizeof(element) > 1:
		return invalid("%s_len is %d, which is too long for an array", name, length)
	}
	*view = unsafe.Slice((*T)(data), length)
	return nil
}

// checkSize checks the struct_size that begins the caller's struct.
func checkSize(theirs unsafe.Pointer, name string) error {
	if theirs == nil {
		return isNull(name)
	}
	if size := *(*uintptr)(theirs); size == 0 || size%sizeBytes != 0 || size > maxStructBytes {
		return invalid("%s->struct_size is %d: set it to the size of the struct", name, size)
	}
	return nil
}

// readOptions copies the caller's options, which may come from an older or a newer header.
func readOptions[T any](ours *T, theirs unsafe.Pointer, name string) error {
	if theirs == nil {
		return nil
	}
	if err := checkSize(theirs, name); err != nil {
		return err
	}
	given := theirFields(theirs)
	unknown := given[copy(ourFields(ours), given):]
	if slices.ContainsFunc(unknown, func(b byte) bool { return b != 0 }) {
		return invalid("%s sets a field that this version of gpupool does not have", name)
	}
	return nil
}

// writeResult fills as much as the caller's struct holds, with zero for fields unknown here.
func writeResult[T any](theirs unsafe.Pointer, ours *T) {
	wanted := theirFields(theirs)
	clear(wanted[copy(wanted, ourFields(ours)):])
}

func theirFields(p unsafe.Pointer) []byte {
	return unsafe.Slice((*byte)(p), *(*uintptr)(p))[sizeBytes:]
}

func ourFields[T any](p *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p))[sizeBytes:]
}

// setText fills a zeroed field, cutting text between characters to leave room for the NUL.
func setText(field []byte, text string) {
	n := min(len(text), len(field)-1)
	for n > 0 && n < len(text) && !utf8.RuneStart(text[n]) {
		n--
	}
	copy(field, text[:n])
}

func goString(p unsafe.Pointer) string { return C.GoString((*C.char)(p)) }

// cString copies a result for gpupool_string_free to free.
func cString(s string) unsafe.Pointer { return unsafe.Pointer(C.CString(s)) }
