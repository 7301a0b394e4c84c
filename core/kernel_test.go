package core_test

import (
	_ "embed"
	"math"
	"slices"
	"testing"

	"github.com/gpupool/gpupool/core"
)

//go:embed testdata/kernels.ptx
var kernelsPTX []byte

var one, warp = core.Dim{X: 1}, core.Dim{X: 32}

func (r *rig) kernel(p core.Pool, name string) core.Kernel {
	r.t.Helper()
	module := must(p.LoadModule(kernelsPTX))(r)
	k := must(module.Kernel(name))(r)
	r.NoError(module.Close())
	return k
}

// warmAxpy has been launched once, since a first launch may wait for a stalled stream.
func (r *rig) warmAxpy(s core.Stream) core.Kernel {
	axpy := r.kernel(r.pool, "axpy")
	r.NoError(axpy.Launch(s, one, warp, core.Ptr(0), core.Ptr(0), 0.0, 0))
	r.NoError(s.Synchronize())
	return axpy
}

func (r *rig) floats(p core.Pool, s core.Stream, values ...float32) core.Array[float32] {
	r.t.Helper()
	a := must(core.Alloc[float32](p, len(values), s))(r)
	r.NoError(a.Upload(values, s))
	r.NoError(a.Synchronize())
	return a
}

func (r *rig) runsAKernel(p core.Pool, s core.Stream) {
	r.t.Helper()
	x, y := r.floats(p, s, 1, 2, 3), r.floats(p, s, 10, 20, 30)
	r.NoError(r.kernel(p, "axpy").Launch(s, one, warp, core.Read(x), core.Write(y), 2.0, 3))
	r.Equal([]float32{12, 24, 36}, must(y.Download())(r))
}

func TestLaunchFollowsAnUploadOnAnotherStream(t *testing.T) {
	needCUDA(t)
	const n = 100_000
	r := newRig(t)
	copier, compute := r.stream(), r.stream()
	axpy := r.warmAxpy(compute)
	x, y := r.floats(r.pool, copier, make([]float32, n)...), r.floats(r.pool, copier, slices.Repeat([]float32{1}, n)...)
	data, want := make([]float32, n), make([]float32, n)
	for i := range data {
		data[i], want[i] = float32(i), float32(3*i+1)
	}

	resume := r.stall(copier)
	r.NoError(x.Upload(data, copier))
	r.NoError(axpy.Launch(compute, core.Dim{X: (n + 255) / 256}, core.Dim{X: 256}, core.Read(x), core.Write(y), 3.0, n))
	r.isHeld(compute)
	resume()
	r.True(slices.Equal(want, must(y.Download())(r)), "the kernel has not seen the upload")
}

func TestLaunchGuardsEachArgumentAsItSays(t *testing.T) {
	needCUDA(t)
	r := newRig(t)
	compute, reader, writer := r.stream(), r.stream(), r.stream()
	axpy := r.warmAxpy(compute)
	x, y := r.floats(r.pool, compute, 1), r.floats(r.pool, compute, 10)
	resume := r.stall(compute)
	r.NoError(axpy.Launch(compute, one, warp, core.Read(x), core.Write(y), 1.0, 1))

	r.touch(x.Read(reader))
	r.isFree(reader)
	r.touch(y.Read(reader))
	r.isHeld(reader)
	r.NoError(x.Fill(100, writer))
	r.isHeld(writer)
	resume()
	r.Equal([]float32{11}, must(y.Download())(r))

	r.NoError(axpy.Launch(compute, one, warp, core.Read(y), core.Write(y), 1.0, 1))
	r.Equal([]float32{22}, must(y.Download())(r))
}

func TestKernelReadsStagedAndPinnedMemory(t *testing.T) {
	needCUDA(t)
	r := newRig(t)
	s := r.stream()
	axpy := r.warmAxpy(s)
	sum := must(core.AllocWith[float32](r.pool, 2, s, pinned))(r)
	r.NoError(sum.Fill(0, s))
	resume := r.stall(s)
	for i, mapped := range []bool{false, true, true, false} {
		tx := must(r.pool.Stage(s, core.StageOptions{Mapped: mapped}))(r)
		host, device, err := core.StageSlice[float32](tx, 2)
		r.NoError(err)
		host[0], host[1] = float32(i), 1
		r.NoError(tx.Flush())
		r.NoError(axpy.Launch(s, one, warp, device, core.Write(sum), 1.0, 2))
		r.NoError(tx.End())
	}
	resume()
	g := must(sum.ReadBlocking())(r)
	r.Equal([]float32{6, 4}, must(core.HostSlice[float32](g))(r))
	r.NoError(g.Release())
}

type echoed struct {
	U64 uint64
	F64 float64
	I32 int32
	F32 float32
	U16 uint16
	U8  uint8
}

func TestArgumentsTakeTheirParametersWidths(t *testing.T) {
	needCUDA(t)
	r := newRig(t)
	s := r.stream()
	out := must(core.Alloc[echoed](r.pool, 1, s))(r)
	r.NoError(r.kernel(r.pool, "echo").Launch(s, one, one, 255, core.Write(out), 65535, math.Pi, -7, 0.25, uint64(math.MaxUint64)))
	r.Equal([]echoed{{math.MaxUint64, math.Pi, -7, 0.25, 65535, 255}}, must(out.Download())(r))
}

func TestLaunchHasItsShape(t *testing.T) {
	needCUDA(t)
	r := newRig(t)
	s, shape := r.stream(), r.kernel(r.pool, "shape")
	out := must(core.Alloc[uint32](r.pool, 7, s))(r)
	args := []core.Arg{core.Write(out)}
	r.NoError(shape.LaunchWith(s, core.Dim{X: 2, Y: 3, Z: 4}, core.Dim{X: 5, Y: 6, Z: 7}, 1024, args))
	r.NoError(shape.LaunchWith(s, core.Dim{}, warp, 0, args), "a grid with no blocks")
	r.Equal([]uint32{2, 3, 4, 5, 6, 7, 1024}, must(out.Download())(r))
	r.NoError(shape.Launch(s, one, warp, core.Write(out)))
	r.Equal([]uint32{1, 1, 1, 32, 1, 1, 0}, must(out.Download())(r))
}

func TestBadModulesNameTheCause(t *testing.T) {
	needCUDA(t)
	r := newRig(t)
	r.ErrorContains(errOf(r.pool.LoadModule(append(slices.Clone(kernelsPTX), ".entry bad() { transmogrify; }"...))), "transmogrify")
	r.refused(errOf(r.pool.LoadModule(nil)), core.ErrInvalidArgument, "empty")
	module := must(r.pool.LoadModule(kernelsPTX))(r)
	r.ErrorContains(errOf(module.Kernel("missing")), "missing")
	r.refused(errOf(module.Kernel("axpy\x00")), core.ErrInvalidArgument, "name")
	r.runsAKernel(r.pool, r.stream())
}

func TestBadLaunchesChangeNothing(t *testing.T) {
	needCUDA(t)
	r := newRig(t)
	s := r.stream()
	axpy := r.warmAxpy(s)
	x, y := r.floats(r.pool, s, 1), r.floats(r.pool, s, 10)
	in, out := core.Read(x), core.Write(y)
	for cause, args := range map[string][]any{
		"takes 4 arguments, not 3":                 {in, out, 1.0},
		"argument 2 is a bare buffer":              {in, y, 1.0, 1},
		"argument 3, of type string":               {in, out, "1", 1},
		"argument 4, of type <nil>":                {in, out, 1.0, nil},
		"argument 3 of axpy: it does not fit":      {in, out, in, 1},
		"argument 4 of axpy: it does not fit":      {in, out, 1.0, int64(1) << 32},
		"argument 4 of axpy: 0 is no kind of argu": {in, out, 1.0, core.Arg{}},
	} {
		r.refused(axpy.Launch(s, one, warp, args...), core.ErrInvalidArgument, cause)
	}
	r.refused(axpy.Launch(s, core.Dim{X: -1}, warp, in, out, 1.0, 1), core.ErrInvalidArgument, "grid")
	r.refused(axpy.Launch(s, one, core.Dim{}, in, out, 1.0, 1), core.ErrInvalidArgument, "block")
	r.refused(axpy.Launch(s, one, core.Dim{X: 4096}, in, out, 1.0, 1), core.ErrDevice)
	g := must(y.Read(s))(r)
	r.refused(axpy.Launch(s, one, warp, in, out, 1.0, 1), core.ErrConflict, "argument 2 of axpy", "read guard")
	r.NoError(g.Release())

	r.NoError(x.Synchronize())
	r.NoError(y.Synchronize())
	r.Equal([]float32{10}, must(y.Download())(r))
}

func TestQueuedLaunchOutlivesItsKernel(t *testing.T) {
	needCUDA(t)
	r := newRig(t)
	s := r.stream()
	axpy := r.warmAxpy(s)
	x, y := r.floats(r.pool, s, 1), r.floats(r.pool, s, 10)
	resume := r.stall(s)
	r.NoError(axpy.Launch(s, one, warp, core.Read(x), core.Write(y), 1.0, 1))
	r.NoError(axpy.Close())
	r.refused(axpy.Launch(s, one, warp, core.Read(x), core.Write(y), 1.0, 1), core.ErrInvalidHandle, "kernel is closed")
	resume()
	r.NoError(r.pool.Trim())
	r.Equal([]float32{11}, must(y.Download())(r))
}
