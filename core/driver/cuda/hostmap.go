package cuda

import (
	"errors"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// Most of cuMemHostAlloc's time goes into clearing small pages on one thread. It is several times
// quicker to get huge pages on many threads, and have CUDA register them.
//
// The mapping is shared, as cuMemHostAlloc's is. A fork would copy private memory that is
// registered, all of it and at once, and data loaders fork.

const (
	hugePageBytes = 2 << 20
	// mostFillers is about as many threads as can clear memory before its bandwidth runs out.
	mostFillers = 16
)

// mapShared returns memory whose pages are present, and huge where the system has such pages.
func mapShared(bytes uint64) ([]byte, error) {
	memory, err := mapAligned(bytes)
	if err != nil {
		return nil, err
	}
	fillers := min(runtime.GOMAXPROCS(0), mostFillers)
	share := (len(memory)/fillers/hugePageBytes + 1) * hugePageBytes
	var group errgroup.Group
	for from := 0; from < len(memory); from += share {
		group.Go(func() error { return populate(memory[from:min(from+share, len(memory))]) })
	}
	if err := group.Wait(); err != nil {
		return nil, errors.Join(err, unmap(memory))
	}
	return memory, nil
}

// mapAligned begins the mapping on a huge page, without which shared memory gets none.
func mapAligned(bytes uint64) ([]byte, error) {
	page := uintptr(os.Getpagesize())
	size := (uintptr(bytes) + page - 1) &^ (page - 1)
	start, err := unix.MmapPtr(-1, 0, nil, size+hugePageBytes, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	all, skip := unsafe.Slice((*byte)(start), size+hugePageBytes), -uintptr(start)%hugePageBytes
	_, err = unix.MmapPtr(-1, 0, unsafe.Pointer(&all[skip]), size,
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS|unix.MAP_FIXED)
	if err != nil {
		return nil, errors.Join(os.NewSyscallError("mmap", err), unmap(all))
	}
	_, _ = unmap(all[:skip]), unmap(all[skip+size:]) // a failure costs only addresses
	return all[skip:][:size], nil
}

// populate takes memory that begins on a huge page.
func populate(memory []byte) error {
	// Systems mostly give shared memory no huge pages when it is touched. From Linux 6.1,
	// MADV_COLLAPSE does, in each range that has a page already.
	for i := 0; i < len(memory); i += hugePageBytes {
		memory[i] = 0
	}
	_ = unix.Madvise(memory, unix.MADV_COLLAPSE) // what it leaves out gets small pages
	err := unix.Madvise(memory, unix.MADV_POPULATE_WRITE)
	if !errors.Is(err, unix.EINVAL) {
		return os.NewSyscallError("madvise", err)
	}
	for i, page := 0, os.Getpagesize(); i < len(memory); i += page { // before Linux 5.14
		memory[i] = 0
	}
	return nil
}

func unmap(memory []byte) error {
	if len(memory) == 0 {
		return nil
	}
	return os.NewSyscallError("munmap", unix.MunmapPtr(unsafe.Pointer(&memory[0]), uintptr(len(memory))))
}
