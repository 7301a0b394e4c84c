package core_test

import (
	"cmp"
	"errors"
	"runtime"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/gpupool/gpupool/core"
)

// allocatesNothing checks a step once it is warm. It counts over many steps, so that an
// allocation in one of every few shows too.
func (r *rig) allocatesNothing(step func() error, streams ...core.Stream) {
	r.t.Helper()
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		r.t.Skip("under the race detector, sync.Pool drops objects on purpose")
	}
	if r.machine != nil {
		r.t.Skip("the simulator allocates")
	}
	var failure error
	steps := func() {
		for range 50 {
			failure = cmp.Or(failure, step())
		}
		for _, s := range streams {
			failure = cmp.Or(failure, s.Synchronize())
		}
	}
	for range 20 {
		steps()
	}
	allocations := testing.AllocsPerRun(40, steps)
	r.NoError(failure)
	r.Zero(allocations, "Go heap allocations in 50 steps")
}

func TestSteadyBlocksAllocateNothing(t *testing.T) {
	r := newRig(t)
	s, other := r.stream(), r.stream()
	var (
		live  [64]core.Ptr
		turn  int
		sizes = []int{kib, 5 * mib, 100}
		batch = make([]core.Ptr, len(sizes))
	)
	r.allocatesNothing(func() error {
		turn++
		slot := &live[turn*37%len(live)]
		freeErr := r.pool.FreeRaw(*slot, s)
		ptr, err := r.pool.AllocRaw(256<<(turn%16), s)
		*slot = ptr
		return cmp.Or(freeErr, err, r.pool.AllocRawBatch(sizes, s, batch), r.pool.RecordUse(batch[0], other),
			r.pool.FreeRawBatch(batch, s))
	}, s, other)
}

func TestSteadyBuffersAllocateNothing(t *testing.T) {
	r := newRig(t)
	writer, reader := r.stream(), r.stream()
	r.allocatesNothing(func() error {
		b, err := core.Alloc[float32](r.pool, kib, writer)
		err = cmp.Or(err, b.Fill(1, writer))
		g, guardErr := b.IntoRead(reader)
		return cmp.Or(err, guardErr, g.Release())
	}, writer, reader)
}

func TestSteadyGuardsAllocateNothing(t *testing.T) {
	r := newRig(t)
	first, second := r.stream(), r.stream()
	uses, views := make([]core.Use, 8), make([]core.View, 8)
	for i := range uses {
		uses[i] = core.Use{Buffer: r.alloc(kib, first), Write: i%2 == 0}
	}
	r.allocatesNothing(func() error {
		all, err := first.Guard(uses, views)
		err = cmp.Or(err, all.Release())
		single, singleErr := uses[0].Buffer.Write(second)
		f, fenceErr := second.Fence()
		err = cmp.Or(err, singleErr, fenceErr, single.ReleaseAt(f), f.Close())
		return cmp.Or(err, uses[1].Buffer.Synchronize())
	}, first, second)
}

func TestSteadyStagingAllocatesNothing(t *testing.T) {
	for name, mapped := range map[string]bool{"copied": false, "mapped": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			s, data := r.stream(), noise(4*kib, 1)
			r.allocatesNothing(func() error {
				tx, err := r.pool.Stage(s, core.StageOptions{Mapped: mapped})
				return cmp.Or(err, errOf(tx.Put(data, 0)), errOf(tx.Alloc(256, 0)), tx.Flush(), tx.End())
			}, s)
		})
	}
}

func TestSteadySmallTransfersAllocateNothing(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b, data := must(core.Alloc[float32](r.pool, kib, s))(r), make([]float32, kib)
	r.allocatesNothing(func() error { return b.Upload(data, s) }, s)
	r.allocatesNothing(func() error { return b.DownloadTo(data, 0) })
}

func TestSteadyScopesAllocateNothing(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	r.allocatesNothing(func() error {
		scope, err := r.pool.Scope(s)
		return cmp.Or(err, errOf(scope.Alloc(kib, 1, core.BufferOptions{})), scope.End())
	}, s)
}

func TestSteadyLaunchesAllocateNothing(t *testing.T) {
	needCUDA(t)
	r := newRig(t)
	s := r.stream()
	axpy, x, y := r.warmAxpy(s), r.floats(r.pool, s, 1), r.floats(r.pool, s, 0)
	scale, count := float32(len(t.Name())), 1
	r.allocatesNothing(func() error { return axpy.Launch(s, one, warp, core.Read(x), core.Write(y), scale, count) }, s)
}

func TestBlocksOnALastingStreamCallNoDriver(t *testing.T) {
	r := openRig(t, "sim", core.PoolOptions{})
	foreign, _ := r.foreign(true)
	for s, identifying := range map[core.Stream][]string{
		r.stream():                           {"none"},
		must(r.pool.WrapStream(0, false))(r): {"none"},
		foreign:                              {"Capture", "StreamID"},
	} {
		round := func() {
			for _, size := range []int{1, 100 * kib, 3 * mib, 20 * mib} {
				r.NoError(r.pool.FreeRaw(r.raw(size, s), s))
			}
		}
		round()
		round()
		before := r.machine.Calls() - r.machine.Calls(identifying...)
		round()
		r.Equal(before, r.machine.Calls()-r.machine.Calls(identifying...))
	}
}

// NVIDIA/cuda-python#771
func TestSynchronizingKeepsTheMemory(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	round := func() {
		small, large, locked := r.filled(kib, 1, s), r.alloc(20*mib, s), r.allocPinned(mib)
		r.NoError(errors.Join(small.Close(), large.Close(), locked.Close(), s.Synchronize()))
	}
	round()
	for range 20 {
		r.Zero(during(&r.calls.allocations, round))
	}
}

func TestBookkeepingIsBoundedByWhatIsLive(t *testing.T) {
	r := openRig(t, "host", core.PoolOptions{})
	owner := r.stream()
	shared, scope, arena := r.filled(kib, 1, owner), must(r.pool.Scope(owner))(r), r.arena(mib)
	heapAfter := func(rounds int) int {
		for range rounds {
			s, inner := r.stream(), must(scope.Scope())(r)
			r.touch(shared.Read(s))
			r.touch(r.temporary(scope, kib).IntoRead(s))
			r.touch(r.inArena(arena, kib).IntoRead(s))
			r.NoError(errors.Join(r.pool.FreeRaw(r.raw(kib, s), s), inner.End(), s.Close()))
		}
		r.NoError(r.pool.Trim())
		return goHeapBytes()
	}
	before := heapAfter(1000)
	r.Less(heapAfter(4000)-before, 400*kib)
}

// goHeapBytes is what the Go heap holds once garbage is collected.
func goHeapBytes() int {
	var memory runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&memory)
	return int(memory.HeapAlloc)
}
