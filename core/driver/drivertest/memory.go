package drivertest

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"slices"

	"github.com/gpupool/gpupool/core/driver"
)

var memoryScenarios = []scenario{
	{"Info", describesItself},
	{"ReservationsAreAligned", reservationsAreAligned},
	{"CopiesCrossPages", copiesCrossPages},
	{"FillWidths", fillWidths},
	{"PageMovesUnderPendingWork", pageMovesUnderPendingWork},
	{"OutOfMemory", runsOutOfMemory},
	{"PagesAreRefusedByName", pagesAreRefusedByName},
	{"WholeAllocations", wholeAllocations},
	{"WholeAllocationsOfTwoDevices", wholeAllocationsOfTwoDevices},
	{"PageableCopies", pageableCopies},
	{"PinnedMemory", pinnedMemory},
	{"PinnedCopyDoesNotBlock", pinnedCopyDoesNotBlock},
}

func repeated(value byte, count int) []byte { return bytes.Repeat([]byte{value}, count) }

func describesItself(r *rig) {
	info := r.d.Info()
	r.t.Logf("%+v", info)
	r.NotEmpty(info.Driver)
	r.NotEmpty(info.Name)
	r.NotZero(info.Context)
	r.Equal(1, bits.OnesCount64(info.Granularity))
	r.Equal(info.ForeignStreams, r.user != nil)
	free := must(r.d.FreeBytes())(r)
	r.Positive(free)
	r.LessOrEqual(free, info.TotalBytes)
	r.NoError(r.d.Fault())
}

func reservationsAreAligned(r *rig) {
	r.needVirtualMemory()
	r.Zero(r.reserve(1) % r.granule)
	const align, large = 1 << 30, 1 << 38
	addr := must(r.d.Reserve(large, align))(r)
	r.Zero(addr % align)
	r.NoError(r.d.Unreserve(addr, large))
}

func copiesCrossPages(r *rig) {
	first, second, s := r.memory(2), r.memory(2), r.stream()
	size := r.granule + 3
	host, view := r.pinned(size)
	for i := range view {
		view[i] = byte(i % 251)
	}
	r.NoError(r.d.Copy(first+1, host, size, s))
	r.NoError(r.d.Copy(second+77, first+1, size, s))
	r.True(bytes.Equal(view, r.download(second+77, size, s)))
}

func fillWidths(r *rig) {
	// The fills cross from one page to the next.
	addr, s := r.memory(2)+r.granule-8, r.stream()
	for width, element := range map[uint64][]byte{
		1: {0x44},
		2: binary.NativeEndian.AppendUint16(nil, 0x3344),
		4: binary.NativeEndian.AppendUint32(nil, 0x11223344),
	} {
		r.fill(addr, 0, 16*width, s)
		r.NoError(r.d.Fill(addr+width, 0x11223344, width, 11, s))
		want := slices.Concat(make([]byte, width), bytes.Repeat(element, 11), make([]byte, 4*width))
		r.Equal(want, r.download(addr, 16*width, s), "width %d", width)
	}
}

// No memory call waits for the stalled stream.
func pageMovesUnderPendingWork(r *rig) {
	r.needVirtualMemory()
	old, page, s := r.reserve(3), r.page(), r.stream()
	moved, spare := old+r.granule, old+2*r.granule
	r.NoError(r.d.Map(old, r.granule, page))
	resume := r.stall(s)
	r.fill(old, 7, 64, s)
	r.mapAt(moved, page)
	r.fill(moved+32, 8, 32, s)

	other := must(r.d.CreatePage(r.granule))(r)
	r.NoError(r.d.Map(spare, r.granule, other))
	r.NoError(r.d.Unmap(spare, r.granule))
	r.NoError(r.d.ReleasePage(other))

	resume()
	r.NoError(r.d.SynchronizeStream(s))
	r.NoError(r.d.Unmap(old, r.granule))
	r.mapAt(old, r.page())
	r.fill(old, 9, 64, s)
	r.Equal(slices.Concat(repeated(7, 32), repeated(8, 32)), r.download(moved, 64, s))
}

func runsOutOfMemory(r *rig) {
	tooMuch := (r.d.Info().TotalBytes/r.granule + 1) * r.granule
	_, err := r.d.AllocWhole(tooMuch)
	r.ErrorIs(err, driver.ErrOutOfMemory)
	if r.d.Info().VirtualMemory {
		_, err = r.d.CreatePage(tooMuch)
		r.ErrorIs(err, driver.ErrOutOfMemory)
	}
	r.NoError(r.d.Fault())
	r.NotZero(r.memory(1))
}

func pagesAreRefusedByName(r *rig) {
	if r.d.Info().VirtualMemory {
		r.t.Skip("the device has virtual memory")
	}
	_, reserveErr := r.d.Reserve(r.granule, 0)
	_, createErr := r.d.CreatePage(r.granule)
	for _, err := range []error{reserveErr, createErr, r.d.Map(r.granule, r.granule, 1)} {
		r.ErrorIs(err, driver.ErrUnsupported)
		r.ErrorContains(err, "virtual memory management")
	}
}

// Allocating does not wait for the stalled stream.
func wholeAllocations(r *rig) {
	s := r.stream()
	resume := r.stall(s)
	sizes := []uint64{1, 100, 513, r.granule, 3*r.granule + 1}
	var addrs []uint64
	for _, size := range sizes {
		addrs = append(addrs, r.whole(size))
	}
	resume()
	for i, addr := range addrs {
		r.Zero(addr % 512)
		r.fill(addr, byte(i), sizes[i], s)
	}
	for i, addr := range addrs {
		r.True(bytes.Equal(repeated(byte(i), int(sizes[i])), r.download(addr, sizes[i], s)), "%d bytes", sizes[i])
	}
}

func wholeAllocationsOfTwoDevices(r *rig) {
	here := r.whole(64) // which is there before the other device is opened
	other := newRig(r.t, r.open, 1)
	s, got := other.stream(), make([]byte, 64)
	r.NoError(other.d.CopyFromHost(here, repeated(1, 64), s))
	r.Equal(repeated(1, 64), other.download(here, 64, s))

	for i, there := range []uint64{other.whole(64), other.memory(1)} {
		other.fill(there, byte(2+i), 64, s)
		r.NoError(other.d.Copy(here, there, 64, s))
		r.NoError(other.d.CopyToHost(got, here, s))
		r.Equal(repeated(byte(2+i), 64), got)
	}
}

// The copies keep their place in the stream, and do not wait for the stalled one.
func pageableCopies(r *rig) {
	size := r.granule + 3
	addr, s := r.memory(2)+1, r.stream()
	_, pinned := r.pinned(size)
	r.stall(r.stream())
	for _, host := range [][]byte{make([]byte, size), pinned} {
		copy(host, repeated(2, len(host)))
		r.fill(addr, 1, size, s)
		r.NoError(r.d.CopyFromHost(addr, host, s))
		clear(host)
		r.fill(addr, 3, 5, s)
		r.NoError(r.d.CopyToHost(host, addr, s))
		r.True(bytes.Equal(slices.Concat(repeated(3, 5), repeated(2, len(host)-5)), host))
	}
	r.NoError(r.d.CopyFromHost(addr, nil, s))
	r.NoError(r.d.CopyToHost(nil, addr, s))
}

func pinnedMemory(r *rig) {
	s := r.stream()
	for _, size := range []uint64{1, 100, 4096, 5000, 2<<20 - 1, 2 << 20, 3<<20 + 1, 9<<20 + 1} {
		addr, view := r.pinned(size)
		r.Zero(addr%4096, "%d bytes", size)
		r.fill(addr, 5, size, s)
		r.NoError(r.d.SynchronizeStream(s))
		r.True(bytes.Equal(repeated(5, len(view)), view), "%d bytes", size)
	}
	_, err := r.d.AllocPinned(1 << 50)
	r.ErrorIs(err, driver.ErrOutOfMemory)
}

func pinnedCopyDoesNotBlock(r *rig) {
	src, _ := r.pinned(64)
	dst, view := r.pinned(64)
	s := r.stream()
	resume := r.stall(s)
	r.fill(src, 3, 64, s)
	r.NoError(r.d.Copy(dst, src, 64, s))
	resume()
	r.NoError(r.d.SynchronizeStream(s))
	r.Equal(repeated(3, 64), view)
}
