package cuda

import (
	"unsafe"

	"github.com/gpupool/gpupool/core/driver"
)

func (d *device) Copy(dst, src, bytes uint64, s driver.Stream) error {
	// Outside a capture, CUDA would block the caller until it had copied from host to host.
	if pinned.holds(dst) && pinned.holds(src) {
		capture, err := d.Capture(s)
		if err != nil {
			return err
		}
		if capture == 0 {
			return d.Enqueue(s, func() {
				copy(unsafe.Slice(foreignBytes(dst), bytes), unsafe.Slice(foreignBytes(src), bytes))
			})
		}
	}
	if opened.apart.Load() {
		if made, err := d.copyApart(dst, src, bytes, s); made {
			return err
		}
	}
	// With no context current, or ours, the stream says all. Only another one is known to be refused.
	args := [...]uintptr{uintptr(dst), uintptr(src), uintptr(bytes), uintptr(s)}
	if needsOf(s) == nothing && cuMemcpyAsync.call(args[:]...) == success {
		return nil
	}
	return d.call(cuMemcpyAsync, args[:]...)
}

func (d *device) Fill(dst uint64, pattern uint32, width, count uint64, s driver.Stream) error {
	memset := cuMemsetD32Async
	switch width {
	case 1:
		memset, pattern = cuMemsetD8Async, pattern&0xff
	case 2:
		memset, pattern = cuMemsetD16Async, pattern&0xffff
	}
	return d.call(memset, uintptr(dst), uintptr(pattern), uintptr(count), uintptr(s))
}

func (d *device) Enqueue(s driver.Stream, fn func()) error {
	ticket := callbacks.add(fn)
	err := d.call(cuLaunchHostFunc, uintptr(s), callbackEntry(), ticket)
	if err != nil {
		callbacks.take(ticket)
	}
	return err
}
