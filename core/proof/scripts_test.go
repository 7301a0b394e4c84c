package proof

import (
	"errors"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

const mebibyte = 1 << 20

// scripts are programs that once showed a fault, or that chance is slow to find. Each is given two
// own streams of one pool, and ends in a Trim, which unmaps whatever the pool takes to be idle.
var scripts = []struct {
	name  string
	limit int
	run   func(w *workload, first, second *stream)
}{
	{"a block outlives its lasting stream", 0, func(w *workload, _, second *stream) {
		s := w.foreignStream(true)
		b := w.paintedBlock(s, 8*mebibyte)
		w.endStream(s)
		w.free(b, second)
	}},
	{"a request fails after it has moved some pages", 16 * mebibyte, func(w *workload, first, second *stream) {
		old := w.paintedBlock(first, 6*mebibyte)
		w.paintedBlock(first, 5*mebibyte)
		w.free(old, first)
		w.failOnce("CreatePage", func() error { return errorOf(first.device.pool.AllocRaw(10*mebibyte, first.handle)) })
		w.must(first.device.pool.Check())
		w.paintedBlock(second, 10*mebibyte)
	}},
	{"an unused block is freed on another stream", 0, func(w *workload, _, second *stream) {
		s := w.foreignStream(false)
		w.free(w.paintedBlock(s, 8*mebibyte), s)
		w.free(w.unusedBlock(s, 8*mebibyte), second)
	}},
	{"a pinned region is far too large, and the device is busy", 0, func(w *workload, first, _ *stream) {
		allocAndClose := func(bytes int) {
			b, err := first.device.pool.Alloc(bytes, 1, 0, core.BufferOptions{Memory: core.MemoryPinned})
			w.must(err)
			w.must(b.Close())
		}
		allocAndClose(100 * mebibyte)
		w.paintedBlock(first, 8*mebibyte)
		allocAndClose(50 * mebibyte)
		if w.sim.Calls(sim.BusyFree) > 0 {
			w.failf("an allocation waited for the device, to give a region back")
		}
	}},
	{"a slab waits on two streams", 0, func(w *workload, first, second *stream) {
		crumb, handed := w.unusedBlock(first, 256), w.unusedBlock(first, 256)
		w.free(handed, second)
		w.order(first, second)
		w.free(crumb, first)
		w.checkEmpty()
	}},
	{"a block is freed in a capture that is never launched", 0, func(w *workload, _, _ *stream) {
		s := w.foreignStream(false)
		b := w.paintedBlock(s, 8*mebibyte)
		w.captureOn(s)
		w.free(b, s)
		w.endCapture()
		w.destroyGraph()
		w.sim.Drain()
	}},
	{"a buffer inherits from a discarded guard", 0, func(w *workload, first, second *stream) {
		s := w.foreignStream(false)
		old := w.bufferOn(s)
		w.discard(w.guardOne(s, use{old, true}))
		w.endBuffer(old)
		w.must(first.handle.Enqueue(func() {}))
		w.releaseHere(w.guardOne(second, use{w.bufferOn(s), true}))
	}},
	{"a graph outlives its buffer in an arena", 0, func(w *workload, first, second *stream) {
		a, g := w.graphInArena(first)
		for range 4 {
			w.releaseHere(w.guardOne(second, use{w.member(a, 1024), true}))
		}
		w.must(a.handle.Defrag(second.handle))
		w.must(g.Launch(first.raw))
	}},
	{"a graph outlives its arena", 0, func(w *workload, first, _ *stream) {
		a, g := w.graphInArena(first)
		w.endArena(a)
		w.must(first.device.pool.Trim())
		w.must(g.Launch(first.raw))
	}},
	{"a stream has work on none of the pool's memory", 0, func(w *workload, first, _ *stream) {
		w.must(first.handle.Enqueue(func() {}))
		queued := w.moment(first)
		if w.closePools(); !queued.Known() {
			w.failf("Close did not wait for %v", first)
		}
	}},
	{"a pool closes under another pool's capture", 0, func(w *workload, first, _ *stream) {
		b, s := w.bufferOn(first), w.streamOf(w.devices[1])
		g := w.guardOne(s, use{b, true})
		w.captureOn(s)
		w.releaseHere(g)
		w.endCapture()
		w.must(first.device.pool.Close())
		w.verify()
		w.closePools()
		w.awaitClosed()
	}},
	{"a pool closes under a discarded guard's work", 0, func(w *workload, _, second *stream) {
		s := w.foreignStream(false)
		crumb, neighbour := w.bufferOn(s), w.bufferOn(s)
		w.releaseHere(w.guardOne(second, use{neighbour, true}))
		w.discard(w.guardOne(s, use{crumb, true}))
		w.closePools()
	}},
	{"a fence outlives its pool", 0, func(w *workload, first, _ *stream) {
		b, other := w.bufferOn(first), w.devices[1]
		w.addForeignStream(other, false)
		w.discard(w.guardOne(w.streams[len(w.streams)-1], use{b, true}))
		w.must(other.pool.Close())
		w.guardOne(first, use{b, false})
		w.verify()
		w.closePools()
		w.awaitClosed()
	}},
	{"a pool closes under an export of another pool's buffer", 0, func(w *workload, first, _ *stream) {
		b, other := w.bufferOn(first), w.devices[1]
		s := w.streamOf(other)
		consumer, err := other.user.CreateStream()
		w.must(err)
		g := w.guardOne(s, use{b, false})
		export, err := g.handle.Export(uintptr(consumer))
		w.must(errors.Join(err, other.sim.Touch(consumer, g.addrs[0], wordBytes, false), export.Close()))
		w.releaseHere(g)
		w.must(other.pool.Close())
		b.vague = true
		w.guardOne(first, use{b, true})
		w.verify()
		w.closePools()
		w.awaitClosed()
	}},
	{"two fences outlive their pool", 0, func(w *workload, first, _ *stream) {
		b, other := w.bufferOn(first), w.devices[1]
		var streams []*stream
		for _, discarded := range []*buffer{w.bufferOn(first), b} {
			w.addForeignStream(other, false)
			streams = append(streams, w.streams[len(w.streams)-1])
			w.discard(w.guardOne(streams[len(streams)-1], use{discarded, true}))
		}
		w.must(errors.Join(errorOf(streams[0].handle.Fence()), other.pool.Close()))
		w.guardOne(first, use{b, false})
		w.verify()
		w.closePools()
		w.awaitClosed()
	}},
	{"a transaction ends while it gets its twin", 8 * mebibyte, func(w *workload, first, _ *stream) {
		pool, all := first.device.pool, w.unusedBlock(first, 8*mebibyte)
		tx, err := pool.Stage(first.handle, core.StageOptions{})
		w.must(err)
		handler, err := pool.OnPressure(func(int) {
			w.exercise(first, uint64(all.ptr), &all.memory, true)
			w.free(all, first)
			w.must(tx.End())
		})
		w.must(err)
		w.refused(errorOf(tx.Alloc(2*mebibyte, 0)), core.ErrInvalidHandle)
		w.must(handler.Close())
		w.paintedBlock(w.streams[1], 2*mebibyte)
	}},
	{"the host asks for a buffer that is being captured", 0, func(w *workload, first, _ *stream) {
		b := w.bufferOn(first)
		w.captureOn(first)
		w.captureUse(use{b, true})
		w.refused(errorOf(b.handle.ReadBlocking()), core.ErrCapture)
		w.endCapture()
	}},
	{"the driver shuts down under a notice", 0, func(w *workload, first, _ *stream) {
		w.paintedBlock(first, mebibyte)
		fence, err := first.handle.Fence()
		w.must(err)
		w.inject(func(string) error { return driver.ErrShutdown })
		w.broken.Store(true)
		notices := make(chan error, 1)
		w.must(fence.Notify(func(err error) { notices <- err }))
		if w.awaitNotice(notices) {
			w.failf("the notice says that the fence has passed")
		}
	}},
}

func TestScripts(t *testing.T) {
	for _, script := range scripts {
		t.Run(script.name, func(t *testing.T) {
			w := simulate(func(f failure) { t.Fatal(f) }, setup{
				sim.Config{Devices: 2, Lazy: true, IdlePolls: 30}, core.PoolOptions{Limit: script.limit},
			})
			defer w.sim.Close()
			script.run(w, w.streams[0], w.streams[1])
			if w.devices[0].watch.closed.Load() {
				w.verify()
				return
			}
			w.ok(w.devices[0].pool.Trim())
			w.verify()
			if w.broken.Load() {
				w.finishBroken(driver.ErrShutdown)
			} else {
				w.must(w.devices[0].pool.Check())
				w.finish()
			}
		})
	}
}

// A failure can be shrunk and replayed only if the same steps make the same calls.
func TestProgramsRepeat(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	calls := func(seed uint64) (methods []string) {
		w := simulate(func(f failure) { t.Fatal(f) }, randomSetup(seed))
		defer w.sim.Close()
		w.sim.Intercept(func(method string) error {
			methods = append(methods, method)
			return nil
		})
		for i := range uint64(500) {
			w.step(i)
		}
		w.sim.Intercept(nil)
		w.finish()
		return methods
	}
	for seed := range uint64(8) {
		require.True(t, slices.Equal(calls(seed), calls(seed)), "seed %d", seed)
	}
}

func (w *workload) foreignStream(lasting bool) *stream {
	w.addForeignStream(w.devices[0], lasting)
	return w.streams[len(w.streams)-1]
}

func (w *workload) unusedBlock(s *stream, bytes int) *block {
	ptr, err := s.device.pool.AllocRaw(bytes, s.handle)
	w.must(err)
	b := &block{memory: memory{words: bytes / wordBytes}, device: s.device, ptr: ptr, origin: s, owner: s}
	w.blocks = append(w.blocks, b)
	return b
}

func (w *workload) paintedBlock(s *stream, bytes int) *block {
	b := w.unusedBlock(s, bytes)
	w.exercise(s, uint64(b.ptr), &b.memory, true)
	return b
}

func (w *workload) bufferOn(s *stream) *buffer {
	handle, err := s.device.pool.Alloc(1024, wordBytes, s.handle, core.BufferOptions{})
	w.must(err)
	return w.addBuffer(handle, memory{words: 1024}, &allocation{device: s.device, placed: w.moment(s)})
}

func (w *workload) member(a *arena, words int) *buffer {
	handle, err := a.handle.Alloc(words, wordBytes, core.AccessReadWrite)
	w.must(err)
	return w.addBuffer(handle, memory{words: words}, &allocation{device: a.device, arena: a, vague: true})
}

// graphInArena captures a write to an arena's buffer, and closes the buffer.
func (w *workload) graphInArena(s *stream) (*arena, *graph) {
	a := &arena{device: s.device}
	var err error
	a.handle, err = s.device.pool.Arena(8*mebibyte, core.ArenaOptions{})
	w.must(err)
	w.arenas = append(w.arenas, a)
	b := w.member(a, 1024)
	w.captureOn(s)
	w.captureUse(use{b, true})
	w.endCapture()
	w.endBuffer(b)
	return a, w.graphs[0]
}

// failOnce makes a call that must meet, and report, a failure of the next call of a driver's method.
func (w *workload) failOnce(method string, call func() error) {
	failed := false
	w.inject(func(called string) error {
		if failed || called != method {
			return nil
		}
		failed = true
		return sim.ErrInjected
	})
	if err := call(); !errors.Is(err, sim.ErrInjected) {
		w.failf("a failure of %s gave %v", method, err)
	}
	w.inject(nil)
}
