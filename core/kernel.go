package core

import (
	"cmp"
	"encoding/binary"
	"errors"
	"math"
	"strings"
	"sync"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
)

// Module is loaded device code.
type Module Handle

// Kernel is a function of a module. It stays good after the module is closed.
type Kernel Handle

// Dim is the size of a grid or of a block. Zero counts as one in Y and Z.
type Dim struct {
	// X is the first extent.
	X int
	// Y is the second.
	Y int
	// Z is the third.
	Z int
}

// ArgKind is what a kernel's argument is.
type ArgKind int32

// The kinds of argument.
const (
	// ArgRead passes a buffer's address under a read guard.
	ArgRead ArgKind = iota + 1
	// ArgWrite passes a buffer's address under a write guard.
	ArgWrite
	// ArgInt passes an integer or an address, in the parameter's width.
	ArgInt
	// ArgFloat passes a float or a double, by the parameter's width.
	ArgFloat
)

// Arg is one argument of a kernel.
type Arg struct {
	// Kind says which of the other fields counts.
	Kind ArgKind
	// Buffer is for reads and writes.
	Buffer Buffer
	// Int is for integers. One of 64 bits without a sign passes as its bits.
	Int int64
	// Float is for floating-point numbers.
	Float float64
}

var (
	modules = newDirectory[Module, moduleRef](moduleKind)
	kernels = newDirectory[Kernel, kernel](kernelKind)
)

// A module is unloaded once it has no handles and its launches are over. The driver may wait for
// other kernels to do that, so it is left to the calls that may block.
type module struct {
	code driver.Module

	mu       sync.Mutex
	users    int // handles, and calls in progress
	launched fence.Set
}

type moduleRef struct {
	owned
	*module
}

type kernel struct {
	moduleRef
	name     string
	function driver.Function
	params   []driver.Param
}

// hold reports whether the module still has a user. If so, the caller must leave it.
func (m *module) hold() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.users > 0 {
		m.users++
	}
	return m.users > 0
}

func (m *module) leave(launched ...fence.Fence) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.users--
	m.launched = m.launched.Union(launched)
}

func (m *module) idle(round fence.Round) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.users == 0 && round.AllPassed(m.launched)
}

// LoadModule loads PTX or a cubin. If it does not compile, the error has the compiler's log.
//
//gpupool:parent p
//gpupool:blocking
func (p Pool) LoadModule(image []byte) (Module, error) {
	l, err := p.enter()
	if err != nil {
		return 0, err
	}
	defer l.leave()
	if len(image) == 0 {
		return 0, fail(ErrInvalidArgument, "the module is empty")
	}
	_ = l.pool.unloadIdleModules() // Trim and Close try again, and report
	code, err := l.pool.device.LoadModule(image)
	if err != nil {
		return 0, classify(err)
	}
	m := &module{code: code, users: 1}
	l.pool.modules.Store(m, nil)
	h, err := modules.put(&moduleRef{owned{l.pool}, m})
	if err != nil {
		m.leave()
	}
	return h, err
}

func (p *pool) unloadIdleModules() (first error) {
	round := fence.NewRound()
	for key := range p.modules.Range {
		m := key.(*module)
		if !m.idle(round) {
			continue
		}
		if _, ours := p.modules.LoadAndDelete(m); ours {
			if err := p.device.UnloadModule(m.code); err != nil {
				p.modules.Store(m, nil)
				first = cmp.Or(first, err)
			}
		}
	}
	return first
}

// Close ends the handle. The code stays loaded while it has kernels or launches.
//
//gpupool:destructor
func (m Module) Close() error {
	state, err := modules.remove(m)
	if state != nil {
		state.leave()
	}
	return err
}

// Kernel finds a function by name.
//
//gpupool:parent m
func (m Module) Kernel(name string) (Kernel, error) {
	state, err := modules.get(m)
	if err != nil {
		return 0, err
	}
	if name == "" || strings.ContainsRune(name, 0) {
		return 0, fail(ErrInvalidArgument, "%q is not a kernel's name", name)
	}
	l, err := state.pool.enter()
	if err != nil {
		return 0, err
	}
	defer l.leave()
	if !state.hold() {
		return 0, modules.refuse(m)
	}
	var h Kernel
	function, params, err := l.pool.device.Function(state.code, name)
	if err == nil {
		h, err = kernels.put(&kernel{*state, strings.Clone(name), function, params})
	}
	if err != nil {
		state.leave()
	}
	return h, classify(err)
}

// Close ends the handle. Launches that are queued still run.
//
//gpupool:destructor
func (k Kernel) Close() error {
	state, err := kernels.remove(k)
	if state != nil {
		state.leave()
	}
	return err
}

// LaunchWith queues the kernel on the stream, with sharedBytes of dynamic shared memory. It
// guards the buffers among args for this one launch. The number and the widths of the arguments
// are checked against the kernel's parameters. A grid with no blocks does nothing.
func (k Kernel) LaunchWith(stream Stream, grid, block Dim, sharedBytes int, args []Arg) error {
	state, err := kernels.get(k)
	if err != nil {
		return err
	}
	shape, err := launchShape(grid, block, sharedBytes)
	if err != nil {
		return err
	}
	if len(args) != len(state.params) {
		return fail(ErrInvalidArgument, "the kernel %s takes %d arguments, not %d", state.name, len(state.params), len(args))
	}
	l, err := state.pool.handle.enterStream(stream)
	if err != nil {
		return err
	}
	g, err := l.begin()
	if err != nil {
		return err
	}
	g.params = g.params[:0]
	for i := 0; i < len(args) && err == nil; i++ {
		if failure, failed := errors.AsType[*Error](g.pass(args[i], state.params[i])); failed {
			err = fail(failure.Code, "argument %d of %s: %s", i+1, state.name, failure.Message)
		}
	}
	if err := g.awaitOrCancel(err); err != nil {
		return err
	}
	if !state.hold() {
		g.cancel()
		return kernels.refuse(k)
	}
	if grid.X > 0 {
		err = l.pool.device.Launch(state.function, shape, g.params, l.stream)
	}
	state.leave(l.line.Next())
	if len(g.claims) == 0 {
		return cmp.Or(classify(err), g.release(lazy|sameCall))
	}
	return cmp.Or(classify(err), g.release(exact|sameCall))
}

func launchShape(grid, block Dim, sharedBytes int) (shape driver.Shape, err error) {
	for _, n := range [...]int{grid.X, grid.Y, grid.Z, block.X - 1, block.Y, block.Z, sharedBytes} {
		if n < 0 || n >= math.MaxInt32 {
			return shape, fail(ErrInvalidArgument, "no launch has grid %v, block %v and %d shared bytes", grid, block, sharedBytes)
		}
	}
	extents := func(d Dim) [3]uint32 { return [3]uint32{uint32(d.X), uint32(max(d.Y, 1)), uint32(max(d.Z, 1))} }
	return driver.Shape{Grid: extents(grid), Block: extents(block), SharedBytes: uint32(sharedBytes)}, nil
}

// pass lays out one argument among the access's parameter bytes.
func (g *access) pass(arg Arg, param driver.Param) error {
	value, fits := uint64(arg.Int), param.Bytes == 8
	switch arg.Kind {
	case ArgRead, ArgWrite:
		found, err := g.claim(arg.Buffer, intent{write: arg.Kind == ArgWrite})
		if err != nil {
			return err
		}
		value = found.addr
	case ArgInt:
		if width := 8 * param.Bytes; width > 0 && width < 64 {
			fits = arg.Int >= -1<<(width-1) && arg.Int < 1<<width
		}
	case ArgFloat:
		if value = math.Float64bits(arg.Float); param.Bytes == 4 {
			value, fits = uint64(math.Float32bits(float32(arg.Float))), true
		}
	default:
		return fail(ErrInvalidArgument, "%d is no kind of argument", arg.Kind)
	}
	if !fits {
		return fail(ErrInvalidArgument, "it does not fit a parameter of %d bytes", param.Bytes)
	}
	g.params = append(g.params, make([]byte, param.Offset-len(g.params))...)
	g.params = binary.LittleEndian.AppendUint64(g.params, value)[:param.Offset+param.Bytes]
	return nil
}
