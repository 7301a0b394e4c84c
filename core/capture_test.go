package core_test

import (
	"bytes"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gpupool/gpupool/core"
)

type graph struct {
	launch func(core.Stream)
	// destroy may be called twice. The pool hears of it some time later.
	destroy func()
}

// capture checks that the capture survives body. It ends it even if body fails.
func (r *rig) capture(s core.Stream, body func()) (g graph) {
	r.t.Helper()
	raw := r.handle(s)
	r.NoError(r.user.BeginCapture(raw))
	defer func() {
		captured, err := r.user.EndCapture(raw)
		r.NoError(err, "the capture has not survived")
		g.launch = func(on core.Stream) { r.NoError(captured.Launch(r.handle(on))) }
		g.destroy = sync.OnceFunc(func() { r.NoError(captured.Destroy()) })
		r.atEnd(func() error {
			g.destroy()
			return nil
		})
	}()
	body()
	return g
}

// replay launches a graph under write guards on the buffers that it uses.
func (r *rig) replay(g graph, s core.Stream, buffers ...core.Buffer) {
	r.t.Helper()
	uses := make([]core.Use, len(buffers))
	for i, b := range buffers {
		uses[i] = core.Use{Buffer: b, Write: true}
	}
	guard := must(s.Guard(uses, make([]core.View, len(uses))))(r)
	g.launch(s)
	r.NoError(guard.Release())
}

func (r *rig) trimsToNothing() {
	r.t.Helper()
	r.eventually(func() bool {
		r.drain()
		r.NoError(r.pool.Trim())
		return r.stats().ReservedBytes == 0
	}, "the graph's memory has not come back")
}

// onEachCapturableStream runs a test on each kind of stream.
func onEachCapturableStream(t *testing.T, test func(r *rig, s core.Stream)) {
	t.Run("own", func(t *testing.T) {
		r := newCUDALikeRig(t)
		test(r, r.stream())
	})
	for name, lasting := range lastingOrNot {
		t.Run(name, func(t *testing.T) {
			r := newCUDALikeRig(t)
			s, _ := r.foreign(lasting)
			test(r, s)
		})
	}
}

// churn uses the pool on a stream and a thread of its own. Each step runs beside the caller, once
// the one before has finished.
func (r *rig) churn() (step, stop func()) {
	s, steps := r.stream(), make(chan int)
	var failure atomic.Pointer[error]
	_, finish := r.start(func() error {
		for i := range steps {
			size, value := kib<<(i%11), byte(i)
			out := make([]byte, size)
			b, err := r.pool.Alloc(size, 1, s, core.BufferOptions{})
			err = errors.Join(err, b.Fill([]byte{value}, s), b.Download(out, 0), b.Close())
			if i%16 == 15 {
				err = errors.Join(err, r.pool.Trim())
			}
			if err == nil && bytes.Count(out, []byte{value}) != size {
				err = fmt.Errorf("the other thread's buffer was overwritten in step %d", i)
			}
			if err != nil {
				failure.CompareAndSwap(nil, &err)
			}
		}
		if err := failure.Load(); err != nil {
			return *err
		}
		return nil
	})
	count := 0
	stop = sync.OnceFunc(func() {
		close(steps)
		r.NoError(finish())
	})
	r.t.Cleanup(stop)
	return func() {
		steps <- count
		count++
	}, stop
}

func TestGraphThatAllocatesGuardsAndFreesReplaysBesideAnotherThread(t *testing.T) {
	onEachCapturableStream(t, func(r *rig, s core.Stream) {
		const size = 64 * kib
		in, out := r.filled(size, 0, s), r.filled(size, 0, s)
		step, stop := r.churn()
		g := r.capture(s, func() {
			previous := in
			for range 20 {
				step()
				next := r.alloc(size, s)
				r.NoError(next.CopyFrom(previous, s))
				if previous != in {
					r.NoError(previous.Close())
				}
				scratch := r.raw(size, s)
				r.poke(scratch, 0xff, s)
				r.NoError(r.pool.FreeRaw(scratch, s))
				previous = next
			}
			r.NoError(out.CopyFrom(previous, s))
			r.NoError(previous.Close())
		})
		for i := range 100 {
			data := noise(size, i)
			r.NoError(in.Upload(data, s, 0))
			step()
			r.replay(g, s, in, out)
			r.sameBytes(data, r.download(out))
		}
		stop()
		r.Equal(2*size, r.stats().LiveBytes)
		g.destroy()
		r.NoError(errors.Join(in.Close(), out.Close()))
		r.trimsToNothing()
	})
}

// NVIDIA/cuda-python#2834
func TestFirstAllocationInsideACapture(t *testing.T) {
	for name, lasting := range lastingOrNot {
		t.Run(name, func(t *testing.T) {
			r := newCUDALikeRig(t)
			s, _ := r.foreign(false)
			var (
				b       core.Buffer
				wrapped core.Stream
			)
			g := r.capture(s, func() {
				late := r.secondPool()
				wrapped = must(late.WrapStream(uintptr(r.handle(s)), lasting))(r)
				b = must(late.Alloc(kib, 1, wrapped, core.BufferOptions{}))(r)
				r.fill(b, 7, wrapped)
			})
			r.replay(g, wrapped, b)
			r.holds(b, 7)
		})
	}
}

// pytorch/pytorch#193982
func TestMemoryFreedInACaptureStaysWithTheGraph(t *testing.T) {
	onEachCapturableStream(t, func(r *rig, s core.Stream) {
		const size = 6 * mib
		other, out := r.stream(), r.filled(size, 0, s)
		older := r.alloc(size, s)
		var (
			held                   []core.Ptr
			theirs, anotherThreads core.Buffer
		)
		g := r.capture(s, func() {
			newer := r.alloc(size, s)
			r.fill(older, 1, s)
			r.NoError(newer.CopyFrom(older, s))
			r.NoError(out.CopyFrom(newer, s))
			held = []core.Ptr{r.touch(older.IntoRead(s)), r.touch(newer.IntoRead(s))}
			theirs = r.filled(size, 2, other)

			runtime.LockOSThread() // so that the next allocation is on another thread
			defer runtime.UnlockOSThread()
			_, finish := r.start(func() (err error) {
				anotherThreads, err = r.pool.Alloc(size, 1, other, core.BufferOptions{})
				return errors.Join(err, anotherThreads.Fill([]byte{3}, other), anotherThreads.Synchronize())
			})
			r.NoError(finish())
		})
		r.NoError(r.pool.Trim())
		for _, ptr := range held {
			r.neverHandsOut(ptr, size, other)
			r.neverHandsOut(ptr, size, s)
		}
		r.replay(g, s, out)
		r.holds(out, 1)
		r.holds(theirs, 2)
		r.holds(anotherThreads, 3)

		g.destroy()
		r.NoError(errors.Join(out.Close(), theirs.Close(), anotherThreads.Close()))
		r.trimsToNothing()
	})
}

func TestCaptureReusesItsOwnMemoryAndNoOther(t *testing.T) {
	onEachCapturableStream(t, func(r *rig, s core.Stream) {
		var first core.Ptr
		r.capture(s, func() {
			first = r.raw(kib, s)
			r.poke(first, 1, s)
			r.NoError(r.pool.FreeRaw(first, s))
			r.Equal(first, r.raw(kib, s))
			r.NoError(r.pool.FreeRaw(first, s))
		})
		r.capture(s, func() {
			second := r.raw(kib, s)
			r.False(overlap(first, kib, second, kib), "two graphs share memory")
			r.poke(second, 2, s)
			r.NoError(r.pool.FreeRaw(second, s))
		})
	})
}

func TestBlockAllocatedInACaptureAndFreedAfterItStaysWithTheGraph(t *testing.T) {
	onEachCapturableStream(t, func(r *rig, s core.Stream) {
		var ptr core.Ptr
		g := r.capture(s, func() {
			ptr = r.raw(kib, s)
			r.poke(ptr, 1, s)
		})
		r.NoError(r.pool.FreeRaw(ptr, s))
		r.NoError(r.pool.Trim())
		r.neverHandsOut(ptr, kib, s)
		g.launch(s)
		r.peek(ptr, s)(1)
		g.destroy()
		r.trimsToNothing()
	})
}

func TestCaptureAwaitsOutsideWorkOnTheHost(t *testing.T) {
	onEachCapturableStream(t, func(r *rig, s core.Stream) {
		writer := r.stream()
		in, out := r.filled(kib, 1, writer), r.filled(kib, 0, writer)
		g := r.capture(s, func() {
			resume := r.stall(writer)
			r.fill(in, 2, writer)
			r.fill(out, 3, s)
			r.blocksUntil(resume, func() error { return out.CopyFrom(in, s) })
		})
		r.replay(g, s, in, out)
		r.holds(out, 2)
	})
}

func TestCapturedFencesAreNotAStreamsProgress(t *testing.T) {
	onEachCapturableStream(t, func(r *rig, s core.Stream) {
		reader, b, scratch := r.stream(), r.filled(kib, 1, s), r.filled(kib, 1, s)
		var inside core.Fence
		r.capture(s, func() {
			r.fill(scratch, 2, s)
			inside = must(s.Fence())(r)
		})
		r.refused(errOf(inside.Done()), core.ErrCapture, "graph capture")
		r.refused(inside.Wait(core.Forever), core.ErrCapture, "graph capture")
		r.holds(scratch, 1)

		resume := r.stall(s)
		r.fill(b, 3, s)
		// Of a stream that is not lasting, only that call has told the pool that the capture is over.
		r.refused(reader.Wait(inside), core.ErrCapture, "graph capture")
		saw := r.read(b, reader)
		r.isHeld(reader)
		resume()
		saw(3)
	})
}

func TestGuardsOrderTheBranchesOfACapture(t *testing.T) {
	onEachCapturableStream(t, func(r *rig, s core.Stream) {
		side, joiner := r.stream(), r.stream()
		in, out := r.filled(kib, 1, s), r.filled(kib, 0, s)
		g := r.capture(s, func() {
			r.NoError(r.device.Wait(r.handle(side), r.mark(s))) // the user forks the capture
			first := r.alloc(kib, s)
			r.NoError(first.CopyFrom(in, s))
			second := r.alloc(kib, side)
			r.NoError(second.CopyFrom(first, side))
			r.fill(first, 0xff, s)
			r.NoError(joiner.Wait(must(s.Fence())(r))) // and so does a fence
			r.NoError(out.CopyFrom(second, joiner))
			r.touch(out.Read(s))
			r.NoError(errors.Join(first.Close(), second.Close()))
		})
		for value := range byte(3) {
			r.fill(in, value+1, s)
			r.replay(g, s, in, out)
			r.holds(out, value+1)
		}
	})
}

// chelsea0x3b/cudarc#590
func TestBufferGuardedInACaptureOutlivesTheGraph(t *testing.T) {
	onEachCapturableStream(t, func(r *rig, s core.Stream) {
		other, b := r.stream(), r.filled(kib, 1, s)
		r.capture(s, func() { r.fill(b, 2, s) }).destroy()
		r.read(b, other)(1)
		r.fill(b, 3, s)
		r.NoError(b.Synchronize())
		r.holds(b, 3)
		r.NoError(b.Close())
		r.trimsToNothing()
	})
}

func TestGuardAroundACaptureKeepsTheMemoryForTheGraph(t *testing.T) {
	onEachCapturableStream(t, func(r *rig, s core.Stream) {
		b := r.filled(kib, 1, s)
		guard := must(b.Write(s))(r)
		ptr := must(guard.Ptr())(r)
		g := r.capture(s, func() {
			r.poke(ptr, 2, s)
			r.NoError(guard.Release())
		})
		r.NoError(b.Close())
		r.NoError(r.pool.Trim())
		r.neverHandsOut(ptr, kib, s)
		g.launch(s)
		r.peek(ptr, s)(2)
	})
}

func TestWhatACaptureRulesOutLeavesItUnharmed(t *testing.T) {
	onEachCapturableStream(t, func(r *rig, s core.Stream) {
		b, arena := r.filled(kib, 1, s), r.arena(mib)
		outside, tx := must(s.Fence())(r), must(r.pool.Stage(s, core.StageOptions{}))(r)
		must(tx.Put([]byte{1}, 0))(r)
		g := r.capture(s, func() {
			r.fill(b, 2, s)
			guard := must(b.Read(s))(r)
			for _, err := range []error{guard.ReleaseSynchronized(), guard.ReleaseAt(outside)} {
				r.refused(err, core.ErrCapture, "graph")
			}
			r.NoError(guard.Release())
			for _, err := range []error{
				errOf(r.pool.Stage(s, core.StageOptions{})), tx.Flush(), b.Upload([]byte{3}, s, 0),
				s.Synchronize(), s.Enqueue(func() {}), arena.Defrag(s), arena.Resize(2*mib, s),
			} {
				r.refused(err, core.ErrCapture, "graph")
			}
		})
		r.NoError(tx.End())
		r.replay(g, s, b)
		r.holds(b, 2)
	})
}

func TestBlockingGuardInACaptureIsRefused(t *testing.T) {
	r := newCUDALikeRig(t)
	s := r.stream()
	b, unrelated := r.filled(kib, 1, s), r.filled(kib, 1, s)
	g := r.capture(s, func() {
		r.fill(b, 2, s)
		for _, err := range []error{errOf(b.ReadBlocking()), errOf(b.WriteBlocking()), b.Synchronize(), b.Download(nil, 0)} {
			r.refused(err, core.ErrCapture, "graph capture")
		}
		r.holds(unrelated, 1)
	})
	r.replay(g, s, b)
	r.holds(b, 2)
}

// Neither fence has an event yet, and recording one now would break the capture.
func TestFreesFromBeforeACaptureDoNotBreakIt(t *testing.T) {
	onEachCapturableStream(t, func(r *rig, s core.Stream) {
		const size = 6 * mib
		other, b := r.stream(), r.filled(kib, 0, s)
		onStream, streamless := r.raw(size, s), r.raw(size, 0)
		r.NoError(errors.Join(r.pool.FreeRaw(onStream, s), r.pool.FreeRaw(streamless, 0)))
		g := r.capture(s, func() {
			r.fill(b, 1, s)
			r.NoError(r.filled(3*size, 2, other).Close())
			r.NoError(r.pool.Trim())
		})
		r.replay(g, s, b)
		r.holds(b, 1)
	})
}

func TestDefragLeavesWhatAGraphHolds(t *testing.T) {
	r := newCUDALikeRig(t)
	s, arena := r.stream(), r.arena(4*kib)
	hole, held := r.inArena(arena, kib), r.inArena(arena, kib)
	ptr := r.touch(held.Read(s))
	g := r.capture(s, func() { r.fill(held, 1, s) })
	r.NoError(hole.Close())
	r.NoError(arena.Defrag(s))
	r.Equal(ptr, r.touch(held.Read(s)))
	r.replay(g, s, held)

	g.destroy()
	r.eventually(func() bool {
		r.drain()
		r.NoError(arena.Defrag(s))
		return r.touch(held.Read(s)) == ptr-kib
	}, "the buffer has not moved after the graph's end")
	r.holds(held, 1)
}

func TestGraphOutlivesItsPool(t *testing.T) {
	r := newCUDALikeRig(t)
	s, _ := r.foreign(false)
	var ptr core.Ptr
	g := r.capture(s, func() {
		ptr = r.raw(kib, s)
		r.poke(ptr, 1, s)
	})
	elsewhere := must(r.secondPool().NewStream())(r)
	r.NoError(r.pool.Close())
	g.launch(elsewhere)
	r.peek(ptr, elsewhere)(1)
	r.False(r.calls.closed.Load())

	g.destroy()
	r.eventually(func() bool {
		r.drain()
		return r.calls.closed.Load()
	}, "the pool has not ended with its last graph")
}

func TestCapturedKernelReplays(t *testing.T) {
	needCUDA(t)
	r := newRig(t)
	s, axpy := r.stream(), r.kernel(r.pool, "axpy")
	sum := r.floats(r.pool, s, 0, 0)
	g := r.capture(s, func() {
		step := must(core.Alloc[float32](r.pool, 2, s))(r)
		r.NoError(step.Fill(1.5, s))
		r.NoError(axpy.Launch(s, one, warp, core.Read(step), core.Write(sum), 2.0, 2))
		r.NoError(step.Close())
	})
	for range 100 {
		r.replay(g, s, sum.Buffer)
	}
	r.Equal([]float32{300, 300}, must(sum.Download())(r))
}

func TestPoolFindsOutThatACaptureHasEndedOnAStreamThatItMayNotAsk(t *testing.T) {
	r := newCUDALikeRig(t)
	s, destroy := r.foreign(false)
	ptr := r.raw(kib, 0)
	r.capture(s, func() {
		must(s.Stats())(r)
		r.NoError(errors.Join(r.pool.FreeRaw(ptr, 0), r.pool.Trim()))
		r.Positive(r.stats().ReservedBytes)
	})
	destroy()
	r.NoError(r.pool.Trim())
	r.Zero(r.stats().ReservedBytes, "a context-wide event is still ruled out")
}

func TestOpenTransactionThatIsShortOfMemoryLeavesACaptureUnharmed(t *testing.T) {
	r := openRig(t, cudaLike(), core.PoolOptions{Limit: 32 * mib})
	s, other := r.stream(), r.stream()
	tx, hog := r.stage(s), r.alloc(32*mib, other)
	resume := r.stall(other)
	r.fill(hog, 1, other)
	r.NoError(hog.Close())
	r.capture(s, func() {
		r.blocksUntil(resume, func() error { return errOf(tx.Alloc(kib, 0)) })
	})
}

// unseenCapture is capture on a stream that is never named to the pool.
func (r *rig) unseenCapture(body func()) {
	r.t.Helper()
	r.capture(must(r.secondPool().NewStream())(r), body).destroy()
}

// exported leaves a buffer with work that only a context-wide event can cover.
func (r *rig) exported(b core.Buffer) core.Buffer {
	r.t.Helper()
	g := must(b.ReadBlocking())(r)
	r.NoError(errors.Join(must(g.Export(0))(r).Close(), g.Release()))
	return b
}

func TestAFinalizerAloneBreaksNoCapture(t *testing.T) {
	r := newCUDALikeRig(t)
	var released [2]atomic.Bool
	wrap := func(i int) core.Buffer {
		return must(r.pool.Wrap(r.othersMemory(kib), kib, 1, 0, core.BufferOptions{}, func(error) { released[i].Store(true) }))(r)
	}
	exported, idle := r.exported(wrap(0)), wrap(1)
	r.unseenCapture(func() {
		core.Discard(core.Handle(exported))
		core.Discard(core.Handle(idle))
		r.eventually(released[1].Load, "the owner was not released")
	})
	r.stats()
	r.eventually(released[0].Load, "the owner was not released")
}

func TestAnExportThatIsLongOverCostsCloseNoContextWideEvent(t *testing.T) {
	r := newCUDALikeRig(t)
	b := r.exported(r.alloc(kib, 0))
	r.NoError(errors.Join(b.Synchronize(), b.Close(), r.pool.Trim()))
	r.unseenCapture(func() { r.NoError(r.pool.Close()) })
}
