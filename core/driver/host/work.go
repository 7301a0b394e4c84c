package host

import (
	"encoding/binary"
	"fmt"
	"runtime/debug"
	"unsafe"

	"github.com/gpupool/gpupool/core/driver"
)

type operationKind uint8

const (
	waitOp operationKind = iota
	callOp
	copyOp
	fillOp
)

// operation is a union rather than a closure, so that queueing one allocates nothing.
type operation struct {
	kind            operationKind
	pattern         [4]byte
	dst, src, bytes uint64
	after           point
	fn              func()
}

func (d *device) Copy(dst, src, bytes uint64, s driver.Stream) error {
	return d.queue(s, operation{kind: copyOp, dst: dst, src: src, bytes: bytes})
}

func (d *device) CopyFromHost(dst uint64, src []byte, s driver.Stream) error {
	return d.runAndWait(s, dst, len(src), func() { copy(view(dst, uint64(len(src))), src) })
}

func (d *device) CopyToHost(dst []byte, src uint64, s driver.Stream) error {
	return d.runAndWait(s, src, len(dst), func() { copy(dst, view(src, uint64(len(dst)))) })
}

// runAndWait is for copies of Go's own memory, which must not be named by its address.
func (d *device) runAndWait(s driver.Stream, addr uint64, bytes int, fn func()) error {
	if err := d.queue(s, operation{kind: copyOp, dst: addr, bytes: uint64(bytes), fn: fn}); err != nil {
		return err
	}
	return d.SynchronizeStream(s)
}

func (d *device) Fill(dst uint64, pattern uint32, width, count uint64, s driver.Stream) error {
	op := operation{kind: fillOp, dst: dst, bytes: width * count}
	switch width {
	case 1:
		pattern = uint32(uint8(pattern)) * 0x01010101
	case 2:
		pattern = uint32(uint16(pattern)) * 0x00010001
	}
	binary.NativeEndian.PutUint32(op.pattern[:], pattern)
	return d.queue(s, op)
}

func (d *device) Enqueue(s driver.Stream, fn func()) error {
	return d.queue(s, operation{kind: callOp, fn: fn})
}

func (d *device) queue(s driver.Stream, op operation) error {
	if err := d.Fault(); err != nil {
		return err
	}
	d.stream(s).push(op)
	return nil
}

func (d *device) run(op *operation) {
	if d.Fault() != nil {
		return
	}
	switch op.kind {
	case waitOp:
		op.after.await()
	case callOp:
		op.fn()
	case copyOp, fillOp:
		d.write(op)
	}
}

// write turns an access to an unmapped address into a sticky error, as a device does.
func (d *device) write(op *operation) {
	debug.SetPanicOnFault(true)
	defer func() {
		debug.SetPanicOnFault(false)
		if cause := recover(); cause != nil {
			err := fmt.Errorf("illegal address in a copy or fill of %d bytes at %#x: %v", op.bytes, op.dst, cause)
			d.fault.CompareAndSwap(nil, &err)
		}
	}()
	if op.fn != nil {
		op.fn()
		return
	}
	dst := view(op.dst, op.bytes)
	if op.kind == copyOp {
		copy(dst, view(op.src, op.bytes))
		return
	}
	for filled := copy(dst, op.pattern[:]); filled < len(dst); {
		filled += copy(dst[filled:], dst[:filled])
	}
}

func view(addr, bytes uint64) []byte { return unsafe.Slice((*byte)(pointer(addr)), bytes) }
