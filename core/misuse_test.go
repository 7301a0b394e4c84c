package core_test

import (
	"math"
	"testing"

	"github.com/gpupool/gpupool/core"
)

// rapidsai/rmm#1156
func TestSizesThatOverflowAreRefused(t *testing.T) {
	r := newRig(t)
	s, plain := r.stream(), core.BufferOptions{}
	arena, scope, tx, b := r.arena(mib), must(r.pool.Scope(s))(r), r.stage(s), must(r.pool.Alloc(4, 8, s, plain))(r)
	before := r.stats()
	ofElements := func(count, size int) []error {
		return []error{
			errOf(r.pool.Alloc(count, size, s, plain)), errOf(r.pool.Alloc(count, size, s, pinned)),
			errOf(r.pool.Wrap(256, count, size, 0, plain, nil)), errOf(r.pool.AllocPartitioned(count, size, nil, s, plain)),
			errOf(scope.Alloc(count, size, plain)), errOf(arena.Alloc(count, size, 0)),
		}
	}
	// -4 is how 2^64 - 4 arrives.
	for _, n := range []int{-4, math.MinInt64, math.MaxInt64, math.MaxInt64 - 255, 1 << 61} {
		for _, err := range append(ofElements(n, 8),
			errOf(r.pool.AllocRaw(n, s)), errOf(r.pool.AllocRawAligned(n, 4*kib, s)),
			r.pool.AllocRawBatch([]int{n}, s, make([]core.Ptr, 1)), errOf(core.Alloc[uint64](r.pool, n, s)),
			errOf(r.pool.Arena(n, core.ArenaOptions{})), arena.Resize(n, s), errOf(tx.Alloc(n, 0)),
		) {
			r.refused(err, core.ErrInvalidArgument, "overflow")
		}
		_, _, err := core.StageSlice[uint64](tx, n)
		r.refused(err, core.ErrInvalidArgument, "overflow")
		for _, err := range []error{
			b.Upload(make([]byte, 8), s, n), b.Download(make([]byte, 8), n),
			b.FillRange([]byte{1}, s, n, 1), b.FillRange([]byte{1}, s, 1, n),
			b.CopyRange(b, s, n, 0, 1), b.CopyRange(b, s, 0, n, 1), b.CopyRange(b, s, 1, 1, n),
			b.Partition([]core.Range{span(1, n)}, make([]core.Buffer, 1)),
		} {
			r.refused(err, core.ErrInvalidArgument, "do not lie in a buffer of 4")
		}
	}
	for _, err := range ofElements(1<<32, 1<<32) {
		r.refused(err, core.ErrInvalidArgument, "overflow")
	}
	for _, err := range append(ofElements(1, 0), ofElements(-1, -1)...) {
		r.refused(err, core.ErrInvalidArgument)
	}
	r.Equal(before, r.stats())
}

func TestRequestLargerThanTheDeviceFailsAndHoldsNothing(t *testing.T) {
	r := newRig(t)
	for _, bytes := range []int{must(r.pool.Info())(r).TotalBytes + 1, 1 << 45} {
		r.refused(errOf(r.pool.AllocRaw(bytes, 0)), core.ErrOutOfMemory, "asked for")
		r.Zero(r.stats().PeakReservedBytes)
	}
}

func TestBadArgumentsNameTheCause(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	f, nowhere := must(s.Fence())(r), core.BufferOptions{Memory: 2}
	for cause, errs := range map[string][]error{
		"alignment must be a power of two": {
			errOf(r.pool.AllocRawAligned(1, 384, s)), errOf(r.pool.AllocRawAligned(1, -256, s)),
			errOf(r.pool.AllocRawAligned(1, 1<<31, s)),
		},
		"2 is no kind of memory": {
			errOf(r.pool.Alloc(1, 1, s, nowhere)), errOf(r.pool.Wrap(256, 1, 1, s, nowhere, nil)),
			errOf(r.pool.Arena(1, core.ArenaOptions{Memory: 2})),
		},
		"there cannot be 8 bytes at address": {
			errOf(r.pool.Wrap(0, 8, 1, s, core.BufferOptions{}, nil)),
			errOf(r.pool.Wrap(math.MaxUint64-3, 8, 1, s, core.BufferOptions{}, nil)),
		},
		"no function":      {s.Enqueue(nil), f.Notify(nil), errOf(r.pool.OnPressure(nil))},
		"room for 0 views": {errOf(s.Guard(make([]core.Use, 1), nil))},
	} {
		for _, err := range errs {
			r.refused(err, core.ErrInvalidArgument, cause)
		}
	}
	r.Zero(r.usage())
}

func TestStreamOfAnotherPoolIsRefused(t *testing.T) {
	r := newRig(t)
	theirs, ptr, arena := must(r.secondPool().NewStream())(r), r.raw(kib, 0), r.arena(kib)
	for _, err := range []error{
		errOf(r.pool.AllocRaw(kib, theirs)), r.pool.FreeRaw(ptr, theirs), r.pool.RecordUse(ptr, theirs),
		errOf(r.pool.Alloc(1, 1, theirs, core.BufferOptions{})), errOf(r.pool.Stage(theirs, core.StageOptions{})),
		errOf(r.pool.Scope(theirs)), arena.Defrag(theirs),
	} {
		r.refused(err, core.ErrInvalidArgument, "another pool")
	}
	r.Equal(2*kib, r.stats().LiveBytes)
}

func TestBadHandlesNameTheCause(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	uses := map[string]func(h core.Handle) error{
		"pool":               func(h core.Handle) error { return errOf(core.Pool(h).AllocRaw(1, s)) },
		"stream":             func(h core.Handle) error { return core.Stream(h).Synchronize() },
		"fence":              func(h core.Handle) error { return s.Wait(core.Fence(h)) },
		"buffer":             func(h core.Handle) error { return errOf(core.Buffer(h).Write(s)) },
		"guard":              func(h core.Handle) error { return errOf(core.Guard(h).Ptr()) },
		"partitioned buffer": func(h core.Handle) error { return errOf(core.Partitioned(h).Read(s)) },
		"transaction":        func(h core.Handle) error { return core.Transaction(h).Flush() },
		"scope":              func(h core.Handle) error { return errOf(core.Scope(h).Scope()) },
		"arena":              func(h core.Handle) error { return core.Arena(h).Defrag(s) },
		"module":             func(h core.Handle) error { return errOf(core.Module(h).Kernel("axpy")) },
		"kernel":             func(h core.Handle) error { return core.Kernel(h).Launch(s, one, one) },
	}
	subscription := must(r.pool.OnPressure(func(int) {}))(r)
	for kind, use := range uses {
		r.refused(use(0), core.ErrInvalidHandle, "no "+kind+" was given")
		r.refused(use(core.Handle(subscription)), core.ErrInvalidHandle, "expected "+kind+", got subscription")
		for _, madeUp := range []core.Handle{1, math.MaxUint64} {
			r.refused(use(madeUp), core.ErrInvalidHandle, "not a handle of any "+kind)
		}
	}
	r.refused(core.Buffer(s).Close(), core.ErrInvalidHandle, "expected buffer, got stream")
	r.NoError(s.Synchronize())
}

func TestStaleHandleNeverNamesItsSuccessor(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	stale := r.alloc(kib, s)
	r.NoError(stale.Close())
	successor := r.filled(kib, 1, s)
	r.refused(stale.Fill([]byte{2}, s), core.ErrInvalidHandle, "buffer is closed")
	r.NoError(stale.Close())
	r.holds(successor, 1)
}
