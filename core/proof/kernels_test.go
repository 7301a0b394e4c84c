package proof

import (
	_ "embed"
	"encoding/binary"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/driver"
)

//go:embed testdata/kernels.ptx
var ptx []byte

// A kernel is one of those in the PTX, which all have the same parameters.
type kernel int

const (
	paint kernel = iota
	check
)

var kernelNames = []string{paint: "paint", check: "check"}

type kernelParams struct {
	Data, Offset, Report      uint64
	Words, Base, Step, Cycles uint32
}

var paramLayout = []driver.Param{
	{Offset: 0, Bytes: 8}, {Offset: 8, Bytes: 8}, {Offset: 16, Bytes: 8},
	{Offset: 24, Bytes: 4}, {Offset: 28, Bytes: 4}, {Offset: 32, Bytes: 4}, {Offset: 36, Bytes: 4},
}

const blockThreads = 256

func gridBlocks(r run) int { return min(r.words()/blockThreads+1, 128) }

// emulator gives the kernels to a driver that has none, by running them on the host.
type emulator struct {
	driver.Device
	// queue has the stream run body on a range of memory.
	queue   func(s driver.Stream, addr, bytes uint64, write bool, body func([]byte)) error
	wrong   *atomic.Pointer[mismatch]
	modules atomic.Uintptr
}

// An emulated function is its module plus its kernel.
const moduleStep = 1 << 4

func (e *emulator) LoadModule([]byte) (driver.Module, error) {
	return driver.Module(e.modules.Add(moduleStep)), nil
}

func (*emulator) UnloadModule(driver.Module) error { return nil }

func (*emulator) Function(m driver.Module, name string) (driver.Function, []driver.Param, error) {
	i := slices.Index(kernelNames, name)
	if i < 0 {
		return 0, nil, fmt.Errorf("there is no kernel %q", name)
	}
	return driver.Function(m) + driver.Function(i), paramLayout, nil
}

func (e *emulator) Launch(f driver.Function, _ driver.Shape, params []byte, s driver.Stream) error {
	var p kernelParams
	if _, err := binary.Decode(params, binary.LittleEndian, &p); err != nil {
		return err
	}
	addr, r := p.Data+p.Offset, run{0, int(p.Words), p.Base, p.Step}
	if kernel(f%moduleStep) == paint {
		return e.queue(s, addr, uint64(r.bytes()), true, r.encode)
	}
	return e.queue(s, addr, uint64(r.bytes()), false, func(data []byte) {
		if wrong := r.compare(addr, data); wrong != (mismatch{}) {
			e.wrong.CompareAndSwap(nil, &wrong)
		}
	})
}
