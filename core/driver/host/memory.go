package host

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gpupool/gpupool/core/driver"
)

// createdBytes is the size of the pages and whole allocations of all devices.
var createdBytes atomic.Uint64

// pinnedSizes maps the address of each pinned allocation, of any device, to its size.
var pinnedSizes sync.Map

// pageFile holds all pages of a device in one sparse file, so that they cost one descriptor, and
// no RAM until they are touched. Offsets are never reused: a released page leaves a hole.
type pageFile struct {
	fd         int
	totalBytes uint64
	virtual    bool
	wholeSizes sync.Map // by address

	mu       sync.Mutex
	end      uint64
	pages    map[driver.Page]*page
	mappings map[uint64]*page
}

// page lives until it has been released and its last mapping is gone.
type page struct {
	offset, bytes uint64
	refs          int
}

func newPageFile(totalBytes uint64, virtual bool) (*pageFile, error) {
	fd, err := unix.MemfdCreate("gpupool", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, systemError("memfd_create", err)
	}
	return &pageFile{
		fd: fd, totalBytes: totalBytes, virtual: virtual,
		pages: map[driver.Page]*page{}, mappings: map[uint64]*page{},
	}, nil
}

func (f *pageFile) close() error { return systemError("close", unix.Close(f.fd)) }

func (f *pageFile) FreeBytes() (uint64, error) {
	return f.totalBytes - min(createdBytes.Load(), f.totalBytes), nil
}

func (f *pageFile) Reserve(bytes, align uint64) (uint64, error) {
	if !f.virtual {
		return 0, driver.ErrVirtualMemoryOff
	}
	align = max(align, granularity)
	if bytes+align < bytes {
		return 0, systemError("mmap", unix.ENOMEM)
	}
	start, err := mmap(0, bytes+align, unix.PROT_NONE, inaccessible, -1, 0)
	if err != nil {
		return 0, err
	}
	addr := (start + align - 1) &^ (align - 1)
	return addr, errors.Join(munmap(start, addr-start), munmap(addr+bytes, start+align-addr))
}

func (*pageFile) Unreserve(addr, bytes uint64) error { return munmap(addr, bytes) }

// charge counts bytes against the machine's memory, if they fit.
func (f *pageFile) charge(bytes uint64) bool {
	if bytes > f.totalBytes {
		return false
	}
	if createdBytes.Add(bytes) > f.totalBytes {
		createdBytes.Add(-bytes)
		return false
	}
	return true
}

func (f *pageFile) CreatePage(bytes uint64) (driver.Page, error) {
	if !f.virtual {
		return 0, driver.ErrVirtualMemoryOff
	}
	if !f.charge(bytes) {
		return 0, driver.ErrOutOfMemory
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := unix.Ftruncate(f.fd, int64(f.end+bytes)); err != nil {
		createdBytes.Add(-bytes)
		return 0, systemError("ftruncate", err)
	}
	handle := driver.Page(f.end + 1)
	f.pages[handle] = &page{offset: f.end, bytes: bytes, refs: 1}
	f.end += bytes
	return handle, nil
}

func (f *pageFile) ReleasePage(handle driver.Page) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	p := f.pages[handle]
	if p == nil {
		return fmt.Errorf("there is no page %#x to release", handle)
	}
	delete(f.pages, handle)
	return f.unref(p)
}

func (f *pageFile) Map(addr, bytes uint64, handle driver.Page) error {
	if !f.virtual {
		return driver.ErrVirtualMemoryOff
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	p := f.pages[handle]
	if p == nil || p.bytes != bytes {
		return fmt.Errorf("there is no page %#x of %d bytes to map", handle, bytes)
	}
	if f.mappings[addr] != nil {
		return fmt.Errorf("address %#x is already mapped", addr)
	}
	if _, err := mmap(addr, bytes, readWrite, unix.MAP_SHARED|unix.MAP_FIXED, f.fd, p.offset); err != nil {
		return err
	}
	p.refs++
	f.mappings[addr] = p
	return nil
}

func (f *pageFile) Unmap(addr, bytes uint64) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	p := f.mappings[addr]
	if p == nil || p.bytes != bytes {
		return fmt.Errorf("there is no mapping of %d bytes at %#x", bytes, addr)
	}
	if _, err := mmap(addr, bytes, unix.PROT_NONE, inaccessible|unix.MAP_FIXED, -1, 0); err != nil {
		return err
	}
	delete(f.mappings, addr)
	return f.unref(p)
}

func (f *pageFile) unref(p *page) error {
	if p.refs--; p.refs > 0 {
		return nil
	}
	createdBytes.Add(-p.bytes)
	const punchHole = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
	return systemError("fallocate", unix.Fallocate(f.fd, punchHole, int64(p.offset), int64(p.bytes)))
}

// AllocWhole maps shared memory, so that a forked child sees what it would see of pages.
func (f *pageFile) AllocWhole(bytes uint64) (uint64, error) {
	if !f.charge(bytes) {
		return 0, driver.ErrOutOfMemory
	}
	addr, err := mmap(0, bytes, readWrite, unix.MAP_SHARED|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE, -1, 0)
	if err != nil {
		createdBytes.Add(-bytes)
		return 0, err
	}
	f.wholeSizes.Store(addr, bytes)
	return addr, nil
}

func (f *pageFile) FreeWhole(addr uint64) error {
	bytes, ok := f.wholeSizes.LoadAndDelete(addr)
	if !ok {
		return fmt.Errorf("there is no whole allocation at %#x", addr)
	}
	createdBytes.Add(-bytes.(uint64))
	return munmap(addr, bytes.(uint64))
}

func (f *pageFile) AllocPinned(bytes uint64) (uint64, error) {
	if bytes > f.totalBytes {
		return 0, driver.ErrOutOfMemory
	}
	addr, err := mmap(0, bytes, readWrite, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS, -1, 0)
	if err == nil {
		pinnedSizes.Store(addr, bytes)
	}
	return addr, err
}

func (*pageFile) FreePinned(addr uint64) error {
	bytes, ok := pinnedSizes.LoadAndDelete(addr)
	if !ok {
		return fmt.Errorf("there is no pinned allocation at %#x", addr)
	}
	return munmap(addr, bytes.(uint64))
}

const (
	readWrite    = unix.PROT_READ | unix.PROT_WRITE
	inaccessible = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE
)

func mmap(addr, bytes uint64, protection, flags, fd int, offset uint64) (uint64, error) {
	p, err := unix.MmapPtr(fd, int64(offset), pointer(addr), uintptr(bytes), protection, flags)
	if err != nil {
		return 0, systemError("mmap", err)
	}
	return uint64(uintptr(p)), nil
}

func munmap(addr, bytes uint64) error {
	if bytes == 0 {
		return nil
	}
	return systemError("munmap", unix.MunmapPtr(pointer(addr), uintptr(bytes)))
}

// pointer is sound because an address of this driver lies outside Go's heap, or is pinned.
func pointer(addr uint64) unsafe.Pointer { return unsafe.Add(nil, addr) }

func systemError(call string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, unix.ENOMEM):
		return fmt.Errorf("%s: %w", call, driver.ErrOutOfMemory)
	default:
		return fmt.Errorf("%s: %w", call, err)
	}
}
