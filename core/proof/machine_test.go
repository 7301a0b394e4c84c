package proof

import (
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/drivertest"
	"github.com/gpupool/gpupool/core/driver/sim"
)

// A device is a pool, with the means to use its memory behind its back.
type device struct {
	pool  core.Pool
	watch *poolWatch
	// tight says that the pool may run out of memory.
	tight   bool
	kernels []core.Kernel
	// spare is a block that the pressure handler frees.
	spare core.Ptr

	// own is the test's way to the pool's context.
	own       driver.Device
	functions []driver.Function
	// report is where check leaves a mismatch on CUDA, and wrong is where it does elsewhere.
	report uint64
	wrong  atomic.Pointer[mismatch]
	// user is nil on the host, which has no foreign streams and no graphs.
	user drivertest.User
	// sim is nil on a real device.
	sim *sim.User
	// aside is a stream for the host's accesses to a real device.
	aside driver.Stream
}

// patience is how long a test waits for what is sure to happen soon.
const patience = 20 * time.Second

// A poolWatch tells which stream a pool made last, and when it has let go of its device.
type poolWatch struct {
	driver.Device
	newest atomic.Uintptr
	closed atomic.Bool
}

func (p *poolWatch) CreateStream() (driver.Stream, error) {
	s, err := p.Device.CreateStream()
	p.newest.Store(uintptr(s))
	return s, err
}

func (p *poolWatch) Close() error {
	defer p.closed.Store(true)
	return p.Device.Close()
}

func (d *device) openPool(pools driver.Device, options core.PoolOptions) (err error) {
	d.watch, d.kernels, d.spare = &poolWatch{Device: pools}, nil, 0
	d.pool, err = core.OpenDriver(d.watch, options)
	return err
}

// awaitClosed reports whether the closed pool goes, as one that outlives Close does in the
// background. m is the simulator, if there is one, which makes no progress unless it is called.
func (d *device) awaitClosed(m *sim.Machine) bool {
	for start := time.Now(); !d.watch.closed.Load() && time.Since(start) < patience; runtime.Gosched() {
		if m != nil {
			if m.Drain(); m.Err() != nil {
				break
			}
		}
	}
	return d.watch.closed.Load()
}

// loadKernels loads the test's own copy of the kernels.
func (d *device) loadKernels() (driver.Module, error) {
	module, err := d.own.LoadModule(ptx)
	for i := 0; i < len(kernelNames) && err == nil; i++ {
		var f driver.Function
		f, _, err = d.own.Function(module, kernelNames[i])
		d.functions = append(d.functions, f)
	}
	return module, err
}

func (d *device) launch(k kernel, s driver.Stream, addr uint64, r run, cycles int) error {
	params, err := binary.Append(nil, binary.LittleEndian,
		kernelParams{addr, r.offset(), d.report, uint32(r.words()), r.base, r.step, uint32(cycles)})
	if err != nil {
		return err
	}
	shape := driver.Shape{Grid: [3]uint32{uint32(gridBlocks(r)), 1, 1}, Block: [3]uint32{blockThreads, 1, 1}}
	return d.own.Launch(d.functions[k], shape, params, s)
}

// now does what a kernel would, and is done when it returns.
func (d *device) now(k kernel, addr uint64, r run, pinned bool) error {
	if d.sim == nil && !pinned {
		return errors.Join(d.launch(k, d.aside, addr, r, 0), d.own.SynchronizeStream(d.aside))
	}
	addr += r.offset()
	var data []byte
	if d.sim == nil {
		data = drivertest.Bytes(addr, uint64(r.bytes()))
	} else {
		data = make([]byte, r.bytes())
	}
	if k == paint {
		if r.encode(data); d.sim != nil {
			return d.sim.WriteNow(addr, data)
		}
		return nil
	}
	if d.sim != nil {
		if err := d.sim.ReadNow(addr, data); err != nil {
			return err
		}
	}
	return r.compare(addr, data).err()
}

// order makes one stream wait for another without the pool, as a program must to fork a capture.
func (d *device) order(first, then driver.Stream) error {
	event, err := d.own.CreateEvent()
	if err != nil {
		return err
	}
	return errors.Join(d.own.Record(event, first), d.own.Wait(then, event), d.own.DestroyEvent(event))
}

// verdict reports a wrong word that a kernel has found so far.
func (d *device) verdict() error {
	if wrong := d.wrong.Load(); wrong != nil {
		return wrong.err()
	}
	if d.user == nil || d.sim != nil {
		return nil
	}
	report, order := drivertest.Bytes(d.report, reportBytes), binary.LittleEndian
	return mismatch{order.Uint64(report), order.Uint32(report[8:]), order.Uint32(report[12:])}.err()
}

func (m mismatch) err() error {
	if m == (mismatch{}) {
		return nil
	}
	return fmt.Errorf("wrong contents: the word at %#x is %#x, not %#x", m.addr, m.found, m.wanted)
}
