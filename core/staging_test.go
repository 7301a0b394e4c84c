package core_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver/drivertest"
)

func (r *rig) stage(s core.Stream) core.Transaction {
	r.t.Helper()
	tx := must(r.pool.Stage(s, core.StageOptions{}))(r)
	r.atEnd(tx.End)
	return tx
}

func (r *rig) put(tx core.Transaction, bytes int, value byte) core.Ptr {
	r.t.Helper()
	return must(tx.Put(slices.Repeat([]byte{value}, bytes), 0))(r)
}

// send stages some bytes in a transaction of their own, and queues a read of them.
func (r *rig) send(bytes int, value byte, s core.Stream) (saw func(byte)) {
	r.t.Helper()
	tx := r.stage(s)
	ptr := r.put(tx, bytes, value)
	r.NoError(tx.Flush())
	saw = r.peek(ptr, s)
	r.NoError(tx.End())
	return saw
}

func TestFlushMakesOneCopyForManyPairs(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	tx := r.stage(s)
	for round := range byte(2) {
		var ptrs []core.Ptr
		for i := range byte(16) {
			ptrs = append(ptrs, r.put(tx, sampleBytes, 16*round+i))
		}
		r.Equal(1, during(&r.calls.copies, func() { r.NoError(errors.Join(tx.Flush(), tx.Flush())) }))
		for i, ptr := range ptrs {
			r.peek(ptr, s)(16*round + byte(i))
		}
	}
}

func TestStagedPairsAreAligned(t *testing.T) {
	r := newRig(t)
	tx := r.stage(r.stream())
	for _, align := range []int{1, 0, 2, 64, 256} {
		pair, want := must(tx.Alloc(3, align))(r), core.Ptr(align)
		if align == 0 {
			want = 16
		}
		r.Zero(pair.Host%want + pair.Device%want)
	}
	r.Zero(must(tx.Alloc(0, 0))(r))
	for _, align := range []int{-1, 3, 512} {
		r.refused(errOf(tx.Alloc(1, align)), core.ErrInvalidArgument, "alignment")
	}
	r.NoError(tx.End())
	r.refused(errOf(tx.Alloc(1, 0)), core.ErrInvalidHandle, "transaction is closed")
	r.refused(tx.Flush(), core.ErrInvalidHandle, "transaction is closed")
}

func TestChunkIsReusedOnlyAfterItsFence(t *testing.T) {
	r := newRig(t)
	slow, quick := r.stream(), r.stream()
	resume := r.stall(slow)
	var reads []func(byte)
	for i := range byte(20) {
		reads = append(reads, r.send(40*kib, i, slow))
		r.send(40*kib, 0xff, quick)(0xff)
	}
	resume()
	for i, saw := range reads {
		saw(byte(i))
	}
	r.Zero(during(&r.calls.allocations, func() {
		for i := range byte(100) {
			r.send(40*kib, i, slow)(i)
		}
	}))
}

func TestEndWithoutAFlushStillFences(t *testing.T) {
	r := newRig(t)
	s, out := r.stream(), r.alloc(kib, 0)
	resume := r.stall(s)
	tx := r.stage(s)
	pair := must(tx.Alloc(kib, 0))(r)
	copy(drivertest.Bytes(uint64(pair.Host), kib), slices.Repeat([]byte{1}, kib))
	r.copyTo(out, pair.Host, s)
	r.Zero(during(&r.calls.copies, func() { r.NoError(tx.End()) }))
	for range 8 {
		r.send(60*kib, 2, s)
	}
	resume()
	r.holds(out, 1)
}

// copyTo fills a buffer from memory that has no guards, as a kernel would.
func (r *rig) copyTo(b core.Buffer, from core.Ptr, s core.Stream) {
	r.t.Helper()
	g := must(b.Write(s))(r)
	r.NoError(r.device.Copy(uint64(must(g.Ptr())(r)), uint64(from), uint64(must(g.Bytes())(r)), r.handle(s)))
	r.NoError(g.Release())
}

func TestMappedTransactionSkipsTheCopy(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	outs := []core.Buffer{r.alloc(40*kib, s), r.alloc(40*kib, s), r.alloc(40*kib, s)}
	resume := r.stall(s)
	for i, out := range outs {
		tx := must(r.pool.Stage(s, core.StageOptions{Mapped: true}))(r)
		r.copyTo(out, r.put(tx, 40*kib, byte(i+1)), s)
		r.NoError(errors.Join(tx.Flush(), tx.End()))
	}
	r.Zero(r.calls.copies.Load())
	resume()
	for i, out := range outs {
		r.holds(out, byte(i+1))
	}
}

func TestSeveralTransactionsAreOpenOnOneStream(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	first, second := r.stage(s), r.stage(s)
	a, b, c := r.put(first, kib, 1), r.put(second, kib, 2), r.put(first, kib, 3)
	r.NoError(second.Flush())
	r.peek(b, s)(2)
	r.NoError(errors.Join(second.End(), s.Synchronize()))
	r.send(kib, 4, s)(4)
	r.NoError(first.Flush())
	r.peek(a, s)(1)
	r.peek(c, s)(3)
}

func TestChunksGrowWithDemand(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	copiesFor := func(pairs int) int {
		tx := r.stage(s)
		ptrs := make([]core.Ptr, pairs)
		for i := range ptrs {
			ptrs[i] = r.put(tx, 32*kib, byte(i))
		}
		copies := during(&r.calls.copies, func() { r.NoError(tx.Flush()) })
		for i, ptr := range ptrs {
			r.peek(ptr, s)(byte(i))
		}
		r.NoError(errors.Join(tx.End(), s.Synchronize()))
		return copies
	}
	r.Greater(copiesFor(32), 1)
	copiesFor(32)
	r.Equal(1, copiesFor(32))
}

func TestOneHugeRequestDoesNotInflateLaterChunks(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	r.send(20*mib, 1, s)(1)
	r.NoError(r.pool.Trim())
	r.send(kib, 2, s)(2)
	r.LessOrEqual(r.stats().PinnedBytes, mib)
}

func TestChunksOfIdleStreamsServeOthers(t *testing.T) {
	r := newRig(t)
	for i := range byte(40) {
		s := r.stream()
		r.send(mib, i, s)(i)
		r.NoError(s.Synchronize())
	}
	r.LessOrEqual(r.stats().PeakPinnedBytes, 8*mib)
	r.Equal(r.stats().PeakPinnedBytes, r.stats().PinnedBytes, "only Trim gives the driver pinned memory")
	r.NoError(r.pool.Trim())
	r.Zero(r.stats().PinnedBytes + r.stats().ReservedBytes)
}

func TestStagingAtItsLimitWaitsForEndedTransactions(t *testing.T) {
	r := openRig(t, testDriver, core.PoolOptions{StagingLimit: mib})
	slow, s := r.stream(), r.stream()
	resume := r.stall(slow)
	saw := r.send(600*kib, 1, slow)
	tx := r.stage(s)
	r.put(tx, 100*kib, 2)
	r.blocksUntil(resume, func() error { return errOf(tx.Put(make([]byte, 600*kib), 0)) })
	saw(1)
}

func TestStagingAtItsLimitFailsIfNothingWillEnd(t *testing.T) {
	r := openRig(t, testDriver, core.PoolOptions{StagingLimit: mib})
	s := r.stream()
	hog, tx := r.stage(s), r.stage(s)
	r.refused(errOf(tx.Alloc(mib+1, 0)), core.ErrOutOfMemory, "more than the staging limit, 1.0 MiB")
	r.put(hog, mib, 1)
	r.refused(errOf(tx.Alloc(1, 0)), core.ErrOutOfMemory, "open transactions")
	b := r.alloc(1, s)
	r.NoError(b.Upload([]byte{7}, s, 0), "a transfer needs no staging")
	r.holds(b, 7)

	r.NoError(hog.End())
	ptr := r.put(tx, mib, 2)
	r.NoError(tx.Flush())
	r.peek(ptr, s)(2)
}

func TestTransactionCanEndWhileItWaitsForStaging(t *testing.T) {
	r := openRig(t, testDriver, core.PoolOptions{StagingLimit: mib})
	slow, s := r.stream(), r.stream()
	resume := r.stall(slow)
	saw := r.send(600*kib, 1, slow)
	tx := r.stage(s)
	_, finish := r.start(func() error { return errOf(tx.Alloc(600*kib, 0)) })
	r.settle()
	r.NoError(tx.End())
	resume()
	r.refused(finish(), core.ErrInvalidHandle, "transaction is closed")
	saw(1)
	r.send(mib, 2, s)(2)
}

func TestTransactionCanBeDiscardedWhileItIsShortOfMemory(t *testing.T) {
	r := newLimitedRig(t, 32*mib)
	s := r.stream()
	hog, tx := r.alloc(32*mib, s), must(r.pool.Stage(s, core.StageOptions{}))(r)
	must(r.pool.OnPressure(func(int) {
		core.Discard(core.Handle(tx))
		core.Discard(core.Handle(hog))
	}))(r)
	_, finish := r.start(func() error { return errOf(tx.Alloc(kib, 0)) })
	r.refused(finish(), core.ErrInvalidHandle, "transaction is closed")
	r.NoError(r.pool.Trim())
	r.Zero(r.usage())
}

func TestOneLargeUploadDoesNotInflateLaterTransactions(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	r.NoError(r.alloc(64*mib, s).Upload(make([]byte, 64*mib), s, 0))
	r.NoError(r.pool.Trim())
	for range 100 {
		r.put(r.stage(s), 16, 1)
	}
	r.LessOrEqual(r.stats().PinnedBytes, 16*mib)
}
