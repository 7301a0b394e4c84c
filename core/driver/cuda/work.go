package cuda

import (
	"errors"
	"runtime"
	"unsafe"

	"github.com/gpupool/gpupool/core/driver"
)

func (d *device) Copy(dst, src, bytes uint64, s driver.Stream) error {
	to, toPinned := pinned.find(dst)
	from, fromPinned := pinned.find(src)
	// Outside a capture, CUDA would block the caller until it had copied from host to host.
	if toPinned && fromPinned {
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
	// With no context current, or ours, the stream says all for the simplest copies. CUDA refuses some others
	// without ours, and compute-sanitizer would report that as the program's error.
	simple := to.mapping == nil && from.mapping == nil && d.onOnePage(dst, bytes) && d.onOnePage(src, bytes)
	args := [...]uintptr{uintptr(dst), uintptr(src), uintptr(bytes), uintptr(s)}
	if simple && needsOf(s) == nothing && cuMemcpyAsync.call(args[:]...) == success {
		return nil
	}
	return d.call(cuMemcpyAsync, args[:]...)
}

func (d *device) onOnePage(addr, bytes uint64) bool {
	return addr%d.info.Granularity+bytes <= d.info.Granularity
}

func (d *device) CopyFromHost(dst uint64, src []byte, s driver.Stream) error {
	return d.copyPageable(dst, src, true, s)
}

func (d *device) CopyToHost(dst []byte, src uint64, s driver.Stream) error {
	return d.copyPageable(src, dst, false, s)
}

// copyPageable always waits for the copy. CUDA may return before it has finished with the slice,
// if that happens to be pinned or the device can read pageable memory.
func (d *device) copyPageable(addr uint64, host []byte, fromHost bool, s driver.Stream) error {
	if len(host) == 0 {
		return nil
	}
	if opened.apart.Load() {
		if owner, reaches := d.ownerOf(addr); !reaches {
			return d.relayPageable(owner, addr, host, fromHost, s)
		}
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	dst, src := pin(&pinner, &host[0]), uintptr(addr)
	if fromHost {
		dst, src = src, dst
	}
	// CUDA waits inside a pageable copy, which a capture on another stream allows only in relaxed mode.
	if err := d.check(cuMemcpyAsync, d.try(cuMemcpyAsync, both, dst, src, uintptr(len(host)), uintptr(s))); err != nil {
		return err
	}
	return d.SynchronizeStream(s)
}

// relayPageable has the device that owns addr make the copy, after the work on one of d's streams.
func (d *device) relayPageable(owner *device, addr uint64, host []byte, fromHost bool, s driver.Stream) error {
	relay, err := owner.CreateStream()
	if err != nil {
		return err
	}
	if err = d.passOn(s, owner, relay); err == nil {
		err = owner.copyPageable(addr, host, fromHost, relay)
	}
	return errors.Join(err, owner.DestroyStream(relay))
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
