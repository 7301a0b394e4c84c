package core_test

import (
	"testing"

	"github.com/gpupool/gpupool/core"
)

func TestReadFollowsTheLastWrite(t *testing.T) {
	r := newRig(t)
	writer, reader := r.stream(), r.stream()
	b := r.filled(kib, 1, writer)
	resume := r.stall(writer)
	r.fill(b, 2, writer)

	saw := r.read(b, reader)
	r.isHeld(reader)
	resume()
	saw(2)
}

// The pipeline above goes wrong without its guard, so the stall does show a missing wait.
func TestUnguardedReadOvertakesTheWrite(t *testing.T) {
	r := newRig(t)
	if r.machine != nil {
		t.Skip("the simulator reports the race that this test makes")
	}
	writer, reader := r.stream(), r.stream()
	b := r.filled(kib, 1, writer)
	ptr := r.touch(b.Read(reader))
	r.stall(writer)
	r.fill(b, 2, writer)
	r.peek(ptr, reader)(1)
}

func TestWriteFollowsTheLastWrite(t *testing.T) {
	r := newRig(t)
	first, second := r.stream(), r.stream()
	b := r.filled(kib, 1, first)
	resume := r.stall(first)
	r.fill(b, 2, first)
	r.fill(b, 3, second)
	r.isHeld(second)
	resume()
	r.holds(b, 3)
}

func TestWriteFollowsEveryReadWhileReadersOverlap(t *testing.T) {
	for slow, name := range []string{"first", "middle", "last"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			readers, writer := []core.Stream{r.stream(), r.stream(), r.stream()}, r.stream()
			b := r.filled(kib, 1, writer)
			resume := r.stall(readers[slow])
			var reads []func(byte)
			for i, reader := range readers {
				reads = append(reads, r.read(b, reader))
				r.isHeldIf(i == slow, reader)
			}
			r.fill(b, 2, writer)
			r.isHeld(writer)
			resume()
			for _, saw := range reads {
				saw(1)
			}
			r.holds(b, 2)
		})
	}
}

func TestUnrelatedBuffersDoNotWait(t *testing.T) {
	r := newRig(t)
	slow, quick := r.stream(), r.stream()
	busy, other := r.filled(kib, 1, slow), r.filled(kib, 1, slow)
	r.stall(slow)
	r.fill(busy, 2, slow)
	r.fill(other, 3, quick)
	r.isFree(quick)
	r.holds(other, 3)
}

func TestGuardCoversTheWorkUpToItsRelease(t *testing.T) {
	r := newRig(t)
	writer, reader := r.stream(), r.stream()
	before, after := r.filled(kib, 1, writer), r.filled(kib, 1, writer)
	early, late := must(before.Write(writer))(r), must(after.Write(writer))(r)
	r.NoError(early.Release())
	r.stall(writer)
	r.NoError(late.Release())

	r.touch(before.Read(reader))
	r.isFree(reader)
	r.touch(after.Read(reader))
	r.isHeld(reader)
}

func TestSameStreamAndRepeatedWaitsCostNothing(t *testing.T) {
	r := newRig(t)
	writer, reader := r.stream(), r.stream()
	older, newer := r.alloc(kib, writer), r.alloc(kib, writer)
	r.stall(writer)
	r.Zero(during(&r.calls.waits, func() {
		r.fill(older, 1, writer)
		r.fill(newer, 1, writer)
		r.touch(newer.Write(writer))
	}))
	r.Equal(1, during(&r.calls.waits, func() {
		r.touch(newer.Read(reader))
		r.touch(newer.Read(reader))
		r.touch(older.Read(reader))
	}))
	r.isHeld(reader)
}

func TestConflictingGuardsAreRefused(t *testing.T) {
	r := newRig(t)
	s, other := r.stream(), r.stream()
	b := must(r.pool.Alloc(kib, 1, s, core.BufferOptions{Label: "weights"}))(r)
	spare := r.filled(kib, 1, s)
	r.fill(b, 7, s)
	writes := func() []error {
		return []error{
			errOf(b.Write(s)), errOf(b.Write(other)), errOf(b.WriteBlocking()),
			errOf(b.IntoRead(s)), errOf(b.IntoReadBlocking()), b.Synchronize(),
			b.Fill([]byte{0}, s), b.Upload([]byte{0}, s, 0), b.CopyFrom(spare, s),
		}
	}

	g := must(b.Write(s))(r)
	reads := []error{errOf(b.Read(s)), errOf(b.ReadBlocking()), b.Download(make([]byte, 1), 0), spare.CopyFrom(b, s)}
	for _, err := range append(writes(), reads...) {
		r.refused(err, core.ErrConflict, "live write guard", "weights")
	}
	r.NoError(g.Release())

	for _, reader := range []core.Guard{must(b.Read(s))(r), must(b.Read(other))(r), must(b.ReadBlocking())(r)} {
		for _, err := range writes() {
			r.refused(err, core.ErrConflict, "live read guard", "weights")
		}
		r.NoError(reader.Release())
	}
	r.NoError(b.Synchronize())
	r.holds(b, 7)
	r.holds(spare, 1)
}

func TestBlockingCallsWaitForWhatTheyMust(t *testing.T) {
	guarded := func(guard func(core.Buffer) (core.Guard, error)) func(core.Buffer) error {
		return func(b core.Buffer) error {
			g, err := guard(b)
			if err != nil {
				return err
			}
			return g.Release()
		}
	}
	for name, c := range map[string]struct {
		call         func(core.Buffer) error
		followsReads bool
	}{
		"ReadBlocking":     {call: guarded(core.Buffer.ReadBlocking)},
		"IntoReadBlocking": {call: guarded(core.Buffer.IntoReadBlocking)},
		"Download":         {call: func(b core.Buffer) error { return b.Download(make([]byte, kib), 0) }},
		"WriteBlocking":    {call: guarded(core.Buffer.WriteBlocking), followsReads: true},
		"Synchronize":      {call: core.Buffer.Synchronize, followsReads: true},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			s := r.stream()
			untouched, written, read := r.filled(kib, 1, s), r.filled(kib, 1, s), r.filled(kib, 1, s)
			resume := r.stall(s)
			r.fill(written, 2, s)
			r.NoError(c.call(untouched))
			r.blocksUntil(resume, func() error { return c.call(written) })

			resume = r.stall(s)
			r.read(read, s)
			if c.followsReads {
				r.blocksUntil(resume, func() error { return c.call(read) })
			} else {
				r.NoError(c.call(read))
			}
		})
	}
}

func TestWaitingHoldsNoLock(t *testing.T) {
	r := newRig(t)
	slow, quick := r.stream(), r.stream()
	b := r.filled(kib, 1, slow)
	resume := r.stall(slow)
	r.fill(b, 2, slow)
	r.blocksUntil(func() {
		r.touch(b.Read(slow))
		r.NoError(r.pool.FreeRaw(r.raw(8*mib, slow), slow))
		r.holds(r.filled(kib, 3, quick), 3)
		r.Equal(2*kib, r.stats().LiveBytes)
		resume()
	}, func() error { return b.Download(make([]byte, kib), 0) })
}

func TestOwningReadFreesTheBufferAfterItsWork(t *testing.T) {
	r := newRig(t)
	owner, reader := r.stream(), r.stream()
	b := r.filled(kib, 1, owner)
	resume := r.stall(reader)
	g := must(b.IntoRead(reader))(r)
	r.refused(errOf(b.Info()), core.ErrInvalidHandle, "consumed")
	saw := r.peek(must(g.Ptr())(r), reader)
	r.Equal(kib, r.stats().LiveBytes)
	r.NoError(g.Release())
	r.Zero(r.stats().LiveBytes)

	r.filled(kib, 2, owner)
	resume()
	saw(1)
}

func TestOwningReadFollowsTheLastWrite(t *testing.T) {
	r := newRig(t)
	writer, reader := r.stream(), r.stream()
	b := r.alloc(kib, writer)
	r.stall(writer)
	r.fill(b, 1, writer)
	r.touch(b.IntoRead(reader))
	r.isHeld(reader)
}

func TestOwningBlockingReadFreesTheBuffer(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b := r.filled(kib, 1, s)
	g := must(b.IntoReadBlocking())(r)
	r.refused(errOf(b.Read(s)), core.ErrInvalidHandle, "consumed")
	r.peek(must(g.Ptr())(r), s)(1)
	r.Equal(kib, r.stats().LiveBytes)
	r.NoError(g.Release())
	r.Zero(r.stats().LiveBytes)
}

func TestOneCallGuardsSeveralBuffers(t *testing.T) {
	r := newRig(t)
	s, reader, writer := r.stream(), r.stream(), r.stream()
	in, out := r.filled(kib, 1, s), r.filled(2*kib, 1, s)
	want := []core.View{{Ptr: r.touch(in.Read(s)), Bytes: kib}, {Ptr: r.touch(out.Read(s)), Bytes: 2 * kib}}
	r.stall(s)
	views := make([]core.View, 2)
	r.Equal(1, during(&r.calls.records, func() {
		r.Equal(want[0].Ptr, r.touch(s.Guard([]core.Use{{Buffer: in}, {Buffer: out, Write: true}}, views)))
	}))
	r.Equal(want, views)

	r.touch(in.Read(reader))
	r.isFree(reader)
	r.touch(out.Read(reader))
	r.isHeld(reader)
	r.touch(in.Write(writer))
	r.isHeld(writer)
}

func TestGuardOverSeveralFollowsEach(t *testing.T) {
	r := newRig(t)
	slow, s := r.stream(), r.stream()
	idle, beingRead := r.filled(kib, 1, s), r.filled(kib, 1, s)
	r.stall(slow)
	r.read(beingRead, slow)
	views := make([]core.View, 2)
	r.touch(s.Guard([]core.Use{{Buffer: idle, Write: true}, {Buffer: beingRead}}, views))
	r.isFree(s)
	r.touch(s.Guard([]core.Use{{Buffer: idle}, {Buffer: beingRead, Write: true}}, views))
	r.isHeld(s)
}

func TestGuardOverSeveralTakesAllOrNone(t *testing.T) {
	r := newRig(t)
	slow, s := r.stream(), r.stream()
	busy, taken := r.alloc(kib, slow), r.alloc(kib, slow)
	blocker := must(taken.Read(slow))(r)
	r.stall(slow)
	r.fill(busy, 1, slow)

	views := make([]core.View, 2)
	r.refused(errOf(s.Guard([]core.Use{{Buffer: busy, Write: true}, {Buffer: taken, Write: true}}, views)), core.ErrConflict)
	r.Equal(make([]core.View, 2), views)
	r.isFree(s)
	r.touch(busy.Read(s))
	r.isHeld(s)
	r.NoError(blocker.Release())
}

func TestReadAndWriteOfOneBufferIsAWrite(t *testing.T) {
	for name, writeFirst := range map[string]bool{"write first": true, "read first": false} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			slow, s := r.stream(), r.stream()
			b := r.filled(kib, 1, s)
			r.stall(slow)
			r.read(b, slow)
			views := make([]core.View, 2)
			g := must(s.Guard([]core.Use{{Buffer: b, Write: writeFirst}, {Buffer: b, Write: !writeFirst}}, views))(r)
			r.Equal(views[0], views[1])
			r.isHeld(s)
			r.refused(errOf(b.Read(s)), core.ErrConflict, "write guard")
			r.NoError(g.Release())
			r.touch(b.Write(s))
		})
	}
}

func TestManyGuardsShareOneFence(t *testing.T) {
	r := newRig(t)
	writer, reader := r.stream(), r.stream()
	x, y := r.filled(kib, 1, writer), r.filled(kib, 1, writer)
	guards := []core.Guard{must(x.Write(writer))(r), must(y.Write(writer))(r)}
	resume := r.stall(writer)
	for _, g := range guards {
		r.poke(must(g.Ptr())(r), 2, writer)
	}
	f := must(writer.Fence())(r)
	r.Zero(during(&r.calls.records, func() {
		for _, g := range guards {
			r.NoError(g.ReleaseAt(f))
		}
	}))
	r.NoError(f.Close())

	sawY, sawX := r.read(y, reader), r.read(x, reader)
	r.isHeld(reader)
	resume()
	sawX(2)
	sawY(2)
}

func TestReleaseAtAFenceCoversNoLaterWork(t *testing.T) {
	r := newRig(t)
	writer, reader := r.stream(), r.stream()
	b := r.filled(kib, 1, writer)
	g := must(b.Write(writer))(r)
	r.poke(must(g.Ptr())(r), 2, writer)
	f := must(writer.Fence())(r)
	r.stall(writer)
	r.NoError(g.ReleaseAt(f))
	r.read(b, reader)(2)
}

func TestBlockingWriteEndsAtAFenceForItsWork(t *testing.T) {
	r := newRig(t)
	worker, reader := r.stream(), r.stream()
	b := r.filled(kib, 1, worker)
	g := must(b.WriteBlocking())(r)
	resume := r.stall(worker)
	r.poke(must(g.Ptr())(r), 2, worker)
	r.NoError(g.ReleaseAt(must(worker.Fence())(r)))

	saw := r.read(b, reader)
	r.isHeld(reader)
	resume()
	saw(2)
}

func TestReleaseSynchronizedLeavesNothingToWaitFor(t *testing.T) {
	r := newRig(t)
	writer, reader := r.stream(), r.stream()
	b := r.filled(kib, 1, writer)
	g := must(b.Write(writer))(r)
	r.poke(must(g.Ptr())(r), 2, writer)
	r.NoError(writer.Synchronize())
	r.stall(writer)
	r.Zero(during(&r.calls.records, func() { r.NoError(g.ReleaseSynchronized()) }))
	r.read(b, reader)(2)
}

// A guard under which nothing was queued must not erase the work before it.
func TestEarlyReleaseKeepsEarlierWork(t *testing.T) {
	r := newRig(t)
	slow, idle, reader := r.stream(), r.stream(), r.stream()
	b := r.filled(kib, 1, slow)
	passed := must(idle.Fence())(r)
	resume := r.stall(slow)
	r.fill(b, 2, slow)
	r.NoError(must(b.Write(idle))(r).ReleaseAt(passed))
	r.NoError(must(b.Write(idle))(r).ReleaseSynchronized())

	saw := r.read(b, reader)
	r.isHeld(reader)
	resume()
	saw(2)
}

func TestReleasedGuardGivesNoAddress(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b, f := r.alloc(kib, s), must(s.Fence())(r)
	g := must(b.Write(s))(r)
	r.Equal(kib, must(g.Bytes())(r))
	r.refused(g.ReleaseAt(0), core.ErrInvalidHandle, "no fence")
	r.NotZero(must(g.Ptr())(r))
	r.NoError(g.Release())

	next := must(b.Write(s))(r)
	r.refused(errOf(g.Ptr()), core.ErrInvalidHandle, "released")
	r.refused(errOf(g.Bytes()), core.ErrInvalidHandle, "released")
	r.NoError(g.Release())
	r.NoError(g.ReleaseAt(f))
	r.NoError(g.ReleaseSynchronized())
	r.refused(errOf(b.Read(s)), core.ErrConflict, "write guard")
	r.NoError(next.Release())
}

func TestSynchronizingABufferKeepsNobodyFromIt(t *testing.T) {
	r := newRig(t)
	writer, reader := r.stream(), r.stream()
	b := r.filled(kib, 1, writer)
	resume := r.stall(writer)
	r.fill(b, 2, writer)
	_, finish := r.start(b.Synchronize)
	r.settle()
	saw := r.read(b, reader)
	r.blocksUntil(resume, b.Synchronize)
	r.NoError(finish())
	saw(2)
}
